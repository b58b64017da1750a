"""What the leaderboard takes from the checkout: its selection rules and published tables."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout, stock_selection
from dare_domainbed.report.boards.board import Rule, StockRecord
from dare_domainbed.store.records import Part, Record, accuracy_key


def _training_out_splits(record: Record, is_last: bool) -> list[Part]:
    held_out = record.job.test_envs
    if len(held_out) != 1:
        return []
    return [(env, "out") for env in range(record.n_envs) if env not in held_out]


def _in_splits_of_a_pair(record: Record, is_last: bool) -> list[Part]:
    held_out = record.job.test_envs
    if len(held_out) != 2:
        return []
    return [(env, "in") for env in held_out]


def _last_test_out_split(record: Record, is_last: bool) -> list[Part]:
    held_out = record.job.test_envs
    if len(held_out) != 1 or not is_last:
        return []
    return [(held_out[0], "out")]


# Each rule's class, what it validates on, and whether it reads jobs that hold out two domains.
_RULES = {
    "train_domain": ("IIDAccuracySelectionMethod", _training_out_splits, False),
    "leave_one_out": ("LeaveOneOutSelectionMethod", _in_splits_of_a_pair, True),
    "oracle": ("OracleSelectionMethod", _last_test_out_split, False),
}


def _select(
    method: Any, query: Any, records: list[StockRecord], env: int
) -> tuple[StockRecord, int] | None:
    """Give the record that one of DomainBed's classes selects, and the number of draws."""
    draws = method.hparams_accs(query(records))
    if not len(draws) or any(math.isnan(accuracy["val_acc"]) for accuracy, _ in draws):
        return None
    best_draw = list(draws[0][1])
    # A rule returns an accuracy, not the record that it came from. No rule validates on that
    # accuracy, so with indices in its place the rule returns the record's index.
    tested = accuracy_key(env, "in")
    indexed = [{**record, tested: index} for index, record in enumerate(best_draw)]
    chosen = method.run_acc(query(indexed))["test_acc"]
    return best_draw[chosen], len(draws)


def rules(keys: Sequence[str]) -> list[Rule]:
    """Give the checkout's rules of these names, each once."""
    query = stock_selection.query_class()
    found = []
    for key in dict.fromkeys(keys):
        name, validates_on, uses_pairs = _RULES[key]
        method = stock_selection.method_named(name)
        select = partial(_select, method, query)
        found.append(Rule(key, method.name, select, validates_on, uses_pairs))
    return found


def published_latex() -> str:
    """Give the latest tables that DomainBed's authors put in the checkout."""
    found = sorted((checkout.root() / "domainbed" / "results").glob("*/results.tex"))
    if not found:
        raise UserError(f"The checkout {checkout.root()} has no domainbed/results/*/results.tex.")
    return found[-1].read_text(encoding="utf-8")
