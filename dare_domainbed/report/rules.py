"""What the leaderboard takes from the checkout: its selection rules and published tables."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout, stock_selection
from dare_domainbed.report.boards.board import Line, Rule
from dare_domainbed.store.records import Part, Record, accuracy_key
from dare_domainbed.store.results import JobResult


def _training_out_splits(result: JobResult, record: Record) -> list[Part]:
    held_out = record.job.test_envs
    envs = range(record.n_envs) if len(held_out) == 1 else ()
    return [(env, "out") for env in envs if env not in held_out]


def _in_splits_of_a_pair(result: JobResult, record: Record) -> list[Part]:
    held_out = record.job.test_envs
    return [(env, "in") for env in held_out if len(held_out) == 2]


def _last_test_out_split(result: JobResult, record: Record) -> list[Part]:
    held_out = record.job.test_envs
    return [(env, "out") for env in held_out if len(held_out) == 1 and record is result.last]


# Each rule's class, what it validates on, and whether it reads jobs that hold out two domains.
_RULES = {
    "train_domain": ("IIDAccuracySelectionMethod", _training_out_splits, False),
    "leave_one_out": ("LeaveOneOutSelectionMethod", _in_splits_of_a_pair, True),
    "oracle": ("OracleSelectionMethod", _last_test_out_split, False),
}


def _select(method: Any, query: Any, lines: list[Line], env: int) -> tuple[Line, int] | None:
    ranked = method.hparams_accs(query(lines))
    if not len(ranked) or any(math.isnan(accuracy["val_acc"]) for accuracy, _ in ranked):
        return None
    # A rule returns an accuracy, not the record that it came from. No rule validates on that
    # accuracy, so with indices in its place the rule returns the record's index.
    best, tested = list(ranked[0][1]), accuracy_key(env, "in")
    indexed = [{**line, tested: index} for index, line in enumerate(best)]
    return best[method.run_acc(query(indexed))["test_acc"]], len(ranked)


def rules(keys: Sequence[str]) -> list[Rule]:
    query = stock_selection.query_class()
    found = []
    for key in dict.fromkeys(keys):
        name, validates_on, uses_pairs = _RULES[key]
        method = stock_selection.method_named(name)
        select = partial(_select, method, query)
        found.append(Rule(key, method.name, select, validates_on, uses_pairs))
    return found


def published_latex() -> str:
    found = sorted((checkout.root() / "domainbed" / "results").glob("*/results.tex"))
    if not found:
        raise UserError(f"The checkout {checkout.root()} has no domainbed/results/*/results.tex.")
    return found[-1].read_text(encoding="utf-8")
