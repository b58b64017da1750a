"""A training job as a stage of a run."""

from collections.abc import Sequence

from dare_domainbed.cluster.ledger import Stage
from dare_domainbed.cluster.saves import SAVES
from dare_domainbed.store.checkpoint_files import AVERAGED
from dare_domainbed.store.records import CHECKPOINT, DONE, RESULTS

SCRIPT = "domainbed.scripts.train"


def training_module(options: Sequence[str]) -> list[str]:
    """Give what follows `python -m`. With none of the wrapper's options, it is the script."""
    return ["dare_domainbed.host.training.wrapper", ",".join(options)] if options else [SCRIPT]


def training_stage(argv: list[str], folder: str, last_step: int | None, resumes: bool) -> Stage:
    names = RESULTS, SAVES, DONE, CHECKPOINT, AVERAGED
    records, saves, done, *weights = (f"{folder}/{name}" for name in names)
    return Stage(argv, [done], records, last_step, [done, *weights], saves, resumes)
