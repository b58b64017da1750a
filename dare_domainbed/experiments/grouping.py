"""Differences between jobs that show only beside one another. Jobs that differ share no row.

Each step looks at the jobs that still share a row, and adds a setting wherever they differ.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dare_domainbed.experiments import legacy
from dare_domainbed.experiments.differences import given_value, keys_that_matter
from dare_domainbed.experiments.kept_code import KeptCode
from dare_domainbed.experiments.settings import (
    SHOWN_DIGITS,
    Settings,
    algorithm_name,
    grouped,
    own_settings,
)
from dare_domainbed.notices import warn
from dare_domainbed.store.results import JobResult, one_draw_each

_DIGESTS = ("images", "weights", "features")
# With fewer held-out sets, a value for each could as well be a coincidence.
_FEWEST_TO_NAME_JOBS = 3


class _Member(NamedTuple):
    """A job, and the settings that it has been given so far."""

    result: JobResult
    settings: Settings


def _groups(members: Iterable[_Member], key: Callable[[_Member], Hashable]) -> list[list[_Member]]:
    return list(grouped((key(member), member) for member in members).values())


def _row_of(member: _Member) -> Hashable:
    job = member.result.job
    return job.dataset, algorithm_name(job.algorithm), frozenset(member.settings.items())


def _cell_of(member: _Member) -> Hashable:
    job = member.result.job
    return job.trial_seed, job.test_envs


def _draw_of(member: _Member) -> Hashable:
    """Give a key that is equal for the jobs which should have drawn the same hparams."""
    job = member.result.job
    source = member.result.last.source
    # The default draw is the same in every trial, but the backbone under a head need not be.
    depends_on_trial = job.hparams_seed != 0 or (source is not None and source.fine_tuned)
    trial = job.trial_seed if depends_on_trial else None
    return job.hparams_seed, trial, len(job.test_envs)


def _hparam_values(members: Sequence[_Member], key: str) -> list[str]:
    return [given_value(member.result.last.hparams, key) for member in members]


def _names_the_job(row: Sequence[_Member], key: str, values: Sequence[str]) -> bool:
    """Say whether a value merely names each job or its test envs, as a path or a label may."""
    held_out_by_value = defaultdict(set)
    values_by_slot = defaultdict(set)
    for member, value in zip(row, values, strict=True):
        held_out_by_value[value].add(member.result.job.test_envs)
        values_by_slot[member.result.job.slot].add(value)
    if len({member.result.job.test_envs for member in row}) < _FEWEST_TO_NAME_JOBS:
        return False
    if any(len(held_out) > 1 for held_out in held_out_by_value.values()):
        return False
    if any(len(of_slot) > 1 for of_slot in values_by_slot.values()):  # Two experiments fill a cell.
        return False
    job = row[0].result.job
    warn(
        f"{job.dataset}: {key} differs for each held-out domain of {job.algorithm}, so it "
        "is taken to name the job. If it changes results, do not trust that row."
    )
    return True


def _split(row: Sequence[_Member], key: str, values: Sequence[str | None]) -> None:
    """Give each job its value as a setting, if the values that are known differ."""
    if len(set(values) - {None}) < 2:
        return
    for member, value in zip(row, values, strict=True):
        if value is not None:
            member.settings[key] = value


def _split_by_flags(row: Sequence[_Member]) -> None:
    """Split a row by the flags that a fork added to the training script."""
    all_flags = [member.result.job.flags for member in row]
    for key in keys_that_matter(all_flags):
        values = [given_value(flags, key) for flags in all_flags]
        if not _names_the_job(row, key, values):
            _split(row, key, values)


def _is_searched(row: Sequence[_Member], key: str) -> bool:
    """Say whether an hparam differs between the draws of some trial and held-out set."""
    for cell in _groups(row, _cell_of):
        by_draw = {}
        for result, _ in cell:
            by_draw[result.job.hparams_seed] = given_value(result.last.hparams, key)
        if len(set(by_draw.values())) > 1:
            return True
    return False


def _split_off_unusual(draw: Sequence[_Member], key: str) -> None:
    """Set apart those jobs of one draw that lack its commonest value of an hparam."""
    values = _hparam_values(draw, key)
    [(usual, _)] = Counter(values).most_common(1)
    for member, value in zip(draw, values, strict=True):
        if value != usual:
            member.settings[key] = value


def _split_by_recorded_hparams(row: Sequence[_Member]) -> None:
    """Split a row where one draw gave other hparams, as after an edit to the defaults."""
    members = [member for member in row if member.result.last.hparams]
    draws = _groups(members, _draw_of)
    keys = set()
    for draw in draws:
        keys.update(keys_that_matter([member.result.last.hparams for member in draw]))
    for key in sorted(keys):
        values = _hparam_values(members, key)
        if _names_the_job(members, key, values):
            continue
        job = members[0].result.job
        warn(
            f"Runs of one draw of {job.algorithm} on {job.dataset} differ in {key} as recorded, "
            "so they get separate rows."
        )
        if _is_searched(members, key):
            for draw in draws:
                _split_off_unusual(draw, key)
        else:
            _split(members, key, values)


def _split_by_last_step(row: Sequence[_Member]) -> None:
    """Split a row whose finished jobs differ in length. Unfinished ones go with the longest."""
    if len({result.last.step for result, _ in row if result.finished}) < 2:
        return
    longest = max(result.last.step for result, _ in row)
    for result, settings in row:
        settings["last_step"] = str(result.last.step if result.finished else longest)


def _split_by_prior(row: Sequence[_Member]) -> None:
    """Set apart DARE heads from before it could take a class prior, if others took one."""
    without_prior = set(map(id, legacy.fitted_without_a_prior([result for result, _ in row])))
    for result, settings in row:
        if id(result) in without_prior:
            settings["dare_prior"] = "uniform"


def _split_by_recipe(row: Sequence[_Member]) -> None:
    """Split a row whose heads were fitted by different forms of their method."""
    fits = [member.result.last.fit for member in row]
    recipes = [str(fit.recipe) for fit in fits]
    if any(fit.was_rescaled for fit in fits) and not all(fit.could_rescale for fit in fits):
        # On features of such small variance, scaling them up is a further form of the method.
        recipes = [str(fit.recipe + 1 if fit.could_rescale else fit.recipe) for fit in fits]
    if len(set(recipes)) > 1:
        job = row[0].result.job
        warn(
            f"Some runs of {job.algorithm} on {job.dataset} were fitted by an earlier form of its "
            "method (recipe), so they get a separate row. Fit them again for one row."
        )
        _split(row, "recipe", recipes)


def _short_digest(result: JobResult, kind: str) -> str | None:
    """Give the start of a job's digest of its images, weights or features, if it has one."""
    source = result.last.source
    if kind == "images":
        digest = result.last.inputs.data
    elif source and not source.fine_tuned:
        digest = (source.sha256 if kind == "weights" else source.origin) or ""
    elif kind == "weights":
        digest = result.last.inputs.weights
    else:
        return None
    return digest[:SHOWN_DIGITS] or None


def _recorded_values(results: Sequence[JobResult], key: str) -> set[str | None]:
    """Give the values that one row's jobs recorded for a setting."""
    if key == "last_step":
        return {str(max(result.last.step for result in results))}
    values: set[str | None] = set()
    for result in results:
        if key == "recipe":
            values.add(str(result.last.fit.recipe))
        elif key == "code":
            values.add(result.last.inputs.code[:SHOWN_DIGITS] or None)
        elif key in _DIGESTS:
            values.add(_short_digest(result, key))
        else:
            values.add(given_value({**(result.last.hparams or {}), **result.job.flags}, key))
    return values


def _fill_in(row: Sequence[_Member], keys: set[str]) -> None:
    """Give a row its true value of each of `keys`, where its jobs agree on one."""
    results = [member.result for member in row]
    for key in keys - row[0].settings.keys():
        values = _recorded_values(results, key)
        value = values.pop()
        if value and not values:
            for member in row:
                member.settings[key] = value


def _join_searches(members: Sequence[_Member]) -> None:
    """Let heads share a row if further backbones, each with its own draw, extended their search."""
    heads = [member for member in members if "backbone_draws" in member.settings]
    for member in heads:
        del member.settings["backbone_draws"]
    for row in _groups(heads, _row_of):
        joined = one_draw_each(member.result for member in row)
        for result, settings in row:
            assert result.last.source
            count = result.last.source.backbone_draws
            settings["backbone_draws"] = str(max(joined) if count in joined else count)


def settings_of(results: Sequence[JobResult], data_folders: Mapping[int, str]) -> list[Settings]:
    """Give each job's own settings, and those in which it differs from the others of its row.

    `data_folders` names a job's data, by the job's `id`, where a dataset has had several folders.
    """
    kept = KeptCode(results)
    members = []
    for result in results:
        settings = own_settings(result)
        if "revision" in settings:
            settings["revision"] = kept.revision_of(result)
        if result.last.inputs.code and not result.last.inputs.code_is_the_checkouts:
            settings["code"] = kept.code_of(result)[:SHOWN_DIGITS]
        if id(result) in data_folders:
            settings["folder"] = data_folders[id(result)]
        members.append(_Member(result, settings))
    _join_searches(members)
    own_keys = [set(member.settings) for member in members]

    for step in (
        _split_by_flags,
        _split_by_recorded_hparams,
        _split_by_last_step,
        _split_by_prior,
        _split_by_recipe,
    ):
        for row in _groups(members, _row_of):
            step(row)
    for kind in _DIGESTS:
        for row in _groups(members, _row_of):
            _split(row, kind, [_short_digest(member.result, kind) for member in row])

    # A fork's jobs that have no digest still count beside those that have one.
    for row in _groups(members, _row_of):
        _split(row, "code", [kept.code_of(result)[:SHOWN_DIGITS] or None for result, _ in row])

    # What splits a row on one dataset is in its label on all, so each needs its true value.
    added_keys: dict[str, set[str]] = defaultdict(set)
    for (result, settings), before in zip(members, own_keys, strict=True):
        added_keys[algorithm_name(result.job.algorithm)].update(settings.keys() - before)
    if any(added_keys.values()):
        for row in _groups(members, _row_of):
            _fill_in(row, added_keys[algorithm_name(row[0].result.job.algorithm)])
    return [member.settings for member in members]
