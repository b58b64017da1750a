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
from dare_domainbed.store.records import read_result
from dare_domainbed.store.search import Grid, HeadsStage


def carry_out(stage: HeadsStage) -> None:
    sweep, data_dir = Path(stage.sweep), Path(stage.data_dir) if stage.data_dir else None
    source: FeatureSource
    if isinstance(grid := stage.source, Grid):
        source = PretrainedSource(grid.dataset, grid.overrides, data_dir, FeatureCache(sweep))
        jobs = grid.jobs()
    else:
        result = read_result(sweep / grid)
        if not result.records:
            raise UserError(f"{result.folder} has no valid record. Move it away, and launch again.")
        source = CheckpointSource.of_result(result, data_dir, FeatureCache(sweep))
        jobs = [result.job]
    fit_source(source, jobs, stage.search, sweep)


if __name__ == "__main__":
    try:
        with plain_warnings():
            carry_out(msgspec.json.decode(sys.argv[1], type=HeadsStage))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
