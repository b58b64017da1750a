"""A head is shown beside its network's own score, at the step that it was fitted on."""

import random
import shutil
from itertools import product

import pytest

from dare_domainbed import leaderboard
from dare_domainbed.report import rules
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.store.job import held_out_sets
from support import stock
from support.commands import cli, table
from support.fake_sweeps import record, write_job

pytestmark = pytest.mark.domainbed
RISES_AND_FALLS = {0: 0.1, 100: 0.8, 200: 0.6}
RISES = {0: 0.1, 100: 0.6, 200: 0.8}


def head_on(folder, records, name, weights, accuracy=0.7, step=100, draw=None):
    """Give the record of a head as `fit-heads` writes it."""
    last = records[-1]
    args = {**last["args"], "algorithm": name}
    if draw is not None:
        args["hparams_seed"] = draw
    source = {
        "head": name.rpartition("+")[2],
        "weights": weights,
        "backbone_draws": 1,
        "checkpoint": str(folder / "model.pkl"),
        "step": step if weights == "selected" else None,
    }
    scores = {key: accuracy for key in last if key.endswith("_acc")}
    hparams = {**last["hparams"], "head_l2": 0.1}
    return {**last, **scores, "args": args, "hparams": hparams, "source": source}


def write_sweep(sweep, curve, weights, algorithm="ERM", heads=None, step=100, **args):
    prefix = "" if algorithm == "ERM" else f"{algorithm}+"
    for envs in held_out_sets(4, pairs=True):
        records = [record(algorithm, envs, step, value, **args) for step, value in curve.items()]
        folder = write_job(sweep, records)
        write_job(heads or sweep, [head_on(folder, records, f"{prefix}DARE", weights, step=step)])


def averages(folders, rule, **options):
    rows = leaderboard(folders, selection=rule, **options)
    found = [row for row in rows if row["test_env"] == "Avg" and row["dataset"] == "PACS"]
    return {row["algorithm"]: round(row["mean"], 6) for row in found}


@pytest.mark.parametrize(
    ("weights", "rule", "expected"),
    [
        ("last", "train_domain", {"ERM": 80, "DARE": 70, "ERM (last step)": 60}),
        ("last", "leave_one_out", {"ERM": 80, "DARE": 70, "ERM (last step)": 60}),
        ("last", "oracle", {"ERM": 60, "DARE": 70}),
        ("selected", "train_domain", {"ERM": 80, "DARE": 70}),
        ("selected", "leave_one_out", {"ERM": 80, "DARE": 70}),
        ("selected", "oracle", {"ERM": 60, "DARE": 70, "ERM (selected step)": 80}),
    ],
)
def test_a_row_is_added_only_where_the_steps_differ(tmp_path, weights, rule, expected):
    write_sweep(tmp_path, RISES_AND_FALLS, weights)
    assert averages(tmp_path, rule) == expected


@pytest.mark.parametrize("weights", ["last", "selected"])
def test_each_rule_gives_what_domainbed_does_on_that_step_alone(tmp_path, weights):
    chance = random.Random(0)
    for trial, draw, envs in product(range(2), range(3), held_out_sets(4, pairs=True)):
        job = {"trial": trial, "draw": draw, "seed": chance.randrange(10**9)}
        records = [
            record("ERM", envs, step, lambda *_: chance.random(), **job) for step in range(4)
        ]
        folder = write_job(tmp_path / "sweep", records)
        keys = [f"env{env}_out_acc" for env in range(4) if env not in envs]
        best = max(records, key=lambda line: sum(line[key] for key in keys))
        head = head_on(folder, records, "DARE", weights, chance.random(), best["step"])
        head["source"]["backbone_draws"] = 3
        write_job(tmp_path / "sweep", [head])
        kept = best if weights == "selected" else records[-1]
        write_job(tmp_path / "alone", [{**kept, "step": 3}])
    theirs = stock.collect(tmp_path / "alone")
    repeats = "oracle" if weights == "last" else "train_domain"
    for rule in rules.rules(RULES):
        label = "ERM" if rule.key == repeats else f"ERM ({weights} step)"
        rows = leaderboard(tmp_path / "sweep", selection=rule.key)
        assert {row["algorithm"] for row in rows} == {"ERM", "DARE", label}
        expected = [float(cell.split()[0]) for cell in theirs[rule.title, "PACS", "ERM"]]
        ours = [row["mean"] for row in rows if row["algorithm"] == label]
        assert ours == pytest.approx(expected, abs=0.051)


@pytest.mark.filterwarnings("ignore:PACS. rows differ in lr")
def test_each_head_finds_its_own_backbone_in_a_sweep_that_moved_and_was_renamed(tmp_path):
    sweep = tmp_path / "sweep"
    write_sweep(sweep, RISES, "last")
    write_sweep(sweep, {0: 0.1, 100: 0.9, 200: 0.3}, "last", algorithm="CORAL")
    for envs in held_out_sets(4, pairs=False):
        records = [
            {**record("ERM", envs, step, value, hparams='{"lr": 1}'), "hparams": {"lr": 1}}
            for step, value in RISES_AND_FALLS.items()
        ]
        write_job(sweep, [head_on(write_job(sweep, records), records, "DARE", "last")])
    for number, folder in enumerate(list(sweep.iterdir())):
        shutil.move(folder, tmp_path / "moved" / str(number))
    found = averages(tmp_path / "moved", "train_domain")
    assert {name: mean for name, mean in found.items() if "step" in name} == {
        "CORAL (last step)": 30,
        "ERM (lr=1) (last step)": 60,
    }


def test_the_row_can_be_the_baseline_also_where_it_is_not_shown(tmp_path):
    write_sweep(tmp_path, RISES_AND_FALLS, "last")
    command = ["collect", "--input_dir", tmp_path, "--baseline", "ERM (last step)"]
    for more in ([], ["--algorithms", "DARE"]):
        rows = [row for row in table(*command, *more) if row["algorithm"] == "DARE"]
        assert {row["selection"] for row in rows} == set(RULES)
        assert [float(row["difference"]) for row in rows] == pytest.approx([10] * len(rows))
    assert "oracle selection: There is no row for ERM (last step)" in cli(*command).out


def test_the_average_counts_a_dataset_on_which_the_row_is_not_shown(tmp_path):
    write_sweep(tmp_path, RISES_AND_FALLS, "last")
    write_sweep(tmp_path, RISES, "last", dataset="VLCS")
    rows = leaderboard(tmp_path, selection="train_domain")
    found = {row["dataset"]: row["mean"] for row in rows if "step" in row["algorithm"]}
    assert found == pytest.approx({"PACS": 60, "Avg": 70})


@pytest.mark.parametrize(("weights", "own_score"), [("last", 60), ("selected", 80)])
def test_show_hparams_gives_the_score_of_each_heads_own_network(tmp_path, weights, own_score):
    sweep, heads = tmp_path / "sweep", tmp_path / "heads"
    for env in range(4):
        better = [record("ERM", [env], step, 0.9, seed=1, draw=1) for step in RISES]
        write_job(sweep, better)
        records = [record("ERM", [env], *point, seed=0) for point in RISES_AND_FALLS.items()]
        (folder := write_job(sweep, records)).joinpath("model.pkl").touch()
        write_job(heads, [head_on(folder, records, "DARE", weights, draw=5)])
    for folders in ([sweep, heads], [heads]):
        rows = leaderboard(folders, selection="train_domain", algorithms="DARE", show_hparams=True)
        assert [run["backbone_score"] for row in rows for run in row["selected"]] == [own_score] * 4
    printed = cli("collect", "--input_dir", sweep, heads, "--show_hparams").out
    assert "Backbone's score" in printed
    assert ["DARE", "A", "0", "70.0", f"{own_score}.0"] in [
        line.split()[:5] for line in printed.splitlines()
    ]


def test_heads_on_the_selected_step_need_no_remark(tmp_path):
    write_sweep(tmp_path, RISES_AND_FALLS, "selected")
    printed = cli("collect", "--input_dir", tmp_path, "--selection", "train_domain")
    assert "step" not in printed.out + printed.err


def test_heads_on_different_steps_get_a_warning(tmp_path):
    write_sweep(tmp_path, RISES_AND_FALLS, "selected")
    write_sweep(tmp_path, RISES_AND_FALLS, "last", algorithm="CORAL")
    assert "rows differ in backbone_step" in cli("collect", "--input_dir", tmp_path).err


@pytest.mark.filterwarnings("ignore:.*older than their backbone")
def test_a_head_is_not_given_the_score_of_a_network_that_replaced_its_own(tmp_path):
    records = [record("ERM", [0], *point) for point in RISES.items()]
    head = head_on(folder := write_job(tmp_path, records), records, "DARE", "last")
    write_job(tmp_path, [{**head, "source": {**head["source"], "sha256": "of the first"}}])
    (folder / "model.pkl").write_text("trained again")
    [run] = leaderboard(tmp_path, algorithms="DARE", show_hparams=True)[0]["selected"]
    assert "backbone_score" not in run
