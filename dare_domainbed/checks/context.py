"""What a piece of work is about to do, as the checks see it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dare_domainbed.checks.folders import Inspection, inspect
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.store.job import Hparams


@dataclass(frozen=True)
class JobGroup:
    """Jobs that are given the same hparams. Each field is as in `Preflight`."""

    datasets: Sequence[str]
    algorithms: Sequence[str]
    overrides: Hparams
    networks: Sequence[str]
    backbones: Sequence[str]


@dataclass(frozen=True)
class Preflight:
    """Every check takes one of these, and finds nothing where it asks for nothing."""

    datasets: Sequence[str] = ()
    data_dir: Path | None = None
    holdout_fraction: float = DEFAULT_HOLDOUT
    algorithms: Sequence[str] = ()
    overrides: Hparams = field(default_factory=dict)
    sweep: Path = Path()
    """The folder that the jobs go into. It may not exist yet."""
    slurm: SlurmOptions | None = None
    """Without these, the jobs run on this machine."""
    networks: Sequence[str] = ()
    """Each is a value for `timm_backbone`, beside the overrides."""
    backbones: Sequence[str] = ()
    """The algorithms whose networks get heads, on these `weights`."""
    weights: Sequence[str] = ("last",)
    options: Sequence[str] = ()
    """Of `resume` and `needed`, those that the training jobs get."""
    unlabelled: bool = False
    """Whether the jobs' task is domain adaptation."""
    gpu: bool = False
    """Whether the jobs must have a GPU."""
    results: Collection[str] = ()
    """The folders of the training jobs and their heads, of which some may be finished."""
    awaiting_heads: Sequence[Path] = ()
    """The folders of finished jobs that are still to get heads."""
    trains: bool = True
    """False once every training job is finished."""
    groups: Sequence[JobGroup] = ()
    """The jobs by the hparams that they are given, if those differ by dataset or by variant."""
    variants: Mapping[str, str] = field(default_factory=dict)
    """The algorithm that trains each variant."""
    _inspected: dict[tuple[str, Path | None, float], Inspection] = field(default_factory=dict)

    def of_each_group(self) -> list["Preflight"]:
        """Give the work in parts, in each of which all jobs are given the same hparams."""
        return [replace(self, groups=(), **vars(group)) for group in self.groups] or [self]

    @property
    def inspections(self) -> dict[str, Inspection]:
        """Each dataset is listed once, however many checks and copies of this ask."""
        found = {}
        for name in self.datasets:
            key = (name, self.data_dir, self.holdout_fraction)
            if key not in self._inspected:
                self._inspected[key] = inspect(*key)
            found[name] = self._inspected[key]
        return found

    @property
    def listings(self) -> dict[str, Listing | None]:
        """The datasets that are sound. Those that are no folder of images have no listing."""
        listings = {}
        for name, inspection in self.inspections.items():
            if inspection.is_sound:
                listings[name] = inspection.listing
        return listings
