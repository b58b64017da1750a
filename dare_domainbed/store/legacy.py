"""Turning the records of earlier releases into today's, in memory, as they are read.

What such a record lacks becomes one of its `LegacyFacts`. No other module needs to know where an
earlier release kept a value, or which empty field gives an old record away.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed.store.inputs import FitSummary, RecordedInputs
from dare_domainbed.store.records import FEATURES_FILE, LegacyFacts, Record

# An empty file in the folder of a head that `knew_no_prior`, once it is known to need none.
NEEDS_NO_PRIOR = "needs_no_prior"
_HEADS_WITH_A_PRIOR = ("DARE", "DARE-JIT")


def upgrade(record: Record, raw: Mapping[str, Any]) -> None:
    """Complete a record from the decoded line `raw`, if an earlier release wrote that."""
    is_head = record.source or record.is_stock_head
    if not (is_head or "head_converged" in raw or "inner_fits" in raw):
        return  # Only the records of heads have changed.
    source = raw["source"] if record.source else {}
    if record.source and record.inputs == RecordedInputs():
        record.inputs = RecordedInputs(
            domains=tuple(source.get("domains", ())), data=record.source.data or ""
        )
    if record.fit == FitSummary():
        record.fit = FitSummary(
            converged=raw.get("head_converged") is not False,
            candidates=int(source.get("inner_fits") or raw.get("inner_fits") or 0),
            choice=source.get("choice", ""),
        )
    if record.source and record.source.diverged and record.source.backbone == FEATURES_FILE:
        # A table's empty cells were taken for the features of a network that had diverged.
        record.source = msgspec.structs.replace(record.source, diverged=False)
    if is_head:
        record.legacy = _facts_of_head(record, source)


def _facts_of_head(record: Record, source: Mapping[str, Any]) -> LegacyFacts:
    """Work out what a head's record lacks. `source` is empty on the stock route."""
    # Heads have recorded their number of rows since the release that corrected those rules.
    is_old = not record.fit.rows
    head = source.get("head") or record.job.algorithm
    backbone_is_balanced = bool(source and (record.hparams or {}).get("class_balanced"))
    return LegacyFacts(
        fitted_by_old_rules=is_old,
        saw_recent_inputs=is_old and record.is_stock_head,
        knew_no_prior=is_old and head in _HEADS_WITH_A_PRIOR,
        digests_one_file=is_old and bool(source),
        inputs_had_changed=source.get("matches_its_job") is False,
        ignored_class_balanced=backbone_is_balanced and not source.get("class_balanced"),
    )


def may_lack_its_prior(record: Record, folder: Path) -> bool:
    """Say whether the head in `folder` knew no prior, and has not been found to need none."""
    return record.legacy.knew_no_prior and not (folder / NEEDS_NO_PRIOR).exists()


def mark_needs_no_prior(folder: Path) -> None:
    """Note that `prior="auto"` would fit the head in `folder` as it was fitted."""
    (folder / NEEDS_NO_PRIOR).touch()
