"""`cancel`: stopping a sweep's jobs, and no others. It imports no torch."""

from dataclasses import dataclass

from dare_domainbed.arguments import PathLike
from dare_domainbed.cluster import control
from dare_domainbed.isolation import isolated
from dare_domainbed.sweep.status import launched_sweep


@dataclass(frozen=True)
class CancelResult:
    """What `cancel` has done."""

    n_stopped: int
    """The number of runs that were running or queued."""


@isolated()
def cancel(folder: PathLike) -> CancelResult:
    """Stop a sweep's jobs and wait until they have gone, as `dare-domainbed cancel` does.

    Finished work is kept, and a new launch goes on from it.

    Parameters
    ----------
    folder : the sweep's `output_dir`.

    Returns
    -------
    CancelResult
        Its `n_stopped` is the number of runs that were running or queued.

    Examples
    --------
    >>> from dare_domainbed import cancel
    >>> cancel("runs").n_stopped
    0
    """
    return CancelResult(control.cancel(launched_sweep(folder)))
