"""Differences between jobs that show only beside one another. Jobs that differ share no row."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from dare_domainbed.experiments.settings import (
    Settings,
    algorithm_name,
    as_text,
    grouped,
    own_settings,
    value_of,
)
from dare_domainbed.notices import warn
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.records import NEEDS_NO_PRIOR
from dare_domainbed.store.results import JobResult, one_draw_each

Member = tuple[JobResult, Settings]
_HASHES = ("images", "weights", "features")
# These say where a job ran, or what it is called. None changes a result, whatever its value.
_INCIDENTAL = re.compile(
    r"((cuda|gpu)_)?(devices?|gpus?|cuda)(_(id|ids|idx|index|num))?|(\w+_)?workers|verbose|quiet"
    r"|hostname|timestamp|comment|slurm_\w+|local_rank|(master_)?port"
    r"|((exp|experiment|run|job|unique|wandb|wandb_run)_?)?(name|id|tag)"
    r"|listing_order|evaluate"  # The latter changes the random stream alone, as workers do.
)
# These say what a job logged and saved. A number under such a name may be any setting.
_OF_OUTPUT = re.compile(
    r"(^|_)(wandb|tensorboard|tb|comet|mlflow|logdir|logfile|logger|logging|save)(_|$)"
    r"|^(log|out|output|result|results)(_(dir|file|path|name|level|folder))?$"
    r"|_log(_(dir|file|path))?$|^log_(out|output|err)$|^(ckpt|checkpoint|run|work|exp|tmp)_?dir$"
)
_NUMBERS = re.compile(r"[\[\]\s,e+.\d-]*\d[\[\]\s,e+.\d-]*")


def _groups(members: Iterable[Member], key: Callable[[Member], Hashable]) -> Iterable[list[Member]]:
    return grouped((key(member), member) for member in members).values()


def _row(member: Member) -> Hashable:
    job = member[0].job
    return job.dataset, algorithm_name(job.algorithm), frozenset(member[1].items())


def _value(given: Hparams | None, key: str) -> str:
    """A key that a later version added does nothing while it is off."""
    value = (given or {}).get(key)
    return value_of({}, key) if value is None or value is False else as_text(value)


def _differing(every: Sequence[Hparams | None]) -> list[str]:
    if all(one == every[0] for one in every):
        return []
    keys = {key for one in every for key in one or ()}
    values = {key: {_value(one, key) for one in every} for key in sorted(keys)}
    return [key for key, seen in values.items() if len(seen) > 1 and _matters(key, seen)]


def _matters(key: str, values: set[str]) -> bool:
    if _INCIDENTAL.fullmatch(key.lower()):
        return False
    if key.lower().endswith("_log") and "true" in values:  # It may turn on a logarithm.
        return True
    return not _OF_OUTPUT.search(key.lower()) or any(map(_NUMBERS.fullmatch, values))


def _follows_the_job(group: Sequence[Member], values: Sequence[str], key: str) -> bool:
    """Say whether a value merely names each job or its test envs, as a path or a label may."""
    jobs = [result.job for result, _ in group]
    held_out = {(value, job.test_envs) for value, job in zip(values, jobs, strict=True)}
    slots = {(value, job.slot) for value, job in zip(values, jobs, strict=True)}
    if len({envs for _, envs in held_out}) < 3 or len(held_out) > len(set(values)):
        return False
    if len(slots) > len({job.slot for job in jobs}):  # Two experiments fill the same cell.
        return False
    warn(
        f"{jobs[0].dataset}: {key} differs for each held-out domain of {jobs[0].algorithm}, so it "
        "is taken to name the job. If it changes results, do not trust that row."
    )
    return True


def _add_if_differing(group: Sequence[Member], key: str, values: Sequence[str | None]) -> None:
    if len(set(values) - {None}) > 1:
        for (_, settings), value in zip(group, values, strict=True):
            settings.update({} if value is None else {key: value})


def differing_flags(rows: Sequence[Sequence[JobResult]]) -> list[str]:
    """Give the flags of a fork that are fixed within each row, but not alike in all."""
    flags = [[result.job.flags for result in row] for row in rows]
    of_single_jobs = {key for row in flags for key in _differing(row)}
    return [key for key in _differing([row[0] for row in flags]) if key not in of_single_jobs]


def _flags(group: Sequence[Member]) -> None:
    for key in _differing([result.job.flags for result, _ in group]):
        values = [_value(result.job.flags, key) for result, _ in group]
        if not _follows_the_job(group, values, key):
            _add_if_differing(group, key, values)


def _draw(member: Member) -> Hashable:
    job, source = member[0].job, member[0].last.source
    # The default draw is the same in every trial, but the backbone under a head need not be.
    by_trial = job.hparams_seed or (source and source.fine_tuned)
    return job.hparams_seed, job.trial_seed if by_trial else None, len(job.test_envs)


def _recorded_hparams(group: Sequence[Member]) -> None:
    group = [member for member in group if member[0].last.hparams]
    draws = list(_groups(group, _draw))
    for key in sorted({k for d in draws for k in _differing([r.last.hparams for r, _ in d])}):
        values = [_value(result.last.hparams, key) for result, _ in group]
        if _follows_the_job(group, values, key):
            continue
        job = group[0][0].job
        row = f"{job.algorithm} on {job.dataset}"
        warn(f"Runs of one draw of {row} differ in {key} as recorded, so they get separate rows.")
        cells = _groups(group, lambda member: (member[0].job.trial_seed, member[0].job.test_envs))
        by_draw = ({r.job.hparams_seed: _value(r.last.hparams, key) for r, _ in c} for c in cells)
        if all(len(set(cell.values())) == 1 for cell in by_draw):  # It is not searched over.
            _add_if_differing(group, key, values)
            continue
        for draw in draws:
            of_draw = [_value(result.last.hparams, key) for result, _ in draw]
            [(usual, _)] = Counter(of_draw).most_common(1)
            for (_, settings), value in zip(draw, of_draw, strict=True):
                settings.update({} if value == usual else {key: value})


def _last_steps(group: Sequence[Member]) -> None:
    if len({result.last.step for result, _ in group if result.finished}) > 1:
        longest = max(result.last.step for result, _ in group)
        for result, settings in group:
            settings["last_step"] = str(result.last.step if result.finished else longest)


def _hash(result: JobResult, key: str) -> str | None:
    inputs, source = result.last.inputs, result.last.source
    digests = {"images": inputs.data, "weights": inputs.weights, "features": ""}
    if source and not source.fine_tuned:
        digests.update(weights=source.sha256 or "", features=source.origin or "")
    return digests[key][:6] or None


def _priors(group: Sequence[Member]) -> None:
    """A stored head that knew no prior is in the paper's form, also where today's would not be."""
    if any("prior" in result.last.fit.choice for result, _ in group):
        for result, settings in group:
            if not result.last.fit.rows and not (result.folder / NEEDS_NO_PRIOR).exists():
                settings["dare_prior"] = "uniform"


def _recorded(row: Sequence[JobResult], key: str) -> set[str | None]:
    if key == "last_step":
        return {str(max(result.last.step for result in row))}
    if key in _HASHES:
        return {_hash(result, key) for result in row}
    return {_value({**(one.last.hparams or {}), **(one.job.flags or {})}, key) for one in row}


def _complete(members: Sequence[Member], found: Mapping[str, set[str]]) -> None:
    """What splits a row on one dataset is in its label on all, so each needs its true value."""
    for group in _groups(members, _row):
        row = [result for result, _ in group]
        for key in found[algorithm_name(row[0].job.algorithm)] - group[0][1].keys():
            if len(values := _recorded(row, key)) == 1 and (value := values.pop()):
                for _, settings in group:
                    settings[key] = value


def _join_searches(members: Sequence[Member]) -> None:
    """More backbones that each carry their own draw extend a search, and make no new one."""
    for _, settings in members:
        del settings["backbone_draws"]
    for group in _groups(members, _row):
        alike = one_draw_each(result for result, _ in group)
        for result, settings in group:
            assert result.last.source
            count = result.last.source.backbone_draws
            settings["backbone_draws"] = str(max(alike) if count in alike else count)


def settings_of(results: Sequence[JobResult], data_folders: Mapping[int, str]) -> list[Settings]:
    """Give each job's own settings, and those in which it differs from the others of its row."""
    members = [(result, own_settings(result)) for result in results]
    for result, settings in members:
        settings.update({"folder": data_folders[id(result)]} if id(result) in data_folders else {})
    _join_searches([member for member in members if "backbone_draws" in member[1]])
    stated, found = [set(settings) for _, settings in members], defaultdict(set)
    for tell_apart in (_flags, _recorded_hparams, _last_steps, _priors):
        for group in _groups(members, _row):
            tell_apart(group)
    for key in _HASHES:
        for group in _groups(members, _row):
            _add_if_differing(group, key, [_hash(result, key) for result, _ in group])
    for (result, settings), before in zip(members, stated, strict=True):
        found[algorithm_name(result.job.algorithm)].update(settings.keys() - before)
    if any(found.values()):
        _complete(members, found)
    return [settings for _, settings in members]
