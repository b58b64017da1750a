"""The keys of a sweep's TOML file. docs/sweeps.md explains each."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import msgspec

from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.probing.search import MAX_AUGMENTED_PASSES, MAX_DRAWS
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.store.job import Hparams
from dare_domainbed.toml_files import convert, read_toml

FORMAT = 1
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAWS)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Names = Annotated[list[str], msgspec.Meta(min_length=1)]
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
    "plugins",
)


class Running(msgspec.Struct):
    """How training jobs run. Neither key is part of a job's name."""

    resume: bool = False
    evaluate: str = "all"

    def options(self) -> list[str]:
        """Give them as `host.training.wrapper` takes them."""
        return [*["resume"] * self.resume, *["needed"] * (self.evaluate == "needed")]

    def check(self) -> None:
        check_choice("value of evaluate:", self.evaluate, ["all", "needed"])


class SpecFile(Running):
    """The file as it is written, with each value of the right type."""

    datasets: list[str] = []
    features: list[str] = []
    ignore_columns: list[str] = []
    feature_columns: list[str] = []
    algorithms: list[str] = []
    plugins: list[str] = []
    format: int = FORMAT
    data_dir: str | None = None
    output_dir: str | None = None
    backbone: list[str] = []
    fine_tune: bool = True
    backbones: Names | None = None
    backbone_step: str | None = None
    average_weights: bool = False
    n_trials: Count = 3
    n_hparams: Count = 20
    backbone_draws: Count | None = None
    test_envs: list[int | str] = []
    selection: Names = msgspec.field(default_factory=lambda: ["train_domain", "oracle"])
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
    heads: dict[str, Hparams] = {}
    folders: dict[str, str] = {}
    slurm: Hparams = {}
    local: Hparams = {}


class LocalKeys(msgspec.Struct):
    """The `[local]` table."""

    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None


def check_choice(kind: str, name: str, valid: Collection[str]) -> None:
    if name not in valid:
        raise unknown_name(kind, name, valid)


def read_spec_file(path: Path) -> SpecFile:
    table = read_toml(path)
    if isinstance(table.get("format"), int) and table["format"] > FORMAT:
        raise UserError(f"{path} is for a newer dare-domainbed. Upgrade to read it.")
    for key in _LISTS:
        if isinstance(table.get(key), str | int):
            table[key] = [table[key]]
    for name, inner in table.items():
        if isinstance(inner, dict) and name != "folders":
            for key in inner.keys() & set(SpecFile.__struct_fields__):
                raise UserError(
                    f"In {path}, {key} stands under [{name}]. Move it above the tables."
                )
    file = convert(table, SpecFile, str(path))
    if not file.datasets and not file.features:
        raise UserError(f"In {path}: missing required field `datasets`, or else `features`.")
    for key in _LISTS:
        if values := getattr(file, key):
            setattr(
                file, key, [one for one in dict.fromkeys(values) if one != "" or key != "backbone"]
            )
    file.check()
    check_choice("cluster", file.cluster, ["slurm", "local"])
    check_choice("device", file.device, ["auto", "cpu", "cuda"])
    if file.backbone_step is not None:
        check_choice("backbone_step", file.backbone_step, ["last", "selected"])
    for rule in file.selection:
        check_choice("selection rule", rule, RULES)
    return file
