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
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import JobResult, jobs_in, one_draw_each
from dare_domainbed.store.sweeps import Sweeps, read_sweeps

_KEEPS_CHECKPOINTS = "save_model_every_checkpoint"  # The flag of DomainBed's training script.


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


def _keep_their_selected_step(backbones: Sequence[JobResult]) -> bool:
    """Say whether the jobs were set to keep earlier steps, and each has the one that it selects."""
    files = []
    for result in backbones:
        files.append(checkpoint_files.file_of(result, checkpoint_files.selected(result.records)))
    if not all(file.is_file() for file in files):
        return False
    # Other jobs have that step only by luck, where it is their last. The sweep's next may not.
    has_earlier_step = any(file.name != CHECKPOINT for file in files)
    asked_to_keep = any(result.job.flags.get(_KEEPS_CHECKPOINTS) for result in backbones)
    return has_earlier_step or asked_to_keep


def _steps_of_stored_heads(backbones: Sequence[JobResult], stored: Sequence[JobResult]) -> set[str]:
    """Give the steps that stored heads stand on, in the rows that these backbones would add to."""
    rows = {(result.job.dataset, result.job.algorithm) for result in backbones}
    steps = set()
    for head in stored:
        source = head.last.source
        if not source or not source.fine_tuned or source.weights not in ("last", "selected"):
            continue
        prefix, plus, _ = head.job.algorithm.partition("+")
        if (head.job.dataset, prefix if plus else "ERM") in rows:
            steps.add(source.weights)
    return steps


def _default_step(backbones: Sequence[JobResult], stored: Sequence[JobResult], output: Path) -> str:
    """Take the selected step where every job kept it, unless the stored heads use another."""
    best = "selected" if _keep_their_selected_step(backbones) else "last"
    in_use = _steps_of_stored_heads(backbones, stored)
    if not in_use or best in in_use:
        return best
    if best == "selected":
        warn(
            f"The heads in {output} stand on their jobs' last step, so new ones do too. For rows "
            "on the selected step, pass --backbone_step selected."
        )
    return in_use.pop()


def requests_on_sweeps(
    inputs: Sequence[Path],
    algorithms: Sequence[str],
    backbone_step: str | None,
    average_weights: bool,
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
    stored = list(jobs_in(output))
    search.earlier_counts = sorted(one_draw_each(stored))
    weights = [backbone_step or _default_step(results, stored, output)]
    if average_weights:
        weights.append("averaged")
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
