import json
import shutil

import pytest

from dare_domainbed.store import launches
from dare_domainbed.store.results import MAX_RECORD_BYTES
from support.commands import cli, leaderboard, refusal, table
from support.fake_sweeps import lines, record, write_job, write_row

pytestmark = pytest.mark.domainbed
BETTER = lines([record("ERM", [0], 0, 0.1), record("ERM", [0], 200, 0.99)]).encode()


def report(*folders):
    return cli("collect", "--input_dir", *folders, "--selection", "train_domain")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: text + b'{"args": {"algor', "half-written"),
        (lambda text: BETTER[:-40] + text, "half-written"),
        (lambda text: text + b"\0" * 50 + b"\n[1]\n\xff\n", "invalid lines"),
        (lambda text: b" " * MAX_RECORD_BYTES + BETTER.splitlines()[1] + b"\n" + text, "overlong"),
        (lambda text: text + text, "last attempt stands"),
        (lambda text: text.replace(b"0.75", b"0.99") + text, "last attempt stands"),
        (lambda text: text.replace(b'"loss": 0.5', b'"loss": NaN'), ""),
        (lambda text: b"\n" + text.replace(b"\n", b"\n \n"), ""),
        (lambda text: text.replace(b"\n", b"\r\n"), ""),
        (lambda text: b"\xef\xbb\xbf" + text, ""),
        (lambda text: text.replace(b"\n", b"\r"), ""),
        (lambda text: text.rstrip(), ""),
    ],
)
def test_a_spoiled_file_shifts_no_number(tmp_path, spoil, said):
    file = write_row(tmp_path, "ERM", 0.75)[0] / "results.jsonl"
    file.write_bytes(spoil(file.read_bytes()))
    assert set(leaderboard(tmp_path).values()) == {75}
    warned = report(tmp_path).err
    assert said in warned if said else not warned


def test_stray_files_and_folders_are_passed_over(tmp_path):
    write_row(tmp_path, "ERM", 0.75)
    (tmp_path / "results.txt").write_text("notes")
    for name in ("plots", ".ipynb_checkpoints", "f" * 32):
        (tmp_path / name).mkdir()
    assert set(leaderboard(tmp_path).values()) == {75}
    assert "1 folder(s) with no results" in report(tmp_path).err
    assert "1 unfinished run(s) with no record" in report(tmp_path).err


def test_an_unfinished_run_empties_its_cell_and_the_average(tmp_path):
    (write_row(tmp_path, "ERM", 0.75)[1] / "done").unlink()
    expected = {"A": 75, "C": None, "P": 75, "S": 75, "Avg": None}
    assert leaderboard(tmp_path) == {("ERM", env): mean for env, mean in expected.items()}
    assert "X for ERM on C, because runs are unfinished" in report(tmp_path).out
    assert "1 unfinished run(s) left out" in report(tmp_path).err
    assert leaderboard(tmp_path, flags=["--include_unfinished"])["ERM", "Avg"] == 75


def test_a_restart_that_stopped_short_is_unfinished_despite_an_old_done(tmp_path):
    with (write_row(tmp_path, "ERM", 0.75)[0] / "results.jsonl").open("a") as file:
        file.write(lines([record("ERM", [0], 0, 0.1)]))
    assert leaderboard(tmp_path)["ERM", "A"] is None


def test_each_empty_cell_says_how_to_fill_it(tmp_path):
    shutil.rmtree(write_row(tmp_path, "ERM", 0.75)[3])
    printed = cli("collect", "--input_dir", tmp_path, "--selection", "leave_one_out").out
    assert "on A, C, P, because leave-one-out needs the two-env runs" in printed
    assert "No run tests on S," in printed


@pytest.mark.parametrize(
    ("setting", "label"),
    [
        ({"hparams": '{"timm_backbone": "vit"}'}, "backbone=vit"),
        ({"hparams": '{"lr": 0.1}'}, "lr=0.1"),
        ({"steps": 101}, "steps=101"),
        ({"holdout_fraction": 0.5}, "holdout_fraction=0.5"),
        ({"task": "domain_adaptation"}, "task=domain_adaptation"),
    ],
)
def test_different_runs_get_their_own_labelled_rows(tmp_path, setting, label):
    write_row(tmp_path, "ERM", 0.75)
    write_row(tmp_path, "ERM", 0.5, draw=1, **setting)
    averages = {row: mean for (row, env), mean in leaderboard(tmp_path).items() if env == "Avg"}
    assert averages.pop(f"ERM ({label})") == 50
    assert list(averages.values()) == [75]


def test_an_own_dataset_named_like_mnist_keeps_its_backbones_apart(tmp_path):
    write_row(tmp_path, "ERM", 0.75, dataset="MNIST-M")
    write_row(tmp_path, "ERM", 0.5, dataset="MNIST-M", draw=1, hparams='{"resnet18": true}')
    assert leaderboard(tmp_path)["ERM (backbone=torchvision ResNet-18)", "Avg"] == 50


def test_the_two_routes_get_a_row_each(tmp_path):
    write_row(tmp_path, "DARE", 0.75)
    for env in range(4):
        write_job(tmp_path, [{**record("DARE", [env], 0, 0.5), "source": {"backbone_draws": 1}}])
    averages = {row: mean for (row, env), mean in leaderboard(tmp_path).items() if env == "Avg"}
    assert averages == {"DARE": 75, "DARE (route=shared)": 50}


def test_spellings_of_one_experiment_share_a_row(tmp_path):
    write_row(tmp_path, "ERM-probe", 0.75, hparams='{"a": 1, "b": 2}')
    write_row(tmp_path, "ERMProbe", 0.25, trial=1, hparams='{"b":2.0,"a":1,"loader_workers":2}')
    assert set(leaderboard(tmp_path).items()) == {(("ERM-probe", e), 50) for e in [*"ACPS", "Avg"]}


def test_a_folder_given_twice_or_copied_counts_once(tmp_path):
    write_row(tmp_path / "one", "ERM", 0.75)
    (tmp_path / "link").symlink_to(tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    folders = [tmp_path / name for name in ("one", "one", "link", "copy")]
    assert leaderboard(*folders, rule="oracle") == leaderboard(folders[0], rule="oracle")
    assert not report(*folders[:3]).err
    assert "4 run(s) skipped that repeat" in report(*folders).err


def test_an_unknown_dataset_has_numbered_environments_and_no_average_over_a_gap(tmp_path):
    write_row(tmp_path, "ERM", 0.75, dataset="Mine", n_envs=3)
    assert leaderboard(tmp_path) == {("ERM", env): 75 for env in ("0", "1", "2", "Avg")}
    write_row(tmp_path, "ERM", 0.25)
    write_row(tmp_path, "IRM", 0.5)
    rows = table("collect", "--input_dir", tmp_path, "--selection", "oracle")
    overall = {row["algorithm"]: row["mean"] for row in rows if row["dataset"] == "Avg"}
    assert overall == {"ERM": "50.0", "IRM": ""}


def test_missing_empty_and_deeper_folders(tmp_path):
    assert "does not exist" in refusal("collect", "--input_dir", tmp_path / "none")
    assert "holds no DomainBed jobs" in refusal("collect", "--input_dir", tmp_path)
    write_row(tmp_path / "deeper", "ERM", 0.75)
    assert leaderboard(tmp_path)["ERM", "Avg"] == 75
    write_row(tmp_path, "IRM", 0.5)
    assert f"not read (add them to --input_dir): {tmp_path / 'deeper'}" in report(tmp_path).err


def test_a_run_that_holds_out_nothing_reaches_no_row(tmp_path):
    write_row(tmp_path, "ERM", 0.75)
    write_job(tmp_path, [record("ERM", [4], 100, 0.99)])
    assert set(leaderboard(tmp_path).values()) == {75}


def test_runs_from_other_commits_or_data_get_a_warning(tmp_path):
    for trial, (commit, count) in enumerate([("abc", 10), ("def", 11)]):
        jobs = [job.name for job in write_row(tmp_path, "ERM", 0.75, trial=trial)]
        facts = launches.Launch(commit, {"torch": "2"}, {"PACS": {"a": count}})
        launches.record(tmp_path, facts, jobs)
    warned = report(tmp_path).err
    assert "different DomainBed commits: abc and def" in warned
    assert "different image counts" in warned
    assert "torch" not in warned


def test_a_selected_head_that_did_not_converge_gets_a_warning(tmp_path):
    file = write_row(tmp_path, "DARE", 0.75)[0] / "results.jsonl"
    file.write_text(json.dumps({**record("DARE", [0], 0, 0.7), "head_converged": False}))
    assert "1 selected head(s) did not converge" in report(tmp_path).err
