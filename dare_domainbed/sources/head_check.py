"""The proof that a rebuilt network is the one under a stored head: it repeats the head's record."""

from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.heads.layer import Layer
from dare_domainbed.sources import job_splits
from dare_domainbed.sources.checkpoint import MOST_ROWS_TO_CHECK, CheckpointSource
from dare_domainbed.store.records import Part, Record


def _can_be_repeated(source: CheckpointSource, record: Record) -> bool:
    """Say whether the head's data is still at hand, and its network had not diverged."""
    assert record.source
    if record.source.diverged or source.has_other_data():
        return False
    return record.source.data in (None, source.data_digest)


def _predictions_on(
    env: int, source: CheckpointSource, record: Record, layer: Layer
) -> dict[Part, Predictions]:
    """Score a held-out domain as the head's record did. Leave out a large in split if possible."""
    in_split = source.splits[env, "in"]
    splits = {(env, "out"): source.splits[env, "out"]}
    if record.uses_test_inputs or len(in_split) <= MOST_ROWS_TO_CHECK:
        splits[env, "in"] = in_split
    workers = source.hparams.get("loader_workers")
    features = job_splits.features_of_splits(source.featurizer, splits, workers, source.device)
    if record.uses_test_inputs and layer.config.adapter and len(in_split) > 1:
        layer = layer.adapt(features[env, "in"].X)
    return {part: Predictions.of(layer, rows) for part, rows in features.items()}


def check_head(source: CheckpointSource, record: Record, layer: Layer) -> None:
    """Refuse a network on which the `layer` misses the test accuracy in its head's `record`."""
    if not _can_be_repeated(source, record):
        return
    for env in record.job.test_envs:
        for part, predictions in _predictions_on(env, source, record, layer).items():
            flips = job_splits.surplus(record, part, predictions)
            n_rows = len(predictions.labels)
            if source.may_be_another_network:  # Its rival, such as its average, scores much alike.
                misses = abs(flips) > job_splits.most_flips_by_rounding(n_rows)
            else:
                misses = job_splits.shows_a_change(flips, n_rows)
            if misses:
                raise UserError(
                    f"This head scores {predictions.accuracy():.1%} on env {env} with the network "
                    f"that {record.trained_by} now predicts with, but recorded "
                    f"{record.accuracy(*part):.1%}. It was fitted on another network of "
                    f"{source.path}, or with other code or data. Restore those, or fit the head "
                    "again in a new --output_dir."
                )
