"""Each command is a function, whose example runs and which leaves the process as it was."""

import contextlib
import doctest
import inspect
import io
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dare_domainbed
from dare_domainbed.cli.main import COMMANDS
from support.commands import python

SPEC = """datasets = ["DebugDigits"]
algorithms = ["ERM", "DARE"]
output_dir = "runs"
n_trials = 1
n_hparams = 1
test_envs = [0]
steps = 21
checkpoint_freq = 10
cluster = "local"
"""
FUNCTIONS = [
    {"collect": "leaderboard", "fit-heads": "fit_heads"}.get(command, command)
    for command in COMMANDS
    if command != "demo"
]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """A folder with a spec and its finished sweep, and a copy to restore it from."""
    folder = tmp_path_factory.mktemp("examples") / "work"
    folder.mkdir()
    (folder / "spec.toml").write_text(SPEC)
    dare_domainbed.launch(folder / "spec.toml")
    return folder, shutil.copytree(folder, folder.with_name("copy"))


@pytest.fixture
def in_a_sweep(launched, monkeypatch):
    folder, copy = launched
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)
    monkeypatch.chdir(folder)


def process_state():
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    return dict(os.environ), pickle.dumps(generators)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_its_docstring_gives_every_parameter_and_the_result(name):
    function = getattr(dare_domainbed, name)
    described, returns, _ = function.__doc__.partition("Returns\n")
    assert returns
    assert "return" in function.__annotations__
    for parameter in inspect.signature(function).parameters:
        assert parameter.startswith("_") or parameter in described


@pytest.mark.domainbed
@pytest.mark.slow
@pytest.mark.usefixtures("in_a_sweep")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_its_example_runs(name):
    function = getattr(dare_domainbed, name)
    example = doctest.DocTestParser().get_doctest(function.__doc__, {}, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = io.StringIO()
    failed, tried = runner.run(example, out=report.write)
    assert tried
    assert not failed, report.getvalue()


@pytest.mark.domainbed
@pytest.mark.slow
@pytest.mark.usefixtures("in_a_sweep")
def test_a_script_goes_from_a_spec_to_a_model_and_leaves_no_mark():
    before, printed = process_state(), io.StringIO()
    with contextlib.redirect_stdout(printed):
        dare_domainbed.launch("spec.toml", output_dir="anew")
        dare_domainbed.status("anew")
        dare_domainbed.fit_heads(
            input_dir="anew", output_dir="more", algorithms="ERM-probe", n_hparams=1, device="cpu"
        )
        rows = dare_domainbed.leaderboard(["anew", "more"], selection="train_domain")
        dare_domainbed.export("anew", algorithm="DARE", test_env=0, output="dare.safetensors")
        dare_domainbed.diagnose(input_dir="anew", n_hparams=1)
        dare_domainbed.cancel("anew")
    assert process_state() == before
    assert printed.getvalue() == ""
    assert {row["algorithm"] for row in rows if row["mean"]} == {"ERM", "DARE", "ERM-probe"}
    model = dare_domainbed.load_model(Path("dare.safetensors"))
    assert model.classes == list("0123456789")


@pytest.mark.slow
def test_importing_the_package_and_its_quick_commands_loads_no_large_library():
    code = (
        "import sys; from dare_domainbed import cancel, leaderboard, status; "
        "print(sorted({'torch', 'pandas', 'sklearn', 'matplotlib'} & set(sys.modules)))"
    )
    assert python("-c", code).out.strip() == "[]"


@pytest.mark.domainbed
def test_a_warning_points_at_the_callers_line(in_a_sweep):
    next(Path("runs").glob("*/model.pkl")).with_name("done").unlink()
    with pytest.warns(UserWarning, match="unfinished") as caught:
        dare_domainbed.leaderboard("runs", selection="train_domain")
    assert {warning.filename for warning in caught} == {__file__}
