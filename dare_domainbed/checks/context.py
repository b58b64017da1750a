"""What a piece of work needs in order to succeed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.store.job import Hparams


@dataclass
class Preflight:
    """Every check takes one of these, and finds nothing where it asks for nothing."""

    datasets: Sequence[str] = ()
    data_dir: Path | None = None
    holdout_fraction: float = DEFAULT_HOLDOUT
    algorithms: Sequence[str] = ()
    overrides: Hparams = field(default_factory=dict)
    sweep: Path = Path()
    slurm: SlurmOptions | None = None
    networks: Sequence[str] = ()
    """Each is a value for `timm_backbone`, beside the overrides."""
    backbones: Sequence[str] = ()
    """The algorithms whose networks get heads."""
    awaiting_heads: Sequence[Path] = ()
    """The folders of finished jobs that are still to get heads, on these `weights`."""
    weights: Sequence[str] = ("last",)
    options: Sequence[str] = ()
    """Of `resume` and `needed`, those that the training jobs get."""
    unlabelled: bool = False
    """Whether the jobs' task is domain adaptation."""
    trains: bool = True
    """False once every training job is finished."""
    here: bool = False
    """Whether the jobs run on this machine, and so have its GPUs and no others."""
    gpu: bool = False
    """Whether they are to use one of those."""
    autoload: bool = True
    """Whether jobs get the plugin whatever DARE_DOMAINBED_AUTOLOAD says, as launched ones do."""
    read_images: bool = False
    fetch_weights: bool = False
    listings: dict[str, Listing | None] = field(default_factory=dict)
    """What the check of the data saw, kept for later checks. None: sound, but no image folder."""
    restarting: list[str] = field(default_factory=list)
    """The algorithms that were found not to resume."""
