"""The sweep's commands, called from Python."""

import argparse
import importlib
import inspect
import os
import random
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import dare_domainbed
from dare_domainbed import cancel, doctor, fit_heads, launch, status
from dare_domainbed.checks import machine
from dare_domainbed.errors import UserError
from dare_domainbed.store.results import jobs_in
from support import data
from support.commands import python
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
SMALL = "output_dir = 'runs'\nn_trials = 1\nn_hparams = 1\ntest_envs = [0]\ncluster = 'local'\n"
ON_A_FILE = {"features": "toy.npz", "output_dir": "runs", "test_envs": 0, "n_trials": 1}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "registration", lambda *_, **__: ())  # It starts Python again.
    X, y, domain = data.domains(sizes=(60, 60, 60))
    np.savez("toy.npz", X=X, y=y, domain=domain)


def write(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "spec.toml").write_text(SMALL + text)
    return folder / "spec.toml"


@pytest.mark.parametrize("name", ["launch", "status", "cancel", "doctor", "fit_heads"])
def test_each_flag_is_a_keyword(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"dare_domainbed.cli.{name}").add_flags(parser)
    parameters = inspect.signature(getattr(dare_domainbed, name)).parameters
    assert {action.dest for action in parser._actions} == parameters.keys() - {"on_finding"}


@pytest.mark.slow
def test_the_calls_give_results_print_none_and_leave_the_process_as_it_was(tmp_path, capsys):
    spec = write(tmp_path, "datasets = ['DebugDigits']\nalgorithms = ['DARE']\nsteps = 2")

    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return dict(os.environ), list(sys.path), generators, torch.get_rng_state().tolist()

    assert launch(str(spec), dry_run=True).backbones_to_train == {"ERM": 1}
    before = state()
    assert doctor(spec).errors == []
    launched = launch(spec, device="cpu")
    assert (launched.n_started, launched.status.is_done) == (1, True)
    assert [run.state for run in status("runs").runs] == ["done"]
    assert cancel("runs").n_stopped == 0
    fitted = fit_heads(input_dir="runs", output_dir="runs", n_hparams=1)
    assert [
        head.job.algorithm for head in jobs_in(tmp_path / "runs") if head.folder in fitted.new_heads
    ] == ["ERM-probe"]
    assert state() == before
    assert capsys.readouterr().out == ""


def test_status_and_cancel_import_no_torch():
    program = "import sys; from dare_domainbed import cancel, status; print(*sys.modules)"
    assert "torch" not in python("-c", program).out.split()


def test_two_specs_that_share_names_each_get_their_own_data_and_plugin(tmp_path, tiny_backbone):
    text = "datasets = ['Own']\nalgorithms = ['Mine']\nplugins = ['same_name']\nfine_tune = false\n"
    text += f"backbone = '{tiny_backbone['timm_backbone']}'\nfolders.Own = 'images'\n"
    text += "hparams = { timm_input_size = 32, loader_workers = 0 }"
    for neighbours, classes in ((1, "ab"), (3, "xyz")):
        spec = write(tmp_path / classes, text)
        data.image_folder(spec.with_name("images"), classes=classes, each=6)
        spec.with_name("same_name.py").write_text(
            "from sklearn.neighbors import KNeighborsClassifier as Near\n"
            "from dare_domainbed import register_head\n"
            f"register_head('Mine', Near, {{'head_n_neighbors': ({neighbours}, None)}})\n"
        )
        [head] = jobs_in(launch_in_this_process(spec).output_dir)
        assert head.last.hparams["head_n_neighbors"] == neighbours
        assert head.last.inputs.classes == tuple(classes)


def test_a_table_with_its_own_column_names_and_empty_cells(tmp_path):
    X, y, domain = data.domains(sizes=(60, 60, 60))
    X[::7, 0] = np.nan
    pd.DataFrame(X).add_prefix("x").assign(outcome=y, site=domain).to_csv("t.csv", index=False)
    text = "features = 't.csv'\nalgorithms = 'ERM-probe'\n"
    launch_in_this_process(
        write(tmp_path, text + "label_column = 'outcome'\ndomain_column = 'site'")
    )
    [head] = jobs_in(tmp_path / "runs")
    assert head.last.accuracy(0, "in") > 0.5
    assert not head.has_diverged()


def test_a_failed_run_gives_a_warning_and_its_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.warns(UserWarning, match="1 of the sweep's 1 runs did not finish"):
        sweep = launch(write(tmp_path, "features = 'toy.npz'\nalgorithms = 'DARE'"))
    [failure] = sweep.status.failures
    assert failure.reason == "it exited with status 1"
    assert status("runs") == sweep.status


def test_doctor_gives_its_errors_and_does_not_raise():
    [error] = doctor(datasets="PACS", data_dir="absent").errors
    assert "absent" in error


def test_numpys_numbers_are_numbers():
    options = {**ON_A_FILE, "test_envs": np.arange(2), "hparams": {"head_l2": np.float32(0.5)}}
    fitted = fit_heads(**options, n_hparams=np.int64(1), single_test_envs=True)
    assert len(fitted.new_heads) == 4


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"features": None}, "Give one of"),
        ({"input_dir": "runs"}, "Give one of"),
        ({"n_hparams": 0}, "--n_hparams: 0 is not a whole number"),
        ({"n_trials": 1.5}, "--n_trials: 1.5 is not a whole number"),
        ({"algorithms": []}, "names no head"),
        ({"hparams": "{}"}, "takes a dict"),
        ({"features": np.zeros((3, 2))}, "takes a path"),
        ({"backbone_step": "last"}, "goes with --input_dir only"),
        ({"test_envs": 9}, "Unknown test env"),
    ],
)
def test_a_mistake_in_fit_heads_is_named_before_anything_is_written(options, said):
    with pytest.raises(UserError, match=said):
        fit_heads(**{**ON_A_FILE, **options})
    assert os.listdir() == ["toy.npz"]


def test_mistakes_in_the_other_calls_are_named():
    with pytest.raises(UserError, match="Did you mean 'slurm'"):
        launch("spec.toml", cluster="slrum")
    with pytest.raises(UserError, match="Unknown device"):
        launch("spec.toml", device="tpu")
    for function in (status, cancel):
        with pytest.raises(UserError, match="No sweep has been launched"):
            function("runs")
