"""The keys of a sweep's TOML file."""

from pathlib import Path
from typing import Annotated

import msgspec

from dare_domainbed.arguments import check_choice
from dare_domainbed.data.columns import Columns
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.errors import UserError
from dare_domainbed.loading.choice import FAST, LOADER, STOCK
from dare_domainbed.probing.builder import BACKBONE_STEPS
from dare_domainbed.probing.search import MAX_AUGMENTED_PASSES, MAX_DRAWS
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.store.job import Hparams
from dare_domainbed.toml_files import convert, read_toml

FORMAT = 1
CLUSTERS = ("slurm", "local")
DEVICES = ("auto", "cpu", "cuda")
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAWS)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
NonEmptyList = Annotated[list[str], msgspec.Meta(min_length=1)]
# The keys that take a list, for which a single value may stand.
_LISTS = (
    "datasets",
    "features",
    "algorithms",
    "backbone",
    "backbones",
    "selection",
    "test_envs",
    "ignore_columns",
    "feature_columns",
    "allow",
    "plugins",
)
_TABLES_OF_NAMES = ("folders", "variants", "per_dataset")  # Any name may be a key of these.
# Specs that are older than these keys may have hparams of their names.
_ALSO_HPARAMS = (
    LOADER,
    "tensorboard",
    "variants",
    "per_dataset",
    "label_column",
    "domain_column",
    "allow",
)
# The keys that `[per_dataset.NAME]` may set. Whatever else it holds is an hparam.
PER_DATASET_KEYS = ("steps", "checkpoint_freq", "backbone", "test_envs", LOADER)


class TrainingOptions(msgspec.Struct):
    """How training jobs run. Only the fast loader is part of a job's name, as an hparam."""

    resume: bool = False
    evaluate: str = "all"
    loader: str = STOCK
    tensorboard: bool = False

    def wrapper_options(self) -> list[str]:
        """Give them as `host.training.wrapper` takes them."""
        options = []
        if self.resume:
            options.append("resume")
        if self.evaluate == "needed":
            options.append("needed")
        if self.tensorboard:
            options.append("tensorboard")
        return options

    def check(self) -> None:
        check_choice("value of evaluate:", self.evaluate, ["all", "needed"])
        check_choice("loader", self.loader, [STOCK, FAST])


class SpecFile(TrainingOptions):
    """The file as it is written, with each value of the right type.

    A new key is a field here. That reserves its name inside tables such as `[hparams]`, where it is
    taken for a misplaced key. So list it in `_ALSO_HPARAMS`, or a stored spec may be refused.

    The manual's page on the spec is made from the sections below.

    Data
    ----
    datasets : DomainBed's datasets, or those that you name under `[folders]`.
    data_dir : The folder that holds DomainBed's datasets.
    folders : Your own datasets, as `Name = "path"`.
    features : Features files, beside or in place of `datasets`.
    label_column : The column of a table that holds the class, if that is not `label`.
    domain_column : The column that holds the domain, if that is not `domain`.
    ignore_columns : Columns of a features file to leave out.
    feature_columns : Columns that are features, whatever they look like.
    allow : The codes of the findings about a features file that you accept.

    Rows
    ----
    algorithms : DomainBed's algorithms, `LP-FT`, heads, and your own. A head brings in the
        training jobs of its `backbones`.
    plugins : Your modules that register heads or algorithms.
    backbone : A network in place of DomainBed's, or a list of them. Each gets its own rows.
    fine_tune : If false, nothing is trained, and heads use the pretrained `backbone`.
    backbones : The algorithms whose networks get heads. By default, that is ERM.
    backbone_step : The step that heads stand on: `selected`, as in a new sweep, or `last`.
    average_weights : Also fit heads on the mean of each job's checkpoints.
    augmented_passes : Also fit heads on this many augmented copies of the training rows.
    cheating : Also train one network on every domain in each trial, for `diagnose`.
    variants : `[variants.NAME]` is a further row. Give its parent, as in `algorithm = "CORAL"`,
        and the hparams to fix.
    heads : `[heads.NAME]` is the same with `head = "DARE"`. It does not take its parent's number
        in `[draws]`.

    Protocol
    --------
    test_envs : The domains to hold out, as names in quotes or numbers from 0. By default, all.
    n_trials : The number of trials.
    n_hparams : The number of draws of each algorithm.
    backbone_draws : The number of draws of ERM and the `backbones`, if not `n_hparams`. With 1,
        all heads share the backbone with default hparams.
    draws : The number of draws of single rows, as in `CORAL = 5`. It overrides those two.
    selection : The selection rules to make jobs for. Only `leave_one_out` adds two-env jobs.
    steps : The number of training steps, if not DomainBed's.
    checkpoint_freq : The steps between checkpoints, if not DomainBed's.
    holdout_fraction : The share of each domain that is its out split.
    hparams : Fixed hparams, such as `batch_size` or `timm_input_size`. Each goes only to the
        algorithms that read it, and one that none reads is refused.
    per_dataset : `[per_dataset.NAME]` holds the hparams that differ on one dataset, and its
        `steps`, `checkpoint_freq`, `backbone`, `test_envs` and `loader`.

    Running
    -------
    output_dir : The sweep's folder.
    cluster : Where to run: `slurm` or `local`.
    device : `cpu` hides any GPU from the jobs, and `cuda` makes them fail without one.
    resume : Save at each checkpoint, and go on from there after an interruption.
    evaluate : With `needed`, score only the splits that a selection rule reads.
    loader : `fast` gives the same augmentation for a fraction of the processor time.
    tensorboard : Write each job's curves for TensorBoard.
    keep_features : If false, feature files are removed after use.
    slurm : Resources and behaviour on Slurm.
    local : Its key `workers` says how many runs go at once on this machine.
    format : The version of the spec's format.
    """

    datasets: list[str] = []
    features: list[str] = []
    label_column: str | None = None
    domain_column: str | None = None
    ignore_columns: list[str] = []
    feature_columns: list[str] = []
    allow: list[str] = []
    algorithms: list[str] = []
    plugins: list[str] = []
    format: int = FORMAT
    data_dir: str | None = None
    output_dir: str | None = None
    backbone: list[str] = []
    fine_tune: bool = True
    backbones: NonEmptyList | None = None
    backbone_step: str | None = None
    average_weights: bool = False
    n_trials: Count = 3
    n_hparams: Count = 20
    backbone_draws: Count | None = None
    test_envs: list[int | str] = []
    selection: NonEmptyList = msgspec.field(default_factory=lambda: ["train_domain", "oracle"])
    steps: Positive | None = None
    checkpoint_freq: Positive | None = None
    holdout_fraction: Annotated[float, msgspec.Meta(gt=0, lt=1)] = DEFAULT_HOLDOUT
    cheating: bool = False
    augmented_passes: Annotated[int, msgspec.Meta(ge=0, le=MAX_AUGMENTED_PASSES)] = 0
    keep_features: bool = True
    cluster: str = "slurm"
    device: str = "auto"
    hparams: Hparams = {}
    draws: dict[str, Count] = {}
    variants: dict[str, Hparams] = {}
    heads: dict[str, Hparams] = {}
    per_dataset: dict[str, Hparams] = {}
    folders: dict[str, str] = {}
    slurm: Hparams = {}
    local: Hparams = {}

    def columns(self) -> Columns:
        """Give what the spec states about its features files."""
        return Columns.from_options(
            label_column=self.label_column,
            domain_column=self.domain_column,
            ignore_columns=self.ignore_columns,
            feature_columns=self.feature_columns,
            allow=self.allow,
        )

    def why_nothing_trains(self) -> str:
        """Name what keeps the spec from training any network. It is empty if nothing does."""
        if not self.datasets:
            return "A spec with no datasets"
        if not self.fine_tune:
            return "fine_tune = false"
        return ""

    def check(self) -> None:
        """Refuse a value that is none of its key's choices."""
        super().check()
        check_choice("cluster", self.cluster, CLUSTERS)
        check_choice("device", self.device, DEVICES)
        if self.backbone_step is not None:
            check_choice("backbone_step", self.backbone_step, BACKBONE_STEPS)
        for rule in self.selection:
            check_choice("selection rule", rule, RULES)


class LocalKeys(msgspec.Struct):
    """The `[local]` table."""

    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None


def is_a_key(name: str) -> bool:
    """Say whether a name is that of one of the spec's keys, and so of no hparam."""
    return name in SpecFile.__struct_fields__ and name not in _ALSO_HPARAMS


def _refuse_misplaced_keys(table: Hparams, path: Path) -> None:
    """Refuse a key that was typed below a table's heading, where TOML makes it that table's."""
    for name, inner in table.items():
        if name in _TABLES_OF_NAMES or not isinstance(inner, dict):
            continue
        for key in inner:
            if is_a_key(key) or (name != "hparams" and key in _ALSO_HPARAMS):
                raise UserError(
                    f"In {path}, {key} stands under [{name}]. Move it above the tables."
                )


def _with_loader(hparams: Hparams, stated: str | None) -> Hparams:
    """Give the hparams with the fast loader among them, if it is asked for in either place."""
    loader = hparams.get(LOADER, stated or STOCK)
    if stated not in (None, loader):
        raise UserError("loader and the hparam loader disagree. Keep one.")
    if loader not in (STOCK, FAST):  # An algorithm's own hparam, or else it is refused as any is.
        return hparams
    others = {key: value for key, value in hparams.items() if key != LOADER}
    return {**others, LOADER: FAST} if loader == FAST else others


def _file_of(table: Hparams, where: str) -> SpecFile:
    """Turn a table into a spec's keys, and check each by itself."""
    table = dict(table)
    for key in _LISTS:
        if isinstance(table.get(key), str | int):
            table[key] = [table[key]]
    file = convert(table, SpecFile, where)
    for key in _LISTS:
        values = getattr(file, key)
        if values:
            setattr(file, key, list(dict.fromkeys(values)))
    file.backbone = [network for network in file.backbone if network]  # "" is DomainBed's own.
    file.check()
    file.hparams = _with_loader(file.hparams, table.get(LOADER))
    return file


def on_dataset(file: SpecFile, dataset: str) -> SpecFile:
    """Give the spec as it holds for one dataset, with that dataset's table laid over it."""
    where = f"[per_dataset.{dataset}]"
    own = dict(file.per_dataset[dataset])
    own_hparams = own.pop("hparams", {})
    if not isinstance(own_hparams, dict):
        raise UserError(f"In {where}, hparams must be a table.")
    own.update(own_hparams)
    table = msgspec.structs.asdict(file)
    del table[LOADER]  # By now it is among the hparams.
    hparams = dict(file.hparams)
    if "backbone" in own or "timm_backbone" in own:  # It replaces the network of the others.
        table["backbone"] = []
        hparams.pop("timm_backbone", None)
    for key, value in own.items():
        if is_a_key(key) and key not in PER_DATASET_KEYS:
            raise UserError(
                f"{key} cannot differ by dataset, so move it above the tables. {where} takes "
                f"hparams, and {', '.join(PER_DATASET_KEYS)}."
            )
        if key in PER_DATASET_KEYS and key != LOADER:
            table[key] = value
        else:
            hparams[key] = value
    return _file_of({**table, "datasets": [dataset], "hparams": hparams, "per_dataset": {}}, where)


def read_spec_file(path: Path) -> SpecFile:
    """Read a spec's keys, and check each by itself."""
    table = read_toml(path)
    if isinstance(table.get("format"), int) and table["format"] > FORMAT:
        raise UserError(f"{path} is for a newer dare-domainbed. Upgrade to read it.")
    _refuse_misplaced_keys(table, path)
    file = _file_of(table, str(path))
    if not file.datasets and not file.features:
        raise UserError(f"In {path}: missing required field `datasets`, or else `features`.")
    for name in file.per_dataset:
        check_choice("dataset in [per_dataset]:", name, file.datasets)
    return file
