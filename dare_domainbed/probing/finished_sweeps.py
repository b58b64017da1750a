"""The requests for heads on the backbones of finished sweeps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.files import json_digest
from dare_domainbed.host import declarations
from dare_domainbed.notices import warn
from dare_domainbed.probing.builder import RequestBuilder, weights_of
from dare_domainbed.probing.request import Request
from dare_domainbed.sources import finished
from dare_domainbed.sources.data_folders import data_folders
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import JobResult, jobs_in, one_draw_each
from dare_domainbed.store.sweeps import Sweeps, read_sweeps

_KEEPS_CHECKPOINTS = "save_model_every_checkpoint"  # The flag of DomainBed's training script.


def _backbones_in(sweeps: Sweeps, algorithms: Sequence[str]) -> list[JobResult]:
    """Give these algorithms' finished jobs that have a checkpoint. Each algorithm needs one."""
    trained = []
    passed_over: Counter[str] = Counter()
    for result in sweeps.results:
        if result.last.source or result.last.is_stock_head:
            continue
        if result.job.algorithm in algorithms:
            trained.append(result)
        else:
            passed_over[result.job.algorithm] += 1
    if passed_over:
        listed = ", ".join(f"{count} of {name}" for name, count in sorted(passed_over.items()))
        warn(f"Jobs passed over: {listed}. --backbones names the algorithms that get heads.")
    backbones = finished.with_checkpoints(trained, sweeps)
    absent = [name for name in algorithms if not finished.trained_by([name], backbones)]
    lack = f"There is no finished {' or '.join(absent)} job with a checkpoint to fit heads on."
    sweeps.require([] if absent else backbones, lack)
    return backbones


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
    trained = {(result.job.dataset, result.job.algorithm) for result in backbones}
    steps = set()
    for head in stored:
        source = head.last.source
        if not source or not source.fine_tuned or source.weights not in ("last", "selected"):
            continue
        prefix, plus, _ = head.job.algorithm.partition("+")
        if (head.job.dataset, prefix if plus else "ERM") in trained:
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


class _Experiments:
    """Sorts training jobs into experiments: the jobs that make one row on one dataset."""

    def __init__(self, results: Sequence[JobResult]) -> None:
        self._key_by_id: dict[int, str] = {}
        self._seeds: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._keys_by_job_name: dict[str, set[str]] = defaultdict(set)
        every_settings = settings_of(results, data_folders(results))
        for result, settings in zip(results, every_settings, strict=True):
            key = json_digest([result.job.dataset, settings])
            self._key_by_id[id(result)] = key
            self._seeds[result.job.algorithm, key].add(result.job.hparams_seed)
            self._keys_by_job_name[result.job.name].add(key)

    def without_copies(self, results: Sequence[JobResult]) -> list[JobResult]:
        """Keep the first of the results that are one job of one experiment."""
        distinct: dict[tuple[str, str], JobResult] = {}
        for result in results:
            distinct.setdefault((result.job.name, self._key_by_id[id(result)]), result)
        return list(distinct.values())

    def backbone_seeds(self, result: JobResult) -> list[int]:
        """Give the draws that the job's experiment has."""
        return sorted(self._seeds[result.job.algorithm, self._key_by_id[id(result)]])

    def folder_keys(self, result: JobResult) -> tuple[str, ...]:
        """Give what tells the job's heads from those of another experiment's job of its name."""
        if len(self._keys_by_job_name[result.job.name]) == 1:
            return ()
        last = result.last
        left_out_of_names = [
            result.job.flags,
            last.hparams,
            last.step,
            last.data_dir,
            last.inputs.data,
        ]
        return (json_digest(left_out_of_names),)


def requests_on_sweeps(
    builder: RequestBuilder,
    inputs: Sequence[Path],
    algorithms: Sequence[str],
    backbone_step: str | None,
    average_weights: bool,
    data_dir: Path | None,
) -> list[Request]:
    """Give the requests for heads on the jobs of these `algorithms`, in the sweeps `inputs`."""
    sweeps = read_sweeps(inputs, declarations.default_steps)
    backbones = _backbones_in(sweeps, algorithms)
    finished.declare_recorded_datasets(backbones)
    # Unfinished jobs count too, so that finishing them later moves no draw to another backbone.
    experiments = _Experiments(finished.trained_by(algorithms, sweeps.results + sweeps.unfinished))
    backbones = experiments.without_copies(backbones)
    stored = list(jobs_in(builder.sweep))
    builder.search.earlier_counts = sorted(one_draw_each(stored))
    step = backbone_step or _default_step(backbones, stored, builder.sweep)
    requests = []
    for result in backbones:
        seeds = experiments.backbone_seeds(result)
        if not builder.search_over(seeds).draws_on(result.job.hparams_seed):
            continue
        requests += builder.on_job(
            result.job.dataset,
            result.folder,
            weights_of(step, average_weights),
            seeds,
            finished.data_dir_of(result, data_dir),
            folder_keys=experiments.folder_keys(result),
            also_in=inputs,
        )
    return requests
