"""A training job as a stage of a run."""

from dare_domainbed.cluster.ledger import Stage
from dare_domainbed.store.checkpoint_files import AVERAGED
from dare_domainbed.store.records import CHECKPOINT, DONE, RESULTS


def training_stage(argv: list[str], folder: str, last_step: int | None) -> Stage:
    records, done, *weights = (f"{folder}/{name}" for name in (RESULTS, DONE, CHECKPOINT, AVERAGED))
    return Stage(argv, [done], records, last_step, overwrites=[done, *weights])
