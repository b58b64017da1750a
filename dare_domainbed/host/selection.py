"""What the leaderboard takes from the checkout: its selection rules and published tables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.report.leaderboard import Rule
from dare_domainbed.report.records import Record

_CLASSES = {
    "train_domain": "IIDAccuracySelectionMethod",
    "leave_one_out": "LeaveOneOutSelectionMethod",
    "oracle": "OracleSelectionMethod",
}


def _select(method: Any, query: Any, records: list[Record], env: int) -> tuple[Record, int] | None:
    ranked = method.hparams_accs(query(records))
    if not len(ranked):
        return None
    # A rule returns an accuracy, not the record that it came from. No rule validates on that
    # accuracy, so with indices in its place the rule returns the record's index.
    winners = list(ranked[0][1])
    indexed = [{**record, f"env{env}_in_acc": index} for index, record in enumerate(winners)]
    return winners[method.run_acc(query(indexed))["test_acc"]], len(ranked)


def rules(keys: Sequence[str]) -> list[Rule]:
    module, query = checkout.load("model_selection"), checkout.load("lib.query").Q
    methods = {key: getattr(module, _CLASSES[key]) for key in keys}
    return [Rule(key, m.name, partial(_select, m, query)) for key, m in methods.items()]


def published_latex() -> str:
    found = sorted((checkout.root() / "domainbed" / "results").glob("*/results.tex"))
    if not found:
        raise UserError(f"The checkout {checkout.root()} has no domainbed/results/*/results.tex.")
    return found[-1].read_text(encoding="utf-8")
