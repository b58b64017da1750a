"""A sweep's TOML file, checked whole before anything runs."""

from dataclasses import dataclass
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.checks.context import Preflight
from dare_domainbed.cluster import local
from dare_domainbed.cluster.ledger import MAX_RUNS
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.data import image_folders
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import own_algorithms
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.probing.arguments import check_choice
from dare_domainbed.probing.builder import weights_of
from dare_domainbed.probing.request import SplitPlan
from dare_domainbed.probing.search import HeadRow, head_row
from dare_domainbed.store.job import Hparams
from dare_domainbed.sweep import spec_checks, spec_hparams
from dare_domainbed.sweep.backbone_step import StepChoice, check_checkout, step_choice
from dare_domainbed.sweep.spec_file import LocalKeys, SpecFile, read_spec_file
from dare_domainbed.toml_files import convert, resolve_path

MAX_HEADS = 1_000_000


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
    """What the sweep's first launch chose, or will choose. A spec that trains nothing has none."""

    @property
    def backbone_step(self) -> str:
        """The step that heads are fitted on: the spec's, or else the sweep's."""
        if self.file.backbone_step:
            return self.file.backbone_step
        return self.step_choice.backbone_step if self.step_choice else "last"

    @property
    def weights(self) -> list[str]:
        """Which of a backbone's weights get heads."""
        return weights_of(self.backbone_step, self.file.average_weights)

    @property
    def split_plan(self) -> SplitPlan:
        return SplitPlan(
            self.file.n_trials,
            pairs="leave_one_out" in self.file.selection,
            test_envs=self.file.test_envs,
            holdout_fraction=self.file.holdout_fraction,
        )

    def n_draws(self, algorithm: str) -> int:
        """Give the number of draws of an algorithm that is trained."""
        if algorithm in self.file.draws:
            return self.file.draws[algorithm]
        if self.file.backbone_draws and (algorithm == "ERM" or algorithm in self.backbones):
            return self.file.backbone_draws
        return self.file.n_hparams

    def overrides_of(self, algorithm: str) -> Hparams:
        """Give the `--hparams` of one algorithm's jobs, less the network."""
        return spec_hparams.overrides_for(
            algorithm, self.overrides, self.trained, self.file.datasets
        )

    def check_size(self, n_held_out_sets: int) -> None:
        """Refuse a spec with more jobs or heads than the limits, before they are listed."""
        n_cells = n_held_out_sets * self.file.n_trials * max(len(self.networks), 1)
        n_jobs = n_cells * sum(map(self.n_draws, self.trained))
        if n_jobs > MAX_RUNS:
            raise UserError(
                f"The spec asks for {n_jobs:,} training jobs; the limit is {MAX_RUNS:,}."
            )
        n_sources = max(len(self.backbones), 1) * len(self.weights)
        n_heads = n_cells * n_sources * sum(row.n_hparams for row in self.rows)
        if n_heads > MAX_HEADS:
            raise UserError(f"The spec asks for {n_heads:,} heads; the limit is {MAX_HEADS:,}.")

    def preflight(self, cluster: str) -> Preflight:
        """Describe the spec's work for the checks."""
        slurm = self.slurm if cluster == "slurm" else None
        if self.file.device == "auto":
            needs_gpu = slurm.asks_for_gpu if slurm else bool(local.gpus())
        else:
            needs_gpu = self.file.device == "cuda"
        return Preflight(
            datasets=self.file.datasets,
            data_dir=self.data_dir,
            holdout_fraction=self.file.holdout_fraction,
            algorithms=self.trained,
            overrides=self.overrides,
            sweep=self.output_dir,
            slurm=slurm,
            networks=self.networks,
            backbones=self.backbones,
            weights=self.weights,
            options=self.file.wrapper_options(),
            gpu=needs_gpu,
        )


def _declare_own_code_and_data(file: SpecFile, folder: Path) -> None:
    """Make the spec's datasets and plugins known, until the running call ends."""
    image_folders.declare({name: resolve_path(text, folder) for name, text in file.folders.items()})
    for dataset in file.datasets:
        spec_checks.check_dataset(dataset, file)
    if file.plugins:
        plugins.declare(file.plugins, [str(folder.resolve())])


def _row_of_table(label: str, file: SpecFile, trainable: list[str]) -> HeadRow:
    """Make the row that the table `[heads.LABEL]` describes."""
    fixed = dict(file.heads[label])
    head = fixed.pop("head", label)
    if label in trainable or (registry.is_head(label) and head != label):
        raise UserError(f"[heads.{label}] would pass for the algorithm {label}. Rename it.")
    names_a_head = "head" in file.heads[label] or registry.is_head(label)
    if not names_a_head or not isinstance(head, str):
        raise UserError(f'[heads.{label}] must name its head, as in head = "DARE".')
    for key in fixed:
        check_choice(f"key in [heads.{label}]:", key, ["head", *registry.head_spec(head).space])
    return head_row(label, head, {**file.hparams, **fixed})


def _head_rows(file: SpecFile, trainable: list[str]) -> list[HeadRow]:
    """Make a row for each head in `algorithms`, and for each table under `[heads]`."""
    rows = {}
    for name in file.algorithms:
        if name not in trainable and name not in file.heads:
            check_choice("algorithm", name, [*trainable, *registry.head_specs(), *registry.ALIASES])
            row = head_row(name, name, file.hparams)
            rows[row.label] = row
    for label in file.heads:
        row = _row_of_table(label, file, trainable)
        rows[row.label] = row
    for row in rows.values():
        row.n_hparams = file.draws.get(row.label, file.n_hparams)
    return list(rows.values())


def _backbones(file: SpecFile, rows: list[HeadRow], trainable: list[str]) -> list[str]:
    """Give the algorithms whose networks get the heads."""
    if not rows or file.why_nothing_trains():
        return []
    backbones = file.backbones or ["ERM"]
    for name in backbones:
        check_choice("algorithm in backbones:", name, trainable)
    return backbones


def _with_those_needed(named: list[str], backbones: list[str], cheating: bool) -> list[str]:
    """Give the algorithms to train: first those that heads or cheating bring in, then the named."""
    needed = ["ERM", *backbones] if cheating else backbones
    return [name for name in dict.fromkeys(needed) if name not in named] + named


def _network(name: str, folder: Path, fine_tune: bool) -> str:
    """Give a network's name with its path made absolute, and refuse one that timm cannot build."""
    name = absolute_name(name, folder)
    if fine_tune or not is_custom(name):
        timm_source(name)
    return name


def _folder(given: Path | None, in_spec: str | None, spec_folder: Path) -> Path | None:
    """Give the folder that the caller names, or else the one that the spec does."""
    if given:
        return given.absolute()
    if in_spec:
        return resolve_path(in_spec, spec_folder)
    return None


def read_spec(
    path: Path,
    data_dir: Path | None = None,
    output_dir: Path | None = None,
    *,
    needs_output: bool = True,
) -> Spec:
    """Read and check a spec, and declare its datasets and plugins. The two folders override it."""
    file = read_spec_file(path)
    _declare_own_code_and_data(file, path.parent)

    trainable = own_algorithms.known_algorithms(file.algorithms + (file.backbones or []))
    rows = _head_rows(file, trainable)
    named = [name for name in file.algorithms if name in trainable]
    spec_checks.check_keys_go_together(file, named, rows)
    backbones = _backbones(file, rows, trainable)
    trained = _with_those_needed(named, backbones, file.cheating)
    for name in file.draws:
        check_choice("algorithm in [draws]:", name, trained + [row.label for row in rows])

    output_dir = _folder(output_dir, file.output_dir, path.parent)
    if output_dir is None and needs_output:
        raise UserError(f"{path} has no output_dir. Add one, or pass --output_dir.")
    overrides = spec_hparams.training_overrides(file, trained, rows)
    networks = spec_hparams.networks_named(file)
    if backbones:
        check_checkout(file.backbone_step, file.average_weights)
    return Spec(
        name=path.name,
        file=file,
        data_dir=_folder(data_dir, file.data_dir, path.parent),
        output_dir=output_dir or Path.cwd(),
        trained=trained,
        rows=rows,
        backbones=backbones,
        overrides=overrides,
        networks=[_network(name, path.parent, file.fine_tune) for name in networks],
        features=[resolve_path(text, path.parent) for text in file.features],
        slurm=slurm_options(file.slurm, f"[slurm] of {path}"),
        workers=convert(file.local, LocalKeys, f"[local] of {path}").workers,
        step_choice=step_choice(output_dir, file.backbone_step) if trained else None,
    )
