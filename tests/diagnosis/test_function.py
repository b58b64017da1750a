"""`diagnose` as a function, and on a sweep whose heads stand on the selected step."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dare_domainbed import diagnose
from dare_domainbed.errors import UserError
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.results import jobs_in
from support import data
from support.commands import cli
from support.planned import carry_out_in_this_process

SPEC = """datasets = ["DebugDigits"]
algorithms = ["ERM", "ERM-probe"]
test_envs = [1]
cheating = true
output_dir = "runs"
n_trials = 1
n_hparams = 1
steps = 21
checkpoint_freq = 10
hparams = { lr = 0.003, batch_size = 16, loader_workers = 0 }
"""


def test_the_function_gives_what_the_command_prints_and_changes_nothing_else(tmp_path, capsys):
    X, y, domain = data.domains((40, 40))
    np.savez(file := tmp_path / "mine.npz", X=X, y=y, domain=domain)
    environment, state = dict(os.environ), torch.get_rng_state()
    options = {"n_hparams": 1, "n_trials": 1, "test_domains": 1}
    found = diagnose(features=str(file), output=tmp_path / "report.json", **options)
    assert (dict(os.environ), capsys.readouterr().out) == (environment, "")
    assert torch.equal(torch.get_rng_state(), state)
    written = (tmp_path / "report.json").read_text()
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert cli("diagnose", "--features", file, *flags, "--format", "json").out == written
    assert json.loads(written)["rows"] == found.rows
    assert json.loads(written)["verdicts"]["mine"]["sentences"] == found.verdicts["mine"].sentences
    assert "<table>" in found._repr_html_()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "either --input_dir or --features"),
        ({"input_dir": "runs", "features": "f.npz"}, "either --input_dir or --features"),
        ({"input_dir": "runs", "test_domains": 0}, "--test_domains goes with --features"),
        ({"input_dir": "runs", "label_column": "ill"}, "--features only"),
        ({"features": "f.npz", "skip_control": True}, "--input_dir only"),
        ({"features": "f.npz", "n_hparams": 0}, "whole number from 1"),
        ({"features": "f.npz", "n_trials": 1.5}, "whole number from 1"),
        ({"features": "f.npz", "format": "doc"}, "Unknown format"),
    ],
)
def test_arguments_are_checked_as_flags_are(options, said):
    with pytest.raises(UserError, match=said):
        diagnose(**options)


@pytest.mark.slow
@pytest.mark.domainbed
def test_a_default_sweep_is_diagnosed_on_the_network_that_its_heads_stand_on(tmp_path):
    def spoil_the_last_step(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][-2]
        if optimizer.state[weight]["step"] == 21:
            weight.data.neg_()

    (tmp_path / "spec.toml").write_text(SPEC)
    with register_optimizer_step_post_hook(spoil_the_last_step):
        carry_out_in_this_process(tmp_path / "spec.toml")
    sweep = shutil.move(tmp_path / "runs", tmp_path / "moved")
    jobs = {result.job.algorithm: result for result in jobs_in(sweep)}
    selected = checkpoint_files.selected(jobs["ERM"].records)
    assert selected.accuracy(1, "out") > jobs["ERM"].last.accuracy(1, "out")

    found = diagnose(sweep, n_hparams=1)
    assert list(found.verdicts) == ["DebugDigits"]
    arms = {row["arm"]: row["mean"] for row in found.rows if row["test_env"] == "15"}
    assert arms["ERM"] == pytest.approx(100 * selected.accuracy(1, "out"))
    assert arms["ERM-probe"] == pytest.approx(100 * jobs["ERM-probe"].last.accuracy(1, "out"))
    # Its selected step was chosen on the rows that the arms are scored on.
    [cheating] = jobs_in(sweep / "_dare" / "cheating")
    assert arms["cheating-full"] == pytest.approx(100 * cheating.last.accuracy(1, "out"))
