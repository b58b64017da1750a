"""A sweep's TOML file, checked whole before anything runs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from dare_domainbed.checks.datasets import check_name
from dare_domainbed.checks.needs import Needs
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.data import image_folders
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.heads import catalog
from dare_domainbed.host import declarations
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.pipeline.fit_heads import head_row
from dare_domainbed.report.leaderboard import RULES
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.search import MAX_AUGMENTED_PASSES, MAX_DRAWS, HeadRow
from dare_domainbed.toml_files import convert, read_toml, resolve_path

FORMAT = 1
Names = Annotated[list[str], msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAWS)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


class SpecFile(msgspec.Struct):
    """The file's own keys. docs/sweeps.md explains each."""

    datasets: Names
    algorithms: list[str] = []
    format: int = FORMAT
    data_dir: str | None = None
    output_dir: str | None = None
    backbone: str | None = None
    fine_tune: bool = True
    n_trials: Count = 3
    n_hparams: Count = 20
    backbone_draws: Count | None = None
    selection: Names = msgspec.field(default_factory=lambda: ["train_domain", "oracle"])
    steps: Positive | None = None
    checkpoint_freq: Positive | None = None
    holdout_fraction: Annotated[float, msgspec.Meta(gt=0, lt=1)] = DEFAULT_HOLDOUT
    cheating: bool = False
    augmented_passes: Annotated[int, msgspec.Meta(ge=0, le=MAX_AUGMENTED_PASSES)] = 0
    keep_features: bool = True
    cluster: str = "slurm"
    hparams: Hparams = {}
    heads: dict[str, Hparams] = {}
    folders: dict[str, str] = {}
    slurm: Hparams = {}
    local: Hparams = {}


class _LocalKeys(msgspec.Struct):
    """The `[local]` table."""

    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None


@dataclass(frozen=True)
class Spec:
    """A file's keys, with its paths resolved and its algorithms sorted into jobs and heads."""

    name: str
    file: SpecFile
    data_dir: Path | None
    output_dir: Path
    trained: list[str]
    """The algorithms that DomainBed's own script trains."""
    rows: list[HeadRow]
    overrides: Hparams
    """The `--hparams` of the training jobs."""
    slurm: SlurmOptions
    workers: int | None

    def needs(self, cluster: str) -> Needs:
        slurm = self.slurm if cluster == "slurm" else None
        data = self.file.datasets, self.data_dir, self.file.holdout_fraction
        return Needs(*data, self.trained, self.overrides, self.output_dir, slurm)

    def overrides_of(self, algorithm: str) -> Hparams:
        """Leave out other algorithms' own hparams, so that adding one renames no finished job."""
        own, every = (_defaults(a, self.file.datasets) for a in ([algorithm], self.trained))
        return {k: v for k, v in self.overrides.items() if k in own or k not in every}


def _check_choice(kind: str, name: str, valid: Any) -> None:
    if name not in valid:
        raise unknown_name(kind, name, valid)


def _rows(file: SpecFile, builtin: list[str]) -> list[HeadRow]:
    rows = {}
    for name in file.algorithms:
        if name not in builtin and name not in file.heads:
            _check_choice("algorithm", name, [*builtin, *catalog.recipes(), *catalog.ALIASES])
            row = head_row(name, name, file.hparams)
            rows[row.label] = row
    for label, table in file.heads.items():
        fixed = dict(table)
        head = fixed.pop("head", label)
        if label in builtin or (catalog.is_head(label) and head != label):
            raise UserError(f"[heads.{label}] would pass for the algorithm {label}. Rename it.")
        if not isinstance(head, str) or ("head" not in table and not catalog.is_head(head)):
            raise UserError(f'[heads.{label}] must name its head, as in head = "DARE".')
        for key in fixed:
            _check_choice(f"key in [heads.{label}]:", key, ["head", *catalog.recipe(head).space])
        row = head_row(label, head, {**file.hparams, **fixed})
        rows[row.label] = row
    return list(rows.values())


def _same_kind(value: Any, default: Any) -> bool:
    if isinstance(default, bool) or isinstance(value, bool):
        return isinstance(default, bool) and isinstance(value, bool)
    if isinstance(default, int | float):
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, str | int | float | list)


def _defaults(algorithms: list[str], datasets: list[str]) -> Hparams:
    every = (our_hparams.default_hparams(name, data) for name in algorithms for data in datasets)
    return {key: value for defaults in every for key, value in defaults.items()}


def _check_effect(file: SpecFile, overrides: Hparams, defaults: Hparams) -> None:
    """Refuse an hparam that would change no result, only the names of finished jobs."""
    for key in sorted(overrides.keys() - set(our_hparams.FOR_EVERY_ALGORITHM)):
        if not file.fine_tune:
            raise UserError(f"fine_tune = false trains no network, so remove {key} from [hparams].")
        others = [] if key in defaults else declarations.builtin_algorithms()
        if owners := [name for name in others if key in _defaults([name], file.datasets)]:
            raise UserError(
                f"In [hparams], {key} belongs to {', '.join(owners)}, which the spec does not "
                "train. Remove it."
            )
    for key in ("resnet18", "resnet50_augmix", "vit", "dinov2"):
        if overrides.get(key) and "timm_backbone" in overrides:
            raise UserError(f"backbone and {key} name different networks. Keep one.")


def _overrides(file: SpecFile, trained: list[str], rows: list[HeadRow], path: Path) -> Hparams:
    defaults = _defaults(trained or ["ERM"], file.datasets)
    of_heads = {key for row in rows for key in catalog.recipe(row.head).space}
    overrides = {key: value for key, value in file.hparams.items() if key not in of_heads}
    valid = {*defaults, *of_heads, *our_hparams.FOR_EVERY_ALGORITHM}
    for key, value in overrides.items():
        if key not in declarations.hparams_read():
            _check_choice("key in [hparams]:", key, valid)
        if not _same_kind(value, defaults.get(key, value)):
            like = f" Its default is {defaults[key]!r}." if key in defaults else ""
            raise UserError(f"In [hparams], {key} cannot be {value!r}.{like}")
    if file.backbone and overrides.setdefault("timm_backbone", file.backbone) != file.backbone:
        raise UserError("backbone and timm_backbone name different networks. Keep one.")
    _check_effect(file, overrides, defaults)
    our_hparams.check_hparams(overrides)
    our_hparams.check_training({**defaults, **overrides})
    if rows:
        our_hparams.check_linear_head(rows[0].label, overrides)
    if "timm_backbone" in overrides:
        overrides["timm_backbone"] = _backbone(overrides["timm_backbone"], path)
    return overrides


def _backbone(value: str, path: Path) -> str:
    architecture, equals, file = value.partition("=")
    if equals and "/" not in architecture:
        value = f"{architecture}={resolve_path(file, path)}"
    elif (local := resolve_path(value, path)).exists():
        value = str(local)
    timm_source(value)
    return value


def _check_route(file: SpecFile, trained: list[str], rows: list[HeadRow]) -> None:
    if not trained and not rows:
        raise UserError('The spec names no algorithm. Add, say, algorithms = ["ERM", "DARE"].')
    if file.backbone_draws and file.backbone_draws > file.n_hparams:
        raise UserError("backbone_draws cannot be above n_hparams, the number of draws in all.")
    if file.fine_tune:
        return
    asked = {"algorithms": trained, "steps": file.steps, "cheating": file.cheating}
    asked.update(checkpoint_freq=file.checkpoint_freq, backbone_draws=file.backbone_draws)
    for key, value in asked.items():
        if value:
            raise UserError(f"fine_tune = false trains no network, so remove {value} from {key}.")
    if not file.backbone and "timm_backbone" not in file.hparams:
        raise UserError('fine_tune = false needs a backbone, such as "resnet50.a1_in1k".')


def read_spec(
    path: Path,
    data_dir: Path | None = None,
    output_dir: Path | None = None,
    *,
    needs_output: bool = True,
) -> Spec:
    table = read_toml(path)
    if isinstance(table.get("format"), int) and table["format"] > FORMAT:
        raise UserError(f"{path} is for a newer dare-domainbed. Upgrade to read it.")
    for key in ("datasets", "algorithms", "selection"):
        if isinstance(table.get(key), str):
            table[key] = [table[key]]
    for name, inner in table.items():
        for key in (
            inner.keys() & set(SpecFile.__struct_fields__) if isinstance(inner, dict) else ()
        ):
            if name != "folders":
                raise UserError(
                    f"In {path}, {key} stands under [{name}]. Move it above the tables."
                )
    file = convert(table, SpecFile, str(path))
    file.datasets = list(dict.fromkeys(file.datasets))
    _check_choice("cluster", file.cluster, ["slurm", "local"])
    for rule in file.selection:
        _check_choice("selection rule", rule, RULES)
    image_folders.declare({name: resolve_path(text, path) for name, text in file.folders.items()})
    for dataset in file.datasets:
        check_name(dataset)

    builtin = declarations.builtin_algorithms()
    rows = _rows(file, builtin)
    trained = [name for name in dict.fromkeys(file.algorithms) if name in builtin]
    _check_route(file, trained, rows)
    if file.fine_tune and (rows or file.cheating) and "ERM" not in trained:
        trained.insert(0, "ERM")
    data_dir = data_dir or (resolve_path(file.data_dir, path) if file.data_dir else None)
    output_dir = output_dir or (resolve_path(file.output_dir, path) if file.output_dir else None)
    if output_dir is None and needs_output:
        raise UserError(f"{path} has no output_dir. Add one, or pass --output_dir.")
    return Spec(
        path.name,
        file,
        data_dir.absolute() if data_dir else None,
        (output_dir or Path()).absolute(),
        trained,
        rows,
        _overrides(file, trained, rows, path),
        slurm_options(file.slurm, f"[slurm] of {path}"),
        convert(file.local, _LocalKeys, f"[local] of {path}").workers,
    )
