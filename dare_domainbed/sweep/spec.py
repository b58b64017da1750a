"""A sweep's TOML file, checked whole before anything runs."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dare_domainbed import plugins
from dare_domainbed.checks.context import Preflight
from dare_domainbed.checks.folders import check_name
from dare_domainbed.cluster import local
from dare_domainbed.cluster.ledger import MAX_RUNS
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.data import image_folders
from dare_domainbed.data.columns import Columns
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations, own_algorithms
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.probing.request import (
    OnFile,
    OnPretrained,
    SplitPlan,
    on_files,
    on_pretrained,
)
from dare_domainbed.probing.search import HeadRow, head_row
from dare_domainbed.store.checkpoint_files import is_averaged
from dare_domainbed.store.job import Hparams
from dare_domainbed.sweep.backbone_step import StepChoice, step_choice
from dare_domainbed.sweep.spec_file import (
    LocalKeys,
    SpecFile,
    check_choice,
    read_spec_file,
)
from dare_domainbed.toml_files import convert, resolve_path

MAX_HEADS = 1_000_000
_OF_BACKBONES = ("backbones", "backbone_step", "average_weights")
_OF_TRAINING = ("steps", "checkpoint_freq", "backbone_draws", "cheating", "resume", "evaluate")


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
    backbones: list[str]
    """Those of `trained` whose networks get the heads."""
    overrides: Hparams
    """The `--hparams` of the training jobs, less the network."""
    networks: list[str]
    features: list[Path]
    slurm: SlurmOptions
    workers: int | None
    step_choice: StepChoice | None

    @property
    def weights(self) -> list[str]:
        step = self.file.backbone_step or (self.step_choice and self.step_choice.backbone_step)
        return [step or "last", *["averaged"] * self.file.average_weights]

    @property
    def split_plan(self) -> SplitPlan:
        file = self.file
        return SplitPlan(
            file.n_trials, "leave_one_out" in file.selection, file.test_envs, file.holdout_fraction
        )

    @cached_property
    def untrained(self) -> list[OnFile | OnPretrained]:
        """The sources of features that no job of the spec trains."""
        file, split = self.file, self.split_plan
        columns = Columns(tuple(file.ignore_columns), tuple(file.feature_columns))
        networks = [] if file.fine_tune else self.networks
        frozen = on_pretrained(file.datasets, networks, self.overrides, split, self.output_dir)
        return [*on_files(self.features, columns, split), *frozen]

    def check_size(self, n_held_out_sets: int) -> None:
        cells = n_held_out_sets * self.file.n_trials * max(len(self.networks), 1)
        sources = max(len(self.backbones), 1) * len(self.weights)
        for what, count, limit in (
            ("training jobs", cells * sum(map(self.n_draws, self.trained)), MAX_RUNS),
            ("heads", cells * sources * sum(row.n_hparams for row in self.rows), MAX_HEADS),
        ):
            if count > limit:
                raise UserError(f"The spec asks for {count:,} {what}; the limit is {limit:,}.")

    def n_draws(self, algorithm: str) -> int:
        shared = algorithm in ("ERM", *self.backbones) and self.file.backbone_draws
        return self.file.draws.get(algorithm) or shared or self.file.n_hparams

    def preflight(self, cluster: str) -> Preflight:
        slurm = self.slurm if cluster == "slurm" else None
        has_gpu = slurm.asks_for_gpu if slurm else bool(local.gpus())
        return Preflight(
            self.file.datasets,
            self.data_dir,
            self.file.holdout_fraction,
            self.trained,
            self.overrides,
            self.output_dir,
            slurm,
            self.networks,
            self.backbones,
            weights=self.weights,
            options=self.file.options(),
            gpu=self.file.device == "cuda" or (self.file.device == "auto" and has_gpu),
        )

    def overrides_of(self, algorithm: str) -> Hparams:
        """Leave out other algorithms' own hparams, so that adding one renames no finished job."""
        own, every = (_defaults(a, self.file.datasets) for a in ([algorithm], self.trained))
        return {k: v for k, v in self.overrides.items() if k in own or k not in every}


def _rows(file: SpecFile, builtin: list[str]) -> list[HeadRow]:
    rows = {}
    for name in file.algorithms:
        if name not in builtin and name not in file.heads:
            check_choice("algorithm", name, [*builtin, *registry.head_specs(), *registry.ALIASES])
            row = head_row(name, name, file.hparams)
            rows[row.label] = row
    for label, table in file.heads.items():
        fixed = dict(table)
        head = fixed.pop("head", label)
        if label in builtin or (registry.is_head(label) and head != label):
            raise UserError(f"[heads.{label}] would pass for the algorithm {label}. Rename it.")
        if not isinstance(head, str) or ("head" not in table and not registry.is_head(head)):
            raise UserError(f'[heads.{label}] must name its head, as in head = "DARE".')
        for key in fixed:
            check_choice(f"key in [heads.{label}]:", key, ["head", *registry.head_spec(head).space])
        row = head_row(label, head, {**file.hparams, **fixed})
        rows[row.label] = row
    for row in rows.values():
        row.n_hparams = file.draws.get(row.label, file.n_hparams)
    return list(rows.values())


def _same_type(value: Any, default: Any) -> bool:
    if isinstance(default, bool) or isinstance(value, bool):
        return isinstance(default, bool) and isinstance(value, bool)
    if isinstance(default, int | float):
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, str | int | float | list)


def _defaults(algorithms: list[str], datasets: list[str]) -> Hparams:
    every = (our_hparams.default_hparams(name, data) for name in algorithms for data in datasets)
    return {key: value for defaults in every for key, value in defaults.items()}


def _readers(key: str, datasets: list[str]) -> list[str]:
    """Code may read a key in a way that we cannot see. Then the registry says whose it is."""
    every = own_algorithms.known_algorithms(())
    readers = [name for name in every if key in own_algorithms.hparams_read(name)]
    return readers or [name for name in every if key in _defaults([name], datasets)]


def _check_effect(file: SpecFile, overrides: Hparams, trained: list[str]) -> None:
    """Refuse an hparam that would change no result, only the names of finished jobs."""
    for key in sorted(overrides.keys() - set(our_hparams.FOR_EVERY_ALGORITHM)):
        if reason := _trains_nothing(file):
            raise UserError(f"{reason} trains no network, so remove {key} from [hparams].")
        if not set(owners := _readers(key, file.datasets)) & set(trained):
            raise UserError(
                f"In [hparams], {key} belongs to {', '.join(owners)}, which the spec does not "
                "train. Remove it."
            )
    for key in ("resnet18", "resnet50_augmix", "vit", "dinov2"):
        if overrides.get(key) and file.backbone:
            raise UserError(f"backbone and {key} name different networks. Keep one.")


def _overrides(file: SpecFile, trained: list[str], rows: list[HeadRow]) -> Hparams:
    defaults = _defaults(trained or ["ERM"], file.datasets)
    of_heads = {key for row in rows for key in registry.head_spec(row.head).space}
    overrides = {key: value for key, value in file.hparams.items() if key not in of_heads}
    valid = {*defaults, *of_heads, *our_hparams.FOR_EVERY_ALGORITHM}
    for key, value in overrides.items():
        if not _readers(key, file.datasets):
            check_choice("key in [hparams]:", key, valid)
        if not _same_type(value, defaults.get(key, value)):
            like = f" Its default is {defaults[key]!r}." if key in defaults else ""
            raise UserError(f"In [hparams], {key} cannot be {value!r}.{like}")
    our_hparams.check_hparams(overrides)
    if named := overrides.pop("timm_backbone", None):
        if file.backbone not in ([], [named]):
            raise UserError("backbone and timm_backbone name different networks. Keep one.")
        file.backbone = [named]
    _check_effect(file, overrides, trained)
    our_hparams.check_training({**defaults, **overrides, "timm_backbone": file.backbone})
    if rows:
        our_hparams.check_linear_head(rows[0].label, overrides)
    return overrides


def _network(value: str, folder: Path, fine_tune: bool) -> str:
    name = absolute_name(value, folder)
    if fine_tune or not is_custom(name):
        timm_source(name)
    return name


def _trains_nothing(file: SpecFile) -> str:
    return (
        "A spec with no datasets"
        if not file.datasets
        else ""
        if file.fine_tune
        else "fine_tune = false"
    )


def _given(file: SpecFile, *keys: str) -> list[str]:
    return [key for key in keys if getattr(file, key) not in (getattr(SpecFile(), key), "last")]


def _check_route(file: SpecFile, trained: list[str], rows: list[HeadRow]) -> None:
    if not trained and not rows:
        raise UserError('The spec names no algorithm. Add, say, algorithms = ["ERM", "DARE"].')
    if file.backbone_draws and file.backbone_draws > file.n_hparams:
        raise UserError("backbone_draws cannot be above n_hparams, the number of draws in all.")
    if not rows and (for_heads := _given(file, *_OF_BACKBONES, "features")):
        raise UserError(f"{for_heads[0]} is for heads, and algorithms names none. Add, say, DARE.")
    if not file.features and (given := _given(file, "ignore_columns", "feature_columns")):
        raise UserError(f"{given[0]} is for features files, and the spec names none.")
    if file.features and file.augmented_passes:
        raise UserError("A features file has no images, so remove augmented_passes.")
    if not (reason := _trains_nothing(file)):
        return
    if trained:
        raise UserError(f"{reason} trains no network, so remove {trained} from algorithms.")
    unused = _given(file, *_OF_BACKBONES, *_OF_TRAINING, *([] if file.datasets else ["backbone"]))
    if unused:
        raise UserError(f"{reason} trains no network, so remove {unused[0]}.")
    if file.datasets and not file.backbone and "timm_backbone" not in file.hparams:
        raise UserError('fine_tune = false needs a backbone, such as "resnet50.a1_in1k".')


def _check_dataset(dataset: str, file: SpecFile) -> None:
    check_name(dataset)
    if "leave_one_out" in file.selection and (count := declarations.n_environments(dataset)) < 3:
        raise UserError(f"leave_one_out needs three domains, but {dataset} has {count}.")
    last = (file.steps or declarations.default_steps(dataset) or 0) - 1
    every = file.checkpoint_freq or declarations.default_checkpoint_freq(dataset)
    if (
        file.average_weights
        and every
        and last >= 0
        and not is_averaged((last - 1) // every * every, last)
    ):
        raise UserError(f"{dataset} would have one checkpoint to average. Lower checkpoint_freq.")


def read_spec(
    path: Path,
    data_dir: Path | None = None,
    output_dir: Path | None = None,
    *,
    needs_output: bool = True,
) -> Spec:
    file = read_spec_file(path)
    image_folders.declare(
        {name: resolve_path(text, path.parent) for name, text in file.folders.items()}
    )
    for dataset in file.datasets:
        _check_dataset(dataset, file)

    plugins.declare(file.plugins, [str(path.parent.resolve())] if file.plugins else [])
    builtin = own_algorithms.known_algorithms([*file.algorithms, *(file.backbones or ())])
    rows = _rows(file, builtin)
    trained = [name for name in file.algorithms if name in builtin]
    _check_route(file, trained, rows)
    backbones = (file.backbones or ["ERM"]) if rows and not _trains_nothing(file) else []
    for name in backbones:
        check_choice("algorithm in backbones:", name, builtin)
    brought = dict.fromkeys([*["ERM"] * file.cheating, *backbones])
    trained = [*(name for name in brought if name not in trained), *trained]
    for name in file.draws:
        check_choice("algorithm in [draws]:", name, [*trained, *(row.label for row in rows)])
    data_dir = data_dir or (resolve_path(file.data_dir, path.parent) if file.data_dir else None)
    output_dir = output_dir or (
        resolve_path(file.output_dir, path.parent) if file.output_dir else None
    )
    if output_dir is None and needs_output:
        raise UserError(f"{path} has no output_dir. Add one, or pass --output_dir.")
    return Spec(
        path.name,
        file,
        data_dir.absolute() if data_dir else None,
        (output_dir or Path()).absolute(),
        trained,
        rows,
        backbones,
        _overrides(file, trained, rows),
        [_network(name, path.parent, file.fine_tune) for name in file.backbone],
        [resolve_path(text, path.parent) for text in file.features],
        slurm_options(file.slurm, f"[slurm] of {path}"),
        convert(file.local, LocalKeys, f"[local] of {path}").workers,
        step_choice(output_dir, file.backbone_step) if trained else None,
    )
