"""The second stage of a launched run: features and heads. Queued tasks run this module."""

import sys
from pathlib import Path

import msgspec

from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.notices import plain_warnings
from dare_domainbed.pipeline.head_jobs import fit_source
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import read_finished
from dare_domainbed.store.search import Grid, HeadsStage


def carry_out(stage: HeadsStage) -> None:
    sweep, data_dir = Path(stage.sweep), Path(stage.data_dir) if stage.data_dir else None
    source: FeatureSource
    if isinstance(grid := stage.source, Grid):
        source = PretrainedSource(grid.dataset, grid.overrides, data_dir, FeatureCache(sweep))
        jobs = grid.jobs()
    else:
        if not (result := read_finished(sweep / grid)):
            raise UserError(f"{sweep / grid} has no finished job. Move it away, and launch again.")
        source = CheckpointSource.of_result(result, data_dir, FeatureCache(sweep))
        jobs = [result.job]
    if problems := fit_source(source, jobs, stage.search, sweep)[1]:
        raise UserError(" ".join(problems))


if __name__ == "__main__":
    try:
        with plain_warnings():
            carry_out(msgspec.json.decode(sys.argv[1], type=HeadsStage))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
