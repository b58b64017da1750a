"""The requests for heads on the backbones of finished sweeps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.files import json_digest
from dare_domainbed.host import declarations
from dare_domainbed.notices import warn
from dare_domainbed.probing.request import OnJob, Request
from dare_domainbed.probing.search import Search
from dare_domainbed.sources import finished
from dare_domainbed.sources.data_folders import data_folders
from dare_domainbed.store.results import JobResult, jobs_in, one_draw_each
from dare_domainbed.store.sweeps import Sweeps, read_sweeps


def _chosen_jobs(sweeps: Sweeps, algorithms: Sequence[str]) -> list[JobResult]:
    trained = [one for one in sweeps.results if not one.last.source and not one.last.is_stock_head]
    passed_over = Counter(
        one.job.algorithm for one in trained if one.job.algorithm not in algorithms
    )
    if passed_over:
        listed = ", ".join(f"{count} of {name}" for name, count in sorted(passed_over.items()))
        warn(f"Jobs passed over: {listed}. --backbones names the algorithms that get heads.")
    results = finished.with_checkpoints(finished.trained_by(algorithms, trained), sweeps)
    absent = [name for name in algorithms if not finished.trained_by([name], results)]
    lack = f"There is no finished {' or '.join(absent)} job with a checkpoint to fit heads on."
    sweeps.require([] if absent else results, lack)
    return results


def requests_on_sweeps(
    inputs: Sequence[Path],
    algorithms: Sequence[str],
    weights: Sequence[str],
    data_dir: Path | None,
    search: Search,
    output: Path,
) -> Iterator[Request]:
    sweeps = read_sweeps(inputs, declarations.default_steps)
    results = _chosen_jobs(sweeps, algorithms)
    finished.declare_recorded_folders(results)
    # Unfinished jobs count too, so that finishing them later moves no draw to another backbone.
    every = finished.trained_by(algorithms, [*sweeps.results, *sweeps.unfinished])
    experiment, seeds, namesakes = {}, defaultdict(set), defaultdict(set)
    for result, settings in zip(every, settings_of(every, data_folders(every)), strict=True):
        experiment[id(result)] = key = json_digest([result.job.dataset, settings])
        seeds[result.job.algorithm, key].add(result.job.hparams_seed)
        namesakes[result.job.name].add(key)
    search.earlier_counts = sorted(one_draw_each(jobs_in(output)))
    distinct = {(one.job.name, experiment[id(one)]): one for one in reversed(results)}
    for (name, key), result in distinct.items():
        job, last, where = result.job, result.last, finished.data_dir_of(result, data_dir)
        here = msgspec.structs.replace(search, backbone_seeds=sorted(seeds[job.algorithm, key]))
        # A job's name leaves these out, so two experiments may share one.
        rest = json_digest([job.flags, last.hparams, last.step, last.data_dir, last.inputs.data])
        keys = (rest,) if len(namesakes[name]) > 1 else ()
        for one in weights if here.draws_on(job.hparams_seed) else ():
            source = OnJob(job.dataset, str(result.folder), one, keys)
            place = str(where) if where else None
            yield Request(str(output), here, source, place, list(map(str, inputs)))
