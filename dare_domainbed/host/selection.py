"""What the leaderboard takes from the checkout: its selection rules and published tables."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout, modules
from dare_domainbed.report.leaderboard import Rule
from dare_domainbed.store.records import Record, accuracy_key

_CLASSES = {
    "train_domain": "IIDAccuracySelectionMethod",
    "leave_one_out": "LeaveOneOutSelectionMethod",
    "oracle": "OracleSelectionMethod",
}


def _select(method: Any, query: Any, records: list[Record], env: int) -> tuple[Record, int] | None:
    if method.__name__ != _CLASSES["leave_one_out"]:  # The others would drop two-env runs, slowly.
        records = [record for record in records if len(record.job.test_envs) == 1] or records
    # The rules count domains by their out splits, which a fork may skip for a test env.
    unrecorded = {accuracy_key(e, "out"): math.nan for e in range(records[0].n_envs)}
    lines = [
        {
            **unrecorded,
            **record.accuracies,
            "step": record.step,
            "args": {"test_envs": record.job.test_envs, "hparams_seed": record.job.hparams_seed},
            "index": index,
        }
        for index, record in enumerate(records)
    ]
    ranked = method.hparams_accs(query(lines))
    if not len(ranked) or any(math.isnan(accuracy["val_acc"]) for accuracy, _ in ranked):
        return None
    # A rule returns an accuracy, not the record that it came from. No rule validates on that
    # accuracy, so with indices in its place the rule returns the record's index.
    indexed = [{**line, accuracy_key(env, "in"): line["index"]} for line in ranked[0][1]]
    return records[method.run_acc(query(indexed))["test_acc"]], len(ranked)


def rules(keys: Sequence[str]) -> list[Rule]:
    module, query = modules.load("model_selection"), modules.load("lib.query").Q
    methods = {key: getattr(module, _CLASSES[key]) for key in keys}
    return [Rule(key, m.name, partial(_select, m, query)) for key, m in methods.items()]


def published_latex() -> str:
    found = sorted((checkout.root() / "domainbed" / "results").glob("*/results.tex"))
    if not found:
        raise UserError(f"The checkout {checkout.root()} has no domainbed/results/*/results.tex.")
    return found[-1].read_text(encoding="utf-8")
