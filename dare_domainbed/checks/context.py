"""What a piece of work is about to do, as the checks see it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dare_domainbed.checks.folders import Inspection, inspect
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.store.job import Hparams


@dataclass(frozen=True)
class Preflight:
    """Every check takes one of these, and finds nothing where it asks for nothing."""

    datasets: Sequence[str] = ()
    data_dir: Path | None = None
    holdout_fraction: float = DEFAULT_HOLDOUT
    algorithms: Sequence[str] = ()
    overrides: Hparams = field(default_factory=dict)
    sweep: Path = Path()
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

    @cached_property
    def inspections(self) -> dict[str, Inspection]:
        """Each dataset is listed once, however many checks ask."""
        return {name: inspect(name, self.data_dir, self.holdout_fraction) for name in self.datasets}

    @property
    def listings(self) -> dict[str, Listing | None]:
        """The datasets that are sound. Those that are no folder of images have no listing."""
        listings = {}
        for name, inspection in self.inspections.items():
            if inspection.is_sound:
                listings[name] = inspection.listing
        return listings
