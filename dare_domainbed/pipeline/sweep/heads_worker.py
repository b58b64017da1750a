"""The second stage of a launched run: features and heads. Queued tasks run this module."""

import sys
from pathlib import Path

import msgspec

from dare_domainbed.devices import require_gpu_if_asked_for
from dare_domainbed.errors import UserError
from dare_domainbed.notices import plain_warnings
from dare_domainbed.pipeline.fitting.write import fit_source
from dare_domainbed.sources.catalog import OF_A_JOB, of_grid
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import read_finished
from dare_domainbed.store.search import Grid, HeadsStage


def carry_out(stage: HeadsStage) -> None:
    sweep, data_dir = Path(stage.sweep), Path(stage.data_dir) if stage.data_dir else None
    cache, problems = FeatureCache(sweep), []
    if isinstance(grid := stage.source, Grid):
        problems += fit_source(of_grid(grid, data_dir, cache), grid.jobs(), stage.search, sweep)[1]
    elif result := read_finished(sweep / grid):
        for weights in stage.weights:
            source = OF_A_JOB[weights].of_result(result, data_dir, cache)
            problems += fit_source(source, [result.job], stage.search, sweep)[1]
    else:
        problems.append(f"{sweep / grid} has no finished job. Move it away, and launch again.")
    if problems:
        raise UserError(" ".join(problems))


if __name__ == "__main__":
    try:
        with plain_warnings():
            require_gpu_if_asked_for()
            carry_out(msgspec.json.decode(sys.argv[1], type=HeadsStage))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
