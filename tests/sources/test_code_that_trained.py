"""A network is rebuilt with the code that trained it, or else it must repeat its record."""

import json
import os
import shutil
import warnings
import zipfile
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from dare_domainbed import archive, diagnose, export, fit_heads
from dare_domainbed.diagnosis.arms import CHEATING_FULL
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout_code, declarations, modules
from dare_domainbed.isolation import isolated
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.code_changes import code_state
from dare_domainbed.store import launches, same_code
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import jobs_in, read_finished
from support import stock
from support.commands import cli
from support.fake_sweeps import record, write_job
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
FORKED = """
class Forked(ERM):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.teacher = copy.deepcopy(self.network)
    def update(self, minibatches, unlabeled=None):
        x, y = map(torch.cat, zip(*minibatches))
        self.optimizer.zero_grad()
        F.cross_entropy(self.network(x), y).backward()
        self.optimizer.step()
        return {}
    def predict(self, x):
        return self.network(x)
ALGORITHMS.append("Forked")
"""
PLUGIN = """
from domainbed.algorithms import ERM
from dare_domainbed import register_algorithm
class Mine(ERM):
    SCALE = 1.0
register_algorithm("Mine", Mine, {})
"""
OLD = 'class Old(Mine): pass\nregister_algorithm("Old", Old, {})\n'
SPEC = """
datasets = ["DebugDigits"]
n_trials = 1
n_hparams = 1
test_envs = [1]
steps = 1
evaluate = "needed"
selection = ["train_domain"]
output_dir = "runs"
{keys}
[hparams]
loader_workers = 0
batch_size = 8
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_fork(monkeypatch):
    """Give a function that appends this text to algorithms.py, as it is read and as it runs."""
    algorithms = modules.load("algorithms")
    read = declarations._source

    def write(text):
        def source(name):
            return read(name) + (text.encode() if name == "algorithms.py" else b"")

        monkeypatch.setattr(declarations, "_source", source)
        names = {**vars(algorithms), "ALGORITHMS": []}
        exec(text, names)
        monkeypatch.setattr(algorithms, "Forked", names["Forked"], raising=False)

    return write


def train_forked():
    with isolated():
        hparams = {"batch_size": 16, "loader_workers": 0}
        stock.train("runs/job", "Forked", hparams=hparams, steps=15)
    return Path("runs/job").absolute()


def probe(*backbones, output="runs"):
    options = {"algorithms": "ERM-probe", "n_hparams": 1, "backbone_step": "last"}
    return fit_heads(input_dir="runs", output_dir=output, backbones=backbones, **options).new_heads


def edit_inputs(folder, **changes):
    lines = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
    for line in lines:
        holder = line if "source" in line else line["args"]
        holder.setdefault("dare_inputs", {}).update(changes)
    (folder / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def launch(keys, **options):
    Path("spec.toml").write_text(SPEC.format(keys=keys))
    launch_in_this_process("spec.toml", **options)


def test_an_edit_to_a_forks_predict_is_refused_and_a_harmless_one_is_not(write_fork):
    write_fork(FORKED)
    job = train_forked()
    [head] = probe("Forked")
    export(head, output="before")
    write_fork(FORKED.replace("return {}", "return dict()"))
    export(head, output="after")
    torch.testing.assert_close(load_file("after"), load_file("before"), rtol=0, atol=0)

    write_fork(FORKED.replace("return self.network(x)", "return self.teacher(x)"))
    for cause in ("code of Forked has changed", "fork may have been edited"):
        for folder in (job, head):
            with pytest.raises(UserError, match=cause):
                export(folder, output="wrong", checkpoint=job / "model.pkl")
            edit_inputs(folder, code="", code_is_the_checkouts=False)
    # With no record of the job at hand, the head's own is left to show it.
    os.mkdir("alone")
    shutil.copy(job / "model.pkl", "alone")
    with pytest.raises(UserError, match=r"This head scores .* but recorded"):
        export(head, output="wrong", checkpoint="alone/model.pkl")
    assert not Path("wrong").exists()

    noted = {"Forked": launches.LaunchedCode("Forked", "the digest then", {})}
    launches.record(job.parent, launches.Launch(None, {}, {}, code=noted), [job.name])
    last = read_finished(job).last
    with isolated():
        assert code_state(last, job) == "changed"
        today = msgspec.structs.replace(noted["Forked"], digest=checkout_code.digest("Forked"))
    launches.record(job.parent, launches.Launch(None, {}, {}, code={"Forked": today}), [job.name])
    with isolated():
        assert code_state(last, job) == "same"


def test_heads_and_features_of_the_other_network_are_not_paired_with_this_one(write_fork):
    averaging = FORKED.replace("return self.network(x)", "return self.teacher(x)")
    write_fork(averaging)
    job = train_forked()
    edit_inputs(job, code="", code_is_the_checkouts=False)
    write_fork(FORKED)
    with pytest.MonkeyPatch.context() as unchecked:  # Release 3 could take the live network.
        unchecked.setattr(CheckpointSource, "check_code", lambda _: None)
        unchecked.setattr(CheckpointSource, "_check_features", lambda *_, **__: None)
        [head] = probe("Forked")
    write_fork(averaging)
    with pytest.raises(UserError, match="fitted on another network"):
        export(head, output="wrong")
    with pytest.raises(UserError, match=r"stored features .* are not those"):
        probe("Forked", output="more")


def test_an_added_head_has_its_backbones_code_after_the_sweep_has_moved():
    Path("mine.py").write_text(PLUGIN)
    launch('plugins = ["mine"]\nalgorithms = ["Mine"]')
    [head] = probe("Mine")
    export(head, output="before")
    Path("mine.py").unlink()
    os.rename("runs", "moved")
    said = cli("export", Path("moved", head.name), "--output", "after").out
    recorded = read_finished(Path("moved", head.name)).last
    domain = modules.load("datasets").DebugDigits.ENVIRONMENTS[1]
    assert "of step 0." in said
    assert (
        f"domain {domain}, its record has an accuracy of {recorded.accuracy(1, 'in'):.1%}" in said
    )
    torch.testing.assert_close(load_file("after"), load_file("before"), rtol=0, atol=0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        archive("moved", output="evidence.zip")
    assert not [warning for warning in warned if "lacks the code" in str(warning.message)]


def test_an_archive_credits_code_only_to_the_rows_that_used_it_and_states_a_keep():
    sweep = Path("runs")
    for algorithm, copy, inputs in [("ERM", "buggy", {}), ("Mine", "mended", {"code": "a" * 32})]:
        job = write_job(sweep, [record(algorithm, [0], 0, 0.5, dare_inputs=inputs)])
        place = f"_dare/code/{copy}"
        (sweep / place).mkdir(parents=True)
        (sweep / place / "mine.py").write_text(PLUGIN)
        facts = launches.Launch(None, {}, {}, plugins=["mine"], code_copy=place)
        launches.record(sweep, facts, [job.name])
    same_code.write(sweep, same_code.SameCode("Mine", "a" * 32, ("b" * 32,), kept=("b" * 32,)))
    assert archive(sweep, output="a.zip").code == ["sweep/_dare/code/mended/mine.py"]
    with zipfile.ZipFile("a.zip") as file:
        [by_row] = json.loads(file.read("launches.json")).values()
        assert by_row == {"ERM": [], "Mine": ["sweep/_dare/code/mended"]}
        assert f"Mine: the digests {'a' * 32} and {'b' * 32}" in file.read("README.txt").decode()


def test_each_backbone_runs_the_copy_of_its_own_launch():
    Path("mine.py").write_text(PLUGIN + OLD)
    keys = 'plugins = ["mine"]\nalgorithms = ["ERM-probe"]\n'
    launch(keys + 'backbones = ["Mine", "Old"]')
    Path("mine.py").write_text(PLUGIN.replace("1.0", "2.0"))
    launch(keys + 'backbones = ["Mine"]', redo="Mine")
    assert len(probe("Old", "Mine", output="heads")) == 2
    assert {head.job.algorithm for head in jobs_in(Path("heads"))} == {
        "Old+ERM-probe",
        "Mine+ERM-probe",
    }
    assert len(diagnose("runs", n_hparams=1).verdicts) == 2
    assert not hasattr(modules.load("algorithms"), "Old")


def test_a_cheating_job_of_other_inputs_is_not_paired_with_erm():
    launch('algorithms = ["ERM"]\ncheating = true')
    [honest] = [result.folder for result in jobs_in(Path("runs"))]
    [cheating] = Path("runs/_dare/cheating").glob("*/done")
    data = CheckpointSource(read_finished(honest), None, FeatureCache()).data_digest
    same = {"data": data, "weights": "a" * 64, "code": "a" * 12}
    edit_inputs(honest, **same)

    def has_the_arm(**changes):
        edit_inputs(cheating.parent, **{**same, **changes})
        rows = diagnose("runs", n_hparams=1).rows
        return any(CHEATING_FULL in row.values() and row["mean"] is not None for row in rows)

    assert has_the_arm()
    assert not has_the_arm(weights="b" * 64)
    assert not has_the_arm(code="b" * 12)
    assert not has_the_arm(data="b" * 64)
