"""The table of `runs`: a row for each checkpoint of each job."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dare_domainbed.progress import progress_bar
from dare_domainbed.report.evidence.logged import TIMES, Logged, logged_by
from dare_domainbed.report.evidence.shown_rows import ShownTable
from dare_domainbed.store.checkpoint_files import validation_accuracy
from dare_domainbed.store.records import Record, accuracy_key
from dare_domainbed.store.results import JobResult

_LEADING = ("dataset", "algorithm", "test_env", "trial", "draw", "step", "validation", "test")
_TRAILING = ("finished", "job")


class _Job(NamedTuple):
    table: ShownTable
    label: str
    result: JobResult
    logged: list[Logged]


def _order(result: JobResult) -> tuple[object, ...]:
    job = result.job
    return len(job.test_envs), sorted(job.test_envs), job.trial_seed, job.hparams_seed


def _free_names(keys: Sequence[str], prefix: str, taken: set[str]) -> list[str]:
    """Give a column's name for each key, with `prefix` where it is taken. Add them to `taken`."""
    names = []
    for key in keys:
        name = key
        while name in taken:
            name = prefix + name
        taken.add(name)
        names.append(name)
    return names


def _validation(record: Record) -> float | None:
    has_training_domains = len(record.job.test_envs) < record.n_envs
    return 100 * validation_accuracy(record) if has_training_domains else None


def _hparam(value: Any) -> Any:
    return json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value


class CheckpointTable:
    """Its `columns`, and its rows as lists. What a job did not record is None."""

    def __init__(self, tables: Sequence[ShownTable]) -> None:
        found = []
        for table in tables:
            for label, entry in table.rows.items():
                for result in sorted(entry.all_results(), key=_order):
                    found.append((table, label, result))
        self._jobs = []
        logged_keys: set[str] = set()
        hparam_keys: set[str] = set()
        for table, label, result in progress_bar(found, "Reading losses", leave=False):
            job = _Job(table, label, result, logged_by(result))
            self._jobs.append(job)
            for record, logged in zip(result.records, job.logged, strict=True):
                logged_keys.update(logged)
                hparam_keys.update(record.hparams or ())

        self._logged_keys = sorted(logged_keys - set(TIMES), key=lambda key: (key != "loss", key))
        self._logged_keys += [key for key in TIMES if key in logged_keys]
        self._hparam_keys = sorted(hparam_keys)
        self._accuracy_keys = []
        for env in range(max(len(table.domains) for table in tables)):
            self._accuracy_keys += [accuracy_key(env, "in"), accuracy_key(env, "out")]

        splits = [key.removesuffix("_acc") for key in self._accuracy_keys]
        taken = {*_LEADING, *splits, *_TRAILING}
        logged_names = _free_names(self._logged_keys, "logged_", taken)
        hparam_names = _free_names(self._hparam_keys, "hparam_", taken)
        self.columns = [*_LEADING, *logged_names, *hparam_names, *splits, *_TRAILING]

    def _row(self, job: _Job, record: Record, logged: Logged) -> list[Any]:
        held_out = sorted(record.job.test_envs)
        row: list[Any] = [
            job.table.dataset,
            job.label,
            "+".join(job.table.domains[env] for env in held_out),
            record.job.trial_seed,
            record.job.hparams_seed,
            job.result.backbone_step(record.step),
            _validation(record),
            100 * float(np.mean([record.accuracy(env, "in") for env in held_out])),
        ]
        for key in self._logged_keys:
            row.append(logged.get(key))
        for key in self._hparam_keys:
            row.append(_hparam((record.hparams or {}).get(key)))
        for key in self._accuracy_keys:
            row.append(100 * record.accuracies[key] if key in record.accuracies else None)
        return [*row, job.result.finished, job.result.folder.name]

    def rows(self) -> Iterator[list[Any]]:
        for job in self._jobs:
            for record, logged in zip(job.result.records, job.logged, strict=True):
                yield self._row(job, record, logged)
