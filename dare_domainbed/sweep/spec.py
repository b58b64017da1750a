"""A sweep's TOML file, checked whole before anything runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dare_domainbed import plugins
from dare_domainbed.arguments import check_choice
from dare_domainbed.checks.context import JobGroup, Preflight
from dare_domainbed.cluster import local
from dare_domainbed.cluster.ledger import MAX_RUNS
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.data import image_folders
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import own_algorithms
from dare_domainbed.host.hparams import check_linear_head
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.probing.builder import weights_of
from dare_domainbed.probing.request import SplitPlan
from dare_domainbed.probing.search import HeadRow, head_row
from dare_domainbed.store.job import VARIANT_OF, Hparams
from dare_domainbed.sweep import spec_checks, spec_hparams
from dare_domainbed.sweep.backbone_step import StepChoice, check_checkout, step_choice
from dare_domainbed.sweep.spec_file import LocalKeys, SpecFile, on_dataset, read_spec_file
from dare_domainbed.sweep.variants import Variant, parents_named, variants_of
from dare_domainbed.toml_files import convert, resolve_path

MAX_HEADS = 1_000_000


@dataclass(frozen=True)
class Spec:
    """A file's keys, with its paths resolved and its algorithms sorted into jobs and heads."""

    path: Path
    file: SpecFile
    data_dir: Path | None
    output_dir: Path
    trained: list[str]
    """The algorithms that DomainBed's own script trains, and their variants."""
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
    variants: dict[str, Variant]
    per_dataset: dict[str, "Spec"] = field(default_factory=dict)
    """The spec as it holds for each dataset that has a table of its own."""

    @property
    def name(self) -> str:
        return self.path.name

    def on(self, dataset: str) -> "Spec":
        """Give the spec as it holds for one of its datasets."""
        return self.per_dataset.get(dataset, self)

    def parent_of(self, row: str) -> str:
        """Give the algorithm or the head that a variant varies. Any other name is given back."""
        return self.variants[row].parent if row in self.variants else row

    @property
    def trained_variants(self) -> dict[str, dict[str, Any]]:
        """What each variant of an algorithm fixes, with its parent as its jobs are told it."""
        found = {}
        for name, variant in self.variants.items():
            if not variant.is_head:
                found[name] = {**variant.fixed, VARIANT_OF: variant.parent}
        return found

    @property
    def algorithms(self) -> list[str]:
        """The algorithms whose code trains the rows of `trained`."""
        return list(dict.fromkeys(map(self.parent_of, self.trained)))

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
        """Give the number of draws of a row that is trained. A variant has its parent's."""
        parent = self.parent_of(algorithm)
        for name in (algorithm, parent):
            if name in self.file.draws:
                return self.file.draws[name]
        is_a_backbone = parent == "ERM" or parent in self.backbones or algorithm in self.backbones
        if self.file.backbone_draws and is_a_backbone:
            return self.file.backbone_draws
        return self.file.n_hparams

    def overrides_of(self, algorithm: str) -> Hparams:
        """Give the `--hparams` of one trained row's jobs, less the network."""
        parent = self.parent_of(algorithm)
        overrides = spec_hparams.overrides_for(
            parent, self.overrides, self.algorithms, self.file.datasets
        )
        if algorithm not in self.variants:
            return overrides
        return {**overrides, **self.trained_variants[algorithm]}

    def check_size(self, n_held_out_sets: int) -> None:
        """Refuse a spec with more jobs or heads than the limits, before they are listed."""
        n_networks = max(len(spec.networks) for spec in (self, *self.per_dataset.values()))
        n_cells = n_held_out_sets * self.file.n_trials * max(n_networks, 1)
        n_jobs = n_cells * sum(map(self.n_draws, self.trained))
        if n_jobs > MAX_RUNS:
            raise UserError(
                f"The spec asks for {n_jobs:,} training jobs; the limit is {MAX_RUNS:,}."
            )
        n_sources = max(len(self.backbones), 1) * len(self.weights)
        n_heads = n_cells * n_sources * sum(row.n_hparams for row in self.rows)
        if n_heads > MAX_HEADS:
            raise UserError(f"The spec asks for {n_heads:,} heads; the limit is {MAX_HEADS:,}.")

    def job_groups(self) -> list[JobGroup]:
        """Sort the training jobs and frozen networks by the hparams that they are given."""
        usual = [dataset for dataset in self.file.datasets if dataset not in self.per_dataset]
        parts = [(self, usual)] if usual else []
        parts += [(part, [dataset]) for dataset, part in self.per_dataset.items()]
        plain = [name for name in self.trained if name not in self.variants]
        groups = []
        for part, datasets in parts:
            if plain or not self.trained:
                backbones = [name for name in plain if name in self.backbones]
                groups.append(JobGroup(datasets, plain, part.overrides, part.networks, backbones))
            for name in self.trained:
                if name in self.variants:
                    parents = [self.parent_of(name)]
                    backbones = parents if name in self.backbones else []
                    overrides = part.overrides_of(name)
                    groups.append(JobGroup(datasets, parents, overrides, part.networks, backbones))
        return groups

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
            algorithms=self.algorithms,
            overrides=self.overrides,
            sweep=self.output_dir,
            slurm=slurm,
            networks=self.networks,
            backbones=[self.parent_of(name) for name in self.backbones],
            weights=self.weights,
            options=self.file.wrapper_options(),
            gpu=needs_gpu,
            groups=self.job_groups(),
            variants={name: self.parent_of(name) for name in self.trained if name in self.variants},
        )


def _declare_own_code_and_data(file: SpecFile, folder: Path) -> None:
    """Make the spec's datasets and plugins known, until the running call ends."""
    image_folders.declare({name: resolve_path(text, folder) for name, text in file.folders.items()})
    for dataset in file.datasets:
        own_file = on_dataset(file, dataset) if dataset in file.per_dataset else file
        spec_checks.check_dataset(dataset, own_file)
    if file.plugins:
        plugins.declare(file.plugins, [str(folder.resolve())])


def _head_rows(file: SpecFile, trainable: list[str], variants: dict[str, Variant]) -> list[HeadRow]:
    """Make a row for each head in `algorithms`, and for each variant of a head."""
    rows = {}
    for name in file.algorithms:
        if name not in trainable and name not in variants:
            known = [*trainable, *registry.head_specs(), *registry.ALIASES, *variants]
            check_choice("algorithm", name, known)
            row = head_row(name, name, file.hparams)
            rows[row.label] = row
    for variant in variants.values():
        if variant.is_head:
            row = head_row(variant.name, variant.parent, {**file.hparams, **variant.fixed})
            rows[row.label] = row
    for row in rows.values():
        row.n_hparams = file.n_hparams
        if row.label in file.variants:
            row.n_hparams = file.draws.get(row.head, row.n_hparams)
        row.n_hparams = file.draws.get(row.label, row.n_hparams)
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


def _part_for(dataset: str, spec: Spec, trainable: list[str]) -> Spec:
    """Give the spec with the keys and hparams of one dataset's table."""
    file = on_dataset(spec.file, dataset)
    rows = _head_rows(file, trainable, spec.variants)
    table = f"[per_dataset.{dataset}]"
    overrides = spec_hparams.training_overrides(file, spec.algorithms, rows, table)
    networks = _networks(file, spec.path.parent)
    return replace(spec, file=file, rows=rows, overrides=overrides, networks=networks)


def _networks(file: SpecFile, folder: Path) -> list[str]:
    return [_network(name, folder, file.fine_tune) for name in spec_hparams.networks_named(file)]


def _check_keys_go_together(file: SpecFile, named: list[str], rows: list[HeadRow]) -> None:
    """Check the keys as they hold for each dataset."""
    if not file.per_dataset or len(file.per_dataset) < len(file.datasets):
        spec_checks.check_keys_go_together(file, named, rows)
    for dataset in file.per_dataset:
        spec_checks.check_keys_go_together(on_dataset(file, dataset), named, rows)


def _check_backbones(spec: Spec) -> None:
    """Refuse a backbone that cannot carry heads, or that would lack some of its parent's draws."""
    for name in spec.backbones:
        check_linear_head(f"{name}+{spec.rows[0].label}", spec.overrides_of(name))
        parent = spec.parent_of(name)
        is_stated = name in spec.file.draws
        if parent in spec.trained and not is_stated and spec.n_draws(name) != spec.n_draws(parent):
            raise UserError(
                f"backbone_draws would give {name} {spec.n_draws(name)} draw(s), but its parent "
                f"{parent} has {spec.n_draws(parent)}. Give {parent} a number in [draws], which "
                f"then holds for both, or else give {name} its own."
            )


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

    mentioned = file.algorithms + (file.backbones or []) + parents_named(file)
    wanted = [name for name in mentioned if name not in file.variants]
    trainable = own_algorithms.known_algorithms(wanted)
    variants = variants_of(file, trainable)
    trained_variants = [name for name, variant in variants.items() if not variant.is_head]
    rows = _head_rows(file, trainable, variants)
    named = [name for name in file.algorithms if name in trainable] + trained_variants
    _check_keys_go_together(file, named, rows)
    backbones = _backbones(file, rows, trainable + trained_variants)
    trained = _with_those_needed(named, backbones, file.cheating)
    parents = [variants[name].parent if name in variants else name for name in trained]
    with_draws = trained + [row.label for row in rows]
    with_draws += [variants[name].parent for name in file.variants]
    for name in file.draws:
        check_choice("algorithm in [draws]:", name, set(with_draws))

    output_dir = _folder(output_dir, file.output_dir, path.parent)
    if output_dir is None and needs_output:
        raise UserError(f"{path} has no output_dir. Add one, or pass --output_dir.")
    overrides = spec_hparams.training_overrides(file, list(dict.fromkeys(parents)), rows)
    if backbones:
        check_checkout(file.backbone_step, file.average_weights)
    spec = Spec(
        path=path,
        file=file,
        data_dir=_folder(data_dir, file.data_dir, path.parent),
        output_dir=output_dir or Path.cwd(),
        trained=trained,
        rows=rows,
        backbones=backbones,
        overrides=overrides,
        networks=_networks(file, path.parent),
        features=[resolve_path(text, path.parent) for text in file.features],
        slurm=slurm_options(file.slurm, f"[slurm] of {path}"),
        workers=convert(file.local, LocalKeys, f"[local] of {path}").workers,
        step_choice=step_choice(output_dir, file.backbone_step) if trained else None,
        variants=variants,
    )
    parts = {dataset: _part_for(dataset, spec, trainable) for dataset in file.per_dataset}
    for part in (spec, *parts.values()):
        _check_backbones(part)
    return replace(spec, per_dataset=parts)
