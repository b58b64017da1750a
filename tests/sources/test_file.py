import re

import numpy as np
import pytest

from dare_domainbed import LinearProbe
from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import save_stored
from dare_domainbed.host import modules
from dare_domainbed.store.results import jobs_in
from support import data
from support.commands import cli, leaderboard, records, refusal, table
from support.planned import carry_out_in_this_process

pytestmark = pytest.mark.domainbed
X, Y, DOMAIN = data.domains()
X, NAMES = X.astype(np.float32), ["night", "day", "dusk"]
QUICK = ["--n_hparams", 1, "--n_trials", 1]


@pytest.fixture
def file(tmp_path):
    np.savez(tmp_path / "my birds.npz", X=X, y=Y, domain=DOMAIN, domain_names=NAMES)
    return tmp_path / "my birds.npz"


def test_a_file_gives_a_leaderboard_on_domainbeds_splits(file, tmp_path):
    command = ["fit-heads", "--output_dir", tmp_path / "out", *QUICK, "--features"]
    assert "Fitted 12 new" in cli(*command, file).out
    split, hashed = (
        getattr(modules.load("lib.misc"), name) for name in ("split_dataset", "seed_hash")
    )
    members = [np.flatnonzero(env == DOMAIN) for env in range(3)]
    inside = [
        list(split(rows, int(len(rows) * 0.2), hashed(0, env))[1])
        for env, rows in enumerate(members)
    ]
    seen = np.concatenate(inside[1:])
    expected = LinearProbe().fit(X[seen], Y[seen], DOMAIN[seen]).score(X[inside[0]], Y[inside[0]])
    assert leaderboard(tmp_path / "out", rule="leave_one_out")[
        "ERM-probe", "night"
    ] == pytest.approx(100 * expected)
    assert cli("collect", "--input_dir", tmp_path / "out").err == ""

    of_sweep = table("diagnose", "--input_dir", tmp_path / "out", *QUICK)
    assert of_sweep[:8] == table("diagnose", "--features", file, *QUICK)[:8]
    head = next((tmp_path / "out").glob("*/done")).parent
    assert "no network to export" in refusal("export", head, "--output", tmp_path / "model")
    (tmp_path / "moved").mkdir()
    assert "Fitted 0 new" in cli(*command, file.rename(tmp_path / "moved" / file.name)).out


@pytest.mark.parametrize("folder", [".", "copy"])
def test_an_edited_file_replaces_its_row_wherever_it_lies(file, folder):
    (second := file.parent / folder / file.name).parent.mkdir(exist_ok=True)
    command = ["fit-heads", "--output_dir", file.parent / "out", *QUICK, "--algorithms", "DARE"]
    cli(*command, "--features", file)
    np.savez(second, X=X, y=Y, domain=DOMAIN, domain_names=NAMES[::-1])
    assert "Fitted 6 new" in cli(*command, "--features", second).out
    rows = table("collect", "--input_dir", file.parent / "out")
    assert len({row["dataset"] for row in rows if row["test_env"] == "dusk"}) == 1
    assert len(list(file.parent.glob("out/_dare/replaced/*"))) == 6


def test_a_spec_gives_the_same_records_with_its_own_test_envs_and_draws(file, tmp_path):
    (tmp_path / "spec.toml").write_text(
        'features = "my birds.npz"\nalgorithms = ["DARE", "ERM-probe"]\noutput_dir = "spec"\n'
        'n_trials = 1\nn_hparams = 1\ntest_envs = ["dusk", 0]\n[draws]\nDARE = 3'
    )
    carry_out_in_this_process(tmp_path / "spec.toml")
    command = ["fit-heads", "--features", file, "--output_dir", tmp_path / "flags", *QUICK]
    command += ["--single_test_envs", "--test_envs", "night", 2, "--algorithms"]
    cli(*command, "ERM-probe")
    cli(*command, "DARE", "--n_hparams", 3)
    assert records(tmp_path / "spec") == records(tmp_path / "flags")
    assert len(records(tmp_path / "spec")) == 2 * (1 + 3)


def test_no_domain_that_a_stored_network_saw_is_held_out(tmp_path):
    save_stored(
        file := tmp_path / "f.safetensors", Features(X, Y, DOMAIN, "abc", NAMES), {}, [0, 1]
    )
    command = ["fit-heads", "--features", file, "--output_dir", tmp_path / "out", *QUICK]
    assert "was trained on night, day" in refusal(*command, "--test_envs", "day")
    assert "was trained on night, day" in refusal(
        "diagnose", "--features", file, "--test_domains", "day"
    )
    cli(*command)
    assert {result.job.test_envs for result in jobs_in(tmp_path / "out")} == {(2,)}


@pytest.mark.pacs
@pytest.mark.slow
def test_office_31_scores_as_the_method_is_known_to(tmp_path):
    flags = ["--output_dir", tmp_path, "--single_test_envs", "--n_trials", 1, "--n_hparams", 6]
    cli("fit-heads", "--features", data.REAL / "office31_resnet18.npz", *flags)
    board = leaderboard(tmp_path)
    assert [board["ERM-probe", "Avg"], board["DARE", "Avg"]] == pytest.approx([84.1, 83.3], abs=1.5)


def test_chosen_columns_reach_the_fit_the_spec_and_later_commands(tmp_path):
    order = np.argsort(Y, kind="stable")
    rows = np.c_[Y[order], DOMAIN[order], X[order], np.arange(len(Y)) / 7]
    header = ",".join(["label", "domain", *(f"f{n}" for n in range(X.shape[1])), "Patient"])
    np.savetxt(file := tmp_path / "t.csv", rows, delimiter=",", header=header, comments="")
    command = ["fit-heads", "--features", file, "--output_dir", tmp_path / "out", *QUICK]
    assert "--ignore_columns" in refusal(*command)
    cli(*command, "--ignore_columns", "Patient", "--single_test_envs")
    assert None not in leaderboard(tmp_path / "out", flags=["--metric", "nll"]).values()
    table("diagnose", "--features", file, "--ignore_columns", "Patient", *QUICK)
    (spec := tmp_path / "spec.toml").write_text(
        'features = "t.csv"\nignore_columns = "Patient"\nalgorithms = ["DARE", "ERM-probe"]\n'
        'output_dir = "out"\nn_trials = 1\nn_hparams = 1\n'
    )
    assert "(1 of 1 runs are done)" in cli("launch", spec, "--dry_run").out


@pytest.mark.parametrize(
    ("more", "said"),
    [(np.ones(len(Y)), "as an earlier release read it"), (Y, "but: .* repeats the label")],
    ids=["left out today", "refused today"],
)
def test_a_sweep_goes_on_with_the_reading_that_its_heads_had(tmp_path, more, said):
    columns = np.c_[X, more].astype(np.float32)
    names = ",".join(f"f{n}" for n in range(columns.shape[1]))
    rows = np.c_[columns, Y, DOMAIN]
    np.savetxt(tmp_path / "t.csv", rows, "%.17g", ",", header=f"{names},label,domain", comments="")
    # One of our own files is read whole, as the table once was, so its heads are the same.
    save_stored(tmp_path / "t.safetensors", Features(columns, Y, DOMAIN, "012", "012"), {})
    command = ["fit-heads", "--output_dir", tmp_path / "out", *QUICK, "--single_test_envs"]
    cli(*command, "--features", tmp_path / "t.safetensors")
    again = cli(*command, "--features", tmp_path / "t.csv")
    assert "Fitted 0 new" in again.out
    assert re.search(said, again.err)
