"""The table of every checkpoint has the records' numbers under the leaderboard's names."""

import csv
import io
import json
import math

import pytest

import dare_domainbed
from dare_domainbed.host import checkout
from support.commands import REPOSITORY, cli, python, refusal
from support.fake_sweeps import AWKWARD, lines, record, write_job, write_row

pytestmark = pytest.mark.domainbed
LEADING = ["dataset", "algorithm", "test_env", "trial", "draw", "step", "validation", "test"]


def printed(*words):
    return list(csv.DictReader(io.StringIO(cli("runs", "--input_dir", *words).out)))


def test_domainbeds_own_sweep_has_the_numbers_of_its_records():
    sweep = checkout.root() / "domainbed/misc/test_sweep_data"
    table = dare_domainbed.runs(sweep)
    assert list(table.columns[:9]) == [*LEADING, "loss"]
    rows = {(row["job"], row["step"]): row for row in table.to_dict("records")}
    n_records = 0
    for file in sweep.glob("*/results.jsonl"):
        for raw in map(json.loads, file.read_text().splitlines()):
            n_records += 1
            row, args = rows[file.parent.name, raw["step"]], raw["args"]
            held_out = args["test_envs"]
            seen = [raw[f"env{env}_out_acc"] for env in range(4) if env not in held_out]
            tested = [raw[f"env{env}_in_acc"] for env in held_out]
            assert row["validation"] == pytest.approx(100 * sum(seen) / len(seen))
            assert row["test"] == pytest.approx(100 * sum(tested) / len(tested))
            assert row["test_env"] == "+".join("CLSV"[env] for env in held_out)
            assert (row["trial"], row["draw"]) == (args["trial_seed"], args["hparams_seed"])
            assert row["env2_out"] == 100 * raw["env2_out_acc"]
            for key in ("loss", "step_time", "epoch"):
                assert row[key] == raw[key]
            assert {key: row[key] for key in raw["hparams"]} == raw["hparams"]
    assert len(table) == n_records == 200

    # Selecting by hand gives the leaderboard.
    best = table.loc[table.groupby(["test_env", "trial"])["validation"].idxmax()]
    means = best.groupby("test_env")["test"].mean()
    for cell in dare_domainbed.leaderboard(sweep, selection="train_domain")[:4]:
        assert means[cell["test_env"]] == pytest.approx(cell["mean"])


def test_rows_have_the_leaderboards_names_also_when_filtered(tmp_path):
    write_row(tmp_path, "ERM", 0.5)
    write_row(tmp_path, "ERM", 0.6, hparams='{"lr": 0.1}')
    write_row(tmp_path, "ERMProbe", 0.7)
    names = {row["algorithm"] for row in dare_domainbed.leaderboard(tmp_path)}
    assert names == {"ERM", "ERM (lr=0.1)", "ERM-probe"}
    assert {row["algorithm"] for row in printed(tmp_path)} == names
    kept = printed(tmp_path, "--algorithms", "ERM")
    assert {row["algorithm"] for row in kept} == names - {"ERM-probe"}


def test_a_restarted_job_has_each_step_once_and_an_unfinished_one_is_marked(tmp_path):
    first = [{**record("ERM", [0], step, 0.5), "loss": 9.0} for step in (0, 10)]
    second = [{**record("ERM", [0], step, 0.5), "loss": 1.0 + step} for step in (0, 10, 20)]
    folder = write_job(tmp_path, [], done=False)
    (folder / "results.jsonl").write_text(lines(first)[:-30] + lines(second))
    found = [(row["step"], row["loss"], row["finished"]) for row in printed(tmp_path)]
    assert found == [("0", "1.0", "False"), ("10", "11.0", "False"), ("20", "21.0", "False")]
    assert "left out" not in cli("runs", "--input_dir", tmp_path).err


def test_jobs_in_one_folder_keep_their_own_losses(tmp_path):
    jobs = [{**record(name, [0], 0, 0.5), "loss": loss} for name, loss in (("A", 1), ("B", 2))]
    write_job(tmp_path, jobs)
    assert [(row["algorithm"], row["loss"]) for row in printed(tmp_path)] == [
        ("A", "1"),
        ("B", "2"),
    ]


def test_names_that_clash_or_could_run_stay_apart_and_stay_text(tmp_path):
    raw = record(AWKWARD[1], [0], 0, 0.5)
    raw.update(test=3.0, loss=math.nan, hparams={"step": 7, "loss": "=l1", "sizes": [1, 2]})
    write_job(tmp_path, [raw])
    [row] = printed(tmp_path)
    assert (row["algorithm"], row["step"], row["test"]) == ("'=cmd()", "0", "50.0")
    assert (row["logged_test"], row["loss"], row["hparam_step"]) == ("3.0", "nan", "7")
    assert (row["hparam_loss"], row["sizes"]) == ("'=l1", "[1, 2]")


def test_a_head_stands_at_the_step_of_its_network():
    sweep = REPOSITORY / "tests/golden/release3/selected"
    steps = {}
    for file in sweep.glob("*/results.jsonl"):
        source = json.loads(file.read_text().splitlines()[-1]).get("source", {})
        if source.get("weights") == "selected":
            steps[file.parent.name] = str(source["step"])
    assert steps
    assert {row["job"]: row["step"] for row in printed(sweep) if row["job"] in steps} == steps


def test_it_replaces_its_own_files_and_no_others(tmp_path):
    write_row(tmp_path / "sweep", AWKWARD[2], 0.5)
    words = "runs", "--input_dir", tmp_path / "sweep"
    table, figure = tmp_path / "runs.csv", tmp_path / "curves.pdf"
    assert cli(*words, "--output", table, "--plot", figure).out == ""
    assert figure.read_bytes().startswith(b"%PDF")
    cli(*words, "--output", table)
    assert table.read_text() == cli(*words).out

    for flag, file in (("--output", table), ("--plot", figure)):
        edited = file.read_bytes() + b"mine"
        file.write_bytes(edited)
        assert "will not be overwritten" in refusal(*words, flag, file)
        assert file.read_bytes() == edited
    assert "should end in .csv" in refusal(*words, "--output", tmp_path / "runs.json")


def test_a_plot_with_no_curve_is_refused_before_anything_is_written(tmp_path):
    write_job(tmp_path / "sweep", [record("ERM", [0], 0, 0.5)])
    flags = "--output", tmp_path / "runs.csv", "--plot", tmp_path / "curves.png"
    assert "no curve" in refusal("runs", "--input_dir", tmp_path / "sweep", *flags)
    assert not (tmp_path / "runs.csv").exists()


def test_the_commands_load_neither_pandas_nor_torch(tmp_path):
    write_row(tmp_path / "sweep", "ERM", 0.5)
    code = """import sys
from dare_domainbed.cli.main import main
assert main("archive sweep --output a.zip".split()) == 0
assert main("runs --input_dir a.zip".split()) == 0
assert main("collect --input_dir a.zip --output a.html".split()) == 0
assert not {"torch", "pandas"} & set(sys.modules)"""
    python("-c", code, cwd=tmp_path)
