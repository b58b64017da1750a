"""Jobs are known by their records, and only finished ones of one experiment share a row."""

import json
import random
import tempfile
from itertools import chain, product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.results import read_finished
from support import data
from support.commands import cli, leaderboard, refusal, table
from support.fake_sweeps import lines, record, write_job, write_row

pytestmark = pytest.mark.domainbed


def averages(*folders, rule="train_domain"):
    """Give each row by its full name, which spells out all that tells it from the others."""
    rows = table("collect", "--input_dir", *folders, "--selection", rule)
    found = {
        row.get("full_name", row["algorithm"]): float(row["mean"]) if row["mean"] else None
        for row in rows
        if row["test_env"] == "Avg"
    }
    assert len(found) == len({row["algorithm"] for row in rows})
    return found


def said(folder):
    return cli("collect", "--input_dir", folder, "--selection", "train_domain").err


def edit(jobs, change):
    for job in jobs:
        old = map(json.loads, (job / "results.jsonl").read_text().splitlines())
        (job / "results.jsonl").write_text(lines(map(change, old)))


@given(seed=st.integers(0, 9999), n_folders=st.integers(1, 6), steps=st.sampled_from([901, None]))
@pytest.mark.slow
def test_jobs_in_shared_folders_give_the_table_of_the_finished_ones(seed, n_folders, steps):
    chance = random.Random(seed)
    grid = [0, 300, 600, 900] if steps else [*range(0, 5000, 300), 5000]
    cells = product(["ERM", "IRM"], range(2), range(2), range(4))
    jobs = [
        [
            record(
                name, [env], step, lambda *_: chance.random(), trial=trial, draw=draw, steps=steps
            )
            for step in grid
        ]
        for name, trial, draw, env in cells
    ]
    chance.shuffle(jobs)
    kept = [
        jobs[0],
        *(
            job if chance.random() < 0.7 else job[: chance.randrange(1, len(grid))]
            for job in jobs[1:]
        ),
    ]
    with tempfile.TemporaryDirectory() as name:
        for job in kept:
            if len(job) == len(grid):
                write_job(Path(name, "clean"), job)
        for first in range(n_folders):
            together = list(chain.from_iterable(kept[first::n_folders]))
            if chance.random() < 0.5:  # They ran at the same time.
                together.sort(key=lambda line: line["step"])
            write_job(Path(name, "shared"), together)
        for rule in ("train_domain", "oracle"):
            ours, clean = (leaderboard(Path(name, one), rule=rule) for one in ("shared", "clean"))
            assert {k: v for k, v in ours.items() if v} == {k: v for k, v in clean.items() if v}


def test_done_over_short_records_is_unfinished(tmp_path):
    write_row(tmp_path, "ERM", 0.75, steps=101)
    write_job(tmp_path, [record("ERM", [0], 0, 0.1, trial=1, steps=101)])
    assert averages(tmp_path) == {"ERM": 75}
    assert "1 unfinished run(s) left out" in said(tmp_path)


def test_a_checkout_with_another_default_length_gets_its_own_row(tmp_path):
    for trial, steps in enumerate([(0, 300, 600, 5000), (0, 300, 600, 700)]):
        for env in range(4):
            write_job(
                tmp_path, [{**record("ERM", [env], s, 0.5, trial=trial), "epoch": 1} for s in steps]
            )
    assert averages(tmp_path).keys() == {"ERM (last_step=5000)", "ERM (last_step=700)"}
    assert "4 run(s) counted that end before step 5000" in said(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        ({"mixup_mode": "off"}, {"mixup_mode": "strong"}, ["mixup_mode=off", "mixup_mode=strong"]),
        ({}, {"swa": True}, ["swa=default", "swa=true"]),
        ({"log_lambda": 1}, {"log_lambda": 2}, ["log_lambda=1", "log_lambda=2"]),
    ],
)
def test_a_forks_own_flag_splits_a_row(tmp_path, first, second, labels):
    write_row(tmp_path, "ERM", 0.75, **first)
    write_row(tmp_path, "ERM", 0.25, trial=1, **second)
    assert averages(tmp_path) == {f"ERM ({labels[0]})": 75, f"ERM ({labels[1]})": 25}


@pytest.mark.parametrize(
    "flag", ["device", "gpu_id", "log_dir", "train_log", "run_dir", "exp_name", "skip_model_save"]
)
def test_a_flag_for_the_log_or_the_device_does_not(tmp_path, flag):
    write_row(tmp_path, "ERM", 0.75, **{flag: "one"}, unused=False)
    write_row(tmp_path, "ERM", 0.25, trial=1, **{flag: "two"})
    assert (averages(tmp_path), said(tmp_path)) == ({"ERM": 50}, "")


def test_an_unknown_flag_that_names_each_job_is_named_and_splits_nothing(tmp_path):
    for env in range(4):
        write_job(tmp_path, [record("ERM", [env], 0, 0.5, stamp=f"job{env}")])
    assert averages(tmp_path) == {"ERM": 50}
    assert "stamp differs for each held-out domain" in said(tmp_path)


def test_defaults_that_were_edited_between_runs(tmp_path):
    write_row(tmp_path, "ERM", 0.75)
    edit(write_row(tmp_path, "ERM", 0.25, trial=1), lambda line: {**line, "hparams": {"lr": 0.1}})
    assert averages(tmp_path) == {"ERM (lr=0.001)": 75, "ERM (lr=0.1)": 25}


def test_random_draws_differ_between_trials_but_not_between_domains(tmp_path):
    write_row(tmp_path, "ERM", 0.5)
    write_row(tmp_path, "ERM", 0.75, draw=1)
    jobs = write_row(tmp_path, "ERM", 0.75, trial=1, draw=1)
    edit(jobs, lambda line: {**line, "hparams": {"lr": 0.3, "vit": False}})
    assert (averages(tmp_path), said(tmp_path)) == ({"ERM": 75}, "")
    edit(jobs[:1], lambda line: {**line, "hparams": {"lr": 0.7}})
    assert averages(tmp_path).keys() == {"ERM (lr=default)", "ERM (lr=0.7)"}
    assert "differ in lr as recorded" in said(tmp_path)


@pytest.mark.parametrize("known_from", ["launch", "record"])
@pytest.mark.parametrize(("seed", "n_rows"), [(0, 1), (1, 2)])
def test_two_folders_under_one_name_are_two_rows_unless_one_is_a_copy(
    tmp_path, known_from, seed, n_rows
):
    for trial in range(2):
        folder = str(data.image_folder(tmp_path / f"data{trial}", each=1, seed=trial * seed))
        where = {"data_dir": folder} if known_from == "record" else {}
        jobs = write_row(tmp_path / "sweep", "ERM", 0.5, 3, dataset="Mine", trial=trial, **where)
        if known_from == "launch":
            facts = Launch(None, {}, {}, {"Mine": folder})
            launches.record(tmp_path / "sweep", facts, [job.name for job in jobs])
    assert len(averages(tmp_path / "sweep")) == n_rows


@pytest.mark.parametrize("unread", [None, -1, float("nan"), "absent"])
def test_accuracies_that_no_rule_reads_may_be_anything(tmp_path, unread):
    def spoil(line):
        others = {f"env{e}_in_acc" for e in range(4) if e not in line["args"]["test_envs"]}
        kept = {key: value for key, value in line.items() if key not in others}
        return kept if unread == "absent" else {**kept, **dict.fromkeys(others, unread)}

    edit(write_row(tmp_path, "ERM", 0.75), spoil)
    assert averages(tmp_path) == averages(tmp_path, rule="oracle") == {"ERM": 75}


def test_without_the_test_domains_out_split_only_the_oracle_is_empty(tmp_path):
    for env, job in enumerate(write_row(tmp_path, "ERM", 0.75)):
        edit(
            [job], lambda line, env=env: {k: v for k, v in line.items() if k != f"env{env}_out_acc"}
        )
    assert averages(tmp_path) == {"ERM": 75}
    assert "oracle is left out" in cli("collect", "--input_dir", tmp_path).out
    asked = cli("collect", "--input_dir", tmp_path, "--selection", "oracle")
    assert "which the oracle needs" in asked.out


def test_another_layout_is_named(tmp_path):
    write_job(
        tmp_path, [{"step": 0, "test_in": 0.8, "train_out": 0.9, "args": {"dataset": "PACS"}}]
    )
    message = refusal("collect", "--input_dir", tmp_path)
    assert ("SWAD" in message, "invalid" in message) == (True, False)


def test_a_row_that_uses_test_inputs_anywhere_is_ranked_nowhere(tmp_path):
    for dataset in ("PACS", "VLCS"):
        write_row(tmp_path, "ERM", 0.5, dataset=dataset)
        jobs = write_row(tmp_path, "Mine", 0.9, dataset=dataset)
        write_row(tmp_path, "DANN", 0.9, dataset=dataset, task="domain_adaptation")
        edit(jobs[-1:] * (dataset == "PACS"), lambda line: {**line, "uses_test_inputs": True})
    rows = table("collect", "--input_dir", tmp_path, "--selection", "oracle")
    assert {(row["algorithm"], row["note"]) for row in rows} == {
        ("ERM", ""),
        ("Mine", "uses test inputs"),
        ("DANN", "uses test inputs"),
    }


@pytest.mark.parametrize("key", ["loss", "gen_loss"])
def test_a_stock_job_that_diverged_is_named_whichever_step_is_selected(tmp_path, key):
    jobs = write_row(tmp_path, "ERM", 0.05)
    edit(jobs[:1], lambda line: {**line, key: float("nan")} if line["step"] else line)
    assert "diverged behind ERM on PACS A" in said(tmp_path)


def test_a_flag_that_splits_one_dataset_has_its_true_value_on_the_others(tmp_path):
    write_row(tmp_path, "ERM", 0.5, swa=False)
    write_row(tmp_path, "ERM", 0.625, swa=True)
    write_row(tmp_path, "ERM", 0.875, swa=True, dataset="VLCS")
    rows = table("collect", "--input_dir", tmp_path, "--selection", "oracle")
    overall = {row["algorithm"]: row["mean"] for row in rows if row["dataset"] == "Avg"}
    assert overall == {"ERM (swa=true)": "75.0", "ERM": ""}


@pytest.mark.parametrize(("algorithm", "dataset"), [("CORAL", "PACS"), ("ERM", "VLCS")])
def test_a_flag_that_differs_between_algorithms_or_datasets_is_named(tmp_path, algorithm, dataset):
    write_row(tmp_path, "ERM", 0.5, swa=False)
    write_row(tmp_path, algorithm, 0.75, swa=True, dataset=dataset)
    assert "differ in swa" in said(tmp_path)


def test_heads_on_one_network_with_other_preprocessing_are_not_pooled(tmp_path):
    for trial, origin in enumerate(["aaaaaa", "bbbbbb"]):
        source = {"origin": origin, "sha256": "1", "data": "2", "fine_tuned": False}
        edit(write_row(tmp_path, "DARE", 0.5, trial=trial), lambda r, s=source: {**r, "source": s})
    assert averages(tmp_path).keys() == {"DARE (features=aaaaaa)", "DARE (features=bbbbbb)"}


def test_default_heads_on_randomly_drawn_backbones_share_a_row(tmp_path):
    for trial in range(2):
        more = {"source": {"head": "DARE"}, "hparams": {"lr": 0.1 + trial}}
        edit(write_row(tmp_path, "DARE", 0.5, trial=trial), lambda r, more=more: {**r, **more})
    assert averages(tmp_path) == {"DARE": 50}


@pytest.mark.parametrize(("dataset", "steps"), [("PACS", (0, 300)), ("VLCS", (0,))])
def test_a_later_job_that_died_leaves_the_folder_to_the_finished_one(tmp_path, dataset, steps):
    whole = [record("ERM", [0], step, 0.5) for step in (0, 300, 600, 5000)]
    died = [record("IRM", [0], step, 0.2, dataset=dataset) for step in steps]
    found = read_finished(write_job(tmp_path, whole + died))
    assert (found.job.algorithm, found.has_the_checkpoint) == ("ERM", True)


def test_a_dataset_named_like_the_average_keeps_its_cells(tmp_path):
    write_row(tmp_path, "ERM", 0.75, dataset="Avg")
    write_row(tmp_path, "ERM", 0.25)
    rows = table("collect", "--input_dir", tmp_path, "--selection", "oracle")
    found = [(row["dataset"], row["mean"]) for row in rows if row["test_env"] == "Avg"]
    assert (found, len(rows)) == (
        [("Avg (dataset)", "75.0"), ("PACS", "25.0"), ("Avg", "50.0")],
        11,
    )


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("swad_save_ratio", (0.1, 0.9)),
        ("save_top_k", (1, 5)),
        ("lambda_log", ("0.1", "1e-3")),
        ("log_interval", (10, 100)),
        ("tb_weight", (0, 1)),
        ("per_device_batch", (8, 64)),
        ("use_log", (False, True)),
    ],
)
def test_a_setting_splits_a_row_whatever_its_name(tmp_path, flag, values):
    write_row(tmp_path, "ERM", 0.75, **{flag: values[0]})
    write_row(tmp_path, "ERM", 0.25, trial=1, **{flag: values[1]})
    assert sorted(averages(tmp_path).values()) == [25, 75]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            {"hparams": {"head_store_size": 8192}},
            {"hparams": {"head_store_size": 8192}, "dare_fit": {"rows": 8192}},
        ),
        (
            {"source": {"head": "DARE"}},
            {"source": {"head": "DARE"}, "dare_fit": {"rows": 9, "choice": "a prior"}},
        ),
    ],
    ids=["the store of inputs", "no prior"],
)
def test_stored_heads_that_were_fitted_otherwise_get_their_own_row(tmp_path, old, new):
    for trial, (keys, accuracy) in enumerate([(old, 0.25), (new, 0.75)]):
        for env in range(4):
            write_job(tmp_path, [{**record("DARE", [env], 0, accuracy, trial=trial), **keys}])
    assert sorted(averages(tmp_path).values()) == [25, 75]
    assert leaderboard(tmp_path)["DARE", "Avg"] == 75
