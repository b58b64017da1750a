"""On complete, clean sweeps, our numbers are the stock collector's."""

import itertools
import random
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dare_domainbed import leaderboard, parallel
from dare_domainbed.host import checkout
from dare_domainbed.report import rules
from dare_domainbed.report.boards import selection as boards
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.store.job import held_out_sets
from support import stock
from support.commands import REPOSITORY, python, snapshot, table
from support.fake_sweeps import record, write_job

pytestmark = pytest.mark.domainbed


def assert_same_cells(folder, theirs):
    titles = {rule.key: rule.title for rule in rules.rules(RULES)}
    ours = {}
    for row in table("collect", "--input_dir", folder):
        ours.setdefault((titles[row["selection"]], row["dataset"], row["algorithm"]), []).append(
            row
        )
    ours = {key: rows for key, rows in ours.items() if key[1] != "Avg"}
    assert ours.keys() == theirs.keys() != set()
    for key, rows in ours.items():
        for row, cell in zip(rows, theirs[key], strict=True):
            mean, _, error = cell.partition(" +/- ")
            # The stock tables round to 0.1, and a half may go either way.
            assert float(row["mean"]) == pytest.approx(float(mean), abs=0.05 + 1e-9)
            if error:
                assert float(row["stderr"] or 0) == pytest.approx(float(error), abs=0.05 + 1e-9)


def test_domainbeds_own_example():
    examples = checkout.root() / "domainbed" / "misc"
    expected = stock.parse_tables((examples / "test_sweep_results.txt").read_text())
    before = snapshot(examples)
    assert_same_cells(examples / "test_sweep_data", expected)
    script = REPOSITORY / "collect_results.py"
    printed = python(script, "--input_dir", examples / "test_sweep_data").out
    assert all(cell in printed for cells in expected.values() for cell in cells[:-1])
    assert snapshot(examples) == before


@given(
    seed=st.integers(0, 9999),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
    levels=st.sampled_from([2, 4, 1000]),  # Few levels make ties.
)
def test_random_sweeps(seed, sizes, levels):
    chance, (trials, draws, steps) = random.Random(seed), map(range, sizes)
    held_out = [[0], [1], [2], [0, 1], [0, 2], [1, 2]]

    def accuracy(env, split):
        return chance.random() if split == "in" else chance.randrange(levels) / levels

    with tempfile.TemporaryDirectory() as folder:
        for name, trial, draw, envs in itertools.product(["ERM", "IRM"], trials, draws, held_out):
            job = {"trial": trial, "draw": draw, "dataset": "ColoredMNIST", "n_envs": 3}
            write_job(Path(folder), [record(name, envs, step, accuracy, **job) for step in steps])
        assert_same_cells(folder, stock.collect(folder))


def test_forked_workers_select_what_one_process_does(tmp_path, monkeypatch):
    draw = random.Random(0)
    for name, seed, envs in itertools.product("ABC", range(3), held_out_sets(4, pairs=True)):
        steps = (record(name, envs, n, lambda *_: draw.random(), draw=seed) for n in range(3))
        write_job(tmp_path, steps, done=(name, envs) != ("C", (0,)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some runs are unfinished.
        alone = leaderboard(tmp_path, show_hparams=True)
        monkeypatch.setattr(boards, "_RECORDS_TO_FORK", 0)
        monkeypatch.setattr(parallel, "usable_cpus", lambda: 2)
        assert leaderboard(tmp_path, show_hparams=True) == alone
    assert {row["mean"] is None for row in alone} == {True, False}
