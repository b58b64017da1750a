"""Launching again after an edit: stale rows, --redo, --keep, and the stored copy of a plugin."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from dare_domainbed import export, fit_heads
from dare_domainbed.checks import stale
from dare_domainbed.checks.context import Preflight
from dare_domainbed.errors import UserError
from dare_domainbed.store import launches, same_code
from dare_domainbed.store.results import jobs_in
from dare_domainbed.store.sweeps import CHEATING_FOLDER
from support.commands import leaderboard, snapshot
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
PLUGIN = """
from sklearn.neighbors import NearestCentroid
from domainbed.algorithms import ERM
from dare_domainbed import register_algorithm, register_head

class Mine(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update([(x * self.hparams["scale"] * 1.0, y) for x, y in minibatches])

    def predict(self, x):
        return self.network(x)

register_algorithm("Mine", Mine, {"scale": (1.0, lambda random: random.uniform(0.5, 1))})
register_head("Centroid", NearestCentroid, {"head_metric": ("euclidean", None)})
"""
SPEC = """
plugins = ["mine"]
datasets = ["DebugDigits"]
algorithms = {algorithms}
n_trials = {n_trials}
n_hparams = 1
test_envs = [1]
steps = 1
evaluate = "needed"
output_dir = "runs"
{keys}
[hparams]
loader_workers = 0
{tables}
"""
HALF = '[variants.Mine-half]\nalgorithm = "Mine"\nscale = 0.5'
SWEEP = Path("runs")


@pytest.fixture(autouse=True)
def _beside_a_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)


def write_spec(*algorithms, n_trials=1, keys="", tables=""):
    text = SPEC.format(algorithms=list(algorithms), n_trials=n_trials, keys=keys, tables=tables)
    Path("spec.toml").write_text(text)


def launch(**options):
    return launch_in_this_process("spec.toml", **options)


def edit(old, new):
    text = Path("mine.py").read_text()
    assert old in text
    Path("mine.py").write_text(text.replace(old, new))


def files_by_row(sweep=SWEEP):
    """Give what stays the same when a job is moved, and changes when it is made again."""
    return {
        job.job.algorithm: (job.folder / "results.jsonl").stat().st_ino for job in jobs_in(sweep)
    }


def changed_rows(before):
    return {row for row, file in files_by_row().items() if before.get(row) != file}


def rows():
    return {row for row, _ in leaderboard(SWEEP)}


def test_redo_takes_a_row_with_its_variants_and_heads_and_nothing_else():
    write_spec("Mine", "ERM-probe", keys='backbones = ["ERM", "Mine-half"]', tables=HALF)
    launch()
    every_row = {"ERM", "ERM-probe", "Mine", "Mine-half", "Mine-half+ERM-probe"}
    assert rows() == every_row
    before = files_by_row()
    jobs = {result.job.algorithm: result for result in jobs_in(SWEEP)}
    assert jobs["Mine-half"].last.hparams == {
        **jobs["Mine"].last.hparams,
        "scale": 0.5,
        "variant_of": "Mine",
    }

    edit("* 1.0", "* 2.0")
    untouched = snapshot(SWEEP)
    foreseen = launch(dry_run=True).refusal
    with pytest.raises(UserError) as refused:
        launch()
    assert str(refused.value) == foreseen
    assert "Mine (1 job(s)), Mine-half (1 job(s)), Mine-half+ERM-probe (1 job(s))" in foreseen
    assert foreseen.endswith("\n--redo Mine")
    with pytest.raises(UserError, match="stale: Mine \\(1 job"):
        launch(redo="Mine-half")
    with pytest.raises(UserError, match="Did you mean 'Mine'"):
        launch(redo="Mien")
    found = launch(redo="Mine", dry_run=True)
    assert found.backbones_to_train == {"Mine": 1, "Mine-half": 1}
    assert (found.n_heads_to_fit, found.refusal) == (1, "")
    edit("* 2.0", "* undefined")
    with pytest.raises(UserError, match=r"would fail in every job.*mine.py, line 8"):
        launch(redo="Mine")
    assert snapshot(SWEEP) == untouched

    edit("* undefined", "* 2.0")
    assert launch(redo="Mine").n_started == 2
    redone = {"Mine", "Mine-half", "Mine-half+ERM-probe"}
    assert changed_rows(before) == redone
    assert rows() == every_row
    [aside] = SWEEP.glob("_dare/replaced/redo-*")
    assert files_by_row(aside) == {row: before[row] for row in redone}
    assert len(list(aside.glob("_dare/features/*.safetensors"))) == 1

    before = files_by_row()
    launch(redo="Mine-half+ERM-probe")
    assert changed_rows(before) == {"Mine-half+ERM-probe"}
    for name, expected in {"ERM": {"ERM": 1}, "Mine-half": {"Mine-half": 1}}.items():
        found = launch(redo=name, dry_run=True)
        assert (found.backbones_to_train, found.n_heads_to_fit) == (expected, 1)
    found = launch(redo="ERM-probe", dry_run=True)
    assert (found.backbones_to_train, found.n_heads_to_fit) == ({}, 2)


def test_a_redo_that_is_killed_between_two_moves_is_finished_by_the_next_launch(monkeypatch):
    write_spec("Mine", tables=HALF)
    launch()
    before = files_by_row()
    rename = Path.rename

    def die_after_a_job(path, target):
        moved = rename(path, target)
        if (moved / "results.jsonl").exists():
            raise KeyboardInterrupt
        return moved

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "rename", die_after_a_job)
        launch(redo="Mine")  # Nothing is stale, so only its own file can tell what is left to do.
    assert len(files_by_row()) == 1
    assert launch(dry_run=True).backbones_to_train == {"Mine": 1, "Mine-half": 1}
    launch()
    assert changed_rows(before) == {"Mine", "Mine-half"}
    [aside] = SWEEP.glob("_dare/replaced/redo-*")
    assert files_by_row(aside) == before


def test_keep_holds_along_a_chain_of_edits_and_for_no_other_search():
    write_spec("Mine")
    launch()
    edit("* 1.0", "* 1")
    edit("* 1,", "* 1.0,")
    assert launch().n_started == 0  # The edit was undone.
    edit("* 1.0", "* 1")
    assert launch(keep="Mine", dry_run=True).refusal == ""
    assert not same_code.statements_in(SWEEP)
    assert launch(keep="Mine").n_started == 0
    edit("* 1,", "/ 1,")
    with pytest.raises(UserError, match="--keep Mine"):
        launch()
    write_spec("Mine", n_trials=2)
    assert launch(keep="Mine").n_started == 1
    assert rows() == {"Mine"}
    edit("/ 1,", "* 1,")
    assert launch().n_started == 0

    edit("uniform(0.5, 1)", "uniform(0.1, 1)")  # No stored job has a random draw.
    with pytest.raises(UserError, match="changed its draws, in scale"):
        launch(keep="Mine")
    with pytest.raises(UserError, match="both kept and redone"):
        launch(keep="Mine", redo="Mine")
    write_spec("Mine")
    launch(redo="Mine")
    assert len(list(jobs_in(SWEEP))) == 1  # The trial that the spec has dropped went too.
    assert not same_code.statements_in(SWEEP)


def test_an_edited_head_is_fitted_again_or_kept_or_set_aside():
    write_spec("Centroid")
    launch()
    before = files_by_row()
    edit("NearestCentroid, {", "lambda metric: NearestCentroid(metric=metric), {")
    [notice] = launch(dry_run=True).changes
    assert "stale and would be fitted again: Centroid (1 job(s))" in notice
    assert launch(keep="Centroid").n_started == 0
    edit('"euclidean"', '"manhattan"')
    with pytest.raises(UserError, match="changed its draws, in head_metric"):
        launch(keep="Centroid")
    launch(redo="Centroid")
    assert changed_rows(before) == {"Centroid"}
    assert Counter(result.job.algorithm for result in jobs_in(SWEEP)) == {"ERM": 1, "Centroid": 1}


@pytest.mark.parametrize("is_named_by_the_variable", [False, True])
def test_heads_and_exports_use_the_code_that_trained(is_named_by_the_variable, monkeypatch):
    write_spec(tables=HALF)
    launch()
    [job] = jobs_in(SWEEP)
    launched = launches.of_sweep(SWEEP)[job.folder]
    assert (SWEEP / launched.spec).read_text() == Path("spec.toml").read_text()
    assert (SWEEP / launched.code_copy / "mine.py").read_text() == PLUGIN
    os.rename(SWEEP, "moved")
    if is_named_by_the_variable:
        edit("network(x)", "network(-x)")
        monkeypatch.setenv("DARE_DOMAINBED_PLUGINS", "mine")
        monkeypatch.syspath_prepend(os.getcwd())
    else:
        Path("mine.py").unlink()
        export("moved", algorithm="Mine-half", test_env=1, output="model.safetensors")
    head = "Centroid" if is_named_by_the_variable else "ERM-probe"
    fitted = fit_heads(
        input_dir="moved", output_dir="moved", backbones="Mine-half", algorithms=head, n_hparams=1
    )
    [folder] = fitted.new_heads
    record = json.loads((folder / "results.jsonl").read_text())
    assert record["args"]["algorithm"] == f"Mine-half+{head}"
    assert record["dare_inputs"]["code"] == job.last.inputs.code


def test_a_variants_name_belongs_to_what_it_fixes_now():
    probe = '\n[variants.Firm]\nalgorithm = "ERM-probe"\nhead_l2 = 1.0'
    keys = 'backbones = "Mine-half"'
    write_spec(keys=keys, tables=HALF + probe)
    launch()
    before = files_by_row()
    write_spec(keys=keys, tables=HALF + probe.replace("1.0", "2.0"))
    launch()
    assert changed_rows(before) == {"Mine-half+Firm"}
    assert rows() == {"Mine-half", "Mine-half+Firm"}

    write_spec(keys=keys, tables=HALF.replace("scale = 0.5", "lr = 0.01") + probe)
    with pytest.raises(
        UserError, match=r"(?s)\[variants.Mine-half\] has changed.*--redo Mine-half$"
    ):
        launch()
    launch(redo="Mine-half")
    assert [result.job.overrides.get("lr") for result in jobs_in(SWEEP)] == [0.01, 0.01]


def test_another_loader_trains_nothing_again_unasked_and_erm_takes_cheating_along():
    write_spec("ERM", keys="cheating = true")
    launch()
    every_job = {"ERM": 1, "cheating-full": 1}
    assert launch(redo="ERM", dry_run=True).backbones_to_train == every_job
    asked_for = {f"{CHEATING_FOLDER}/{job.folder.name}" for job in jobs_in(SWEEP / CHEATING_FOLDER)}
    assert len(stale._finished(Preflight(sweep=SWEEP, results=asked_for))) == 1
    write_spec("ERM", keys='cheating = true\nloader = "fast"')
    with pytest.raises(UserError, match=r'gained loader = "fast".*ERM \(1 job.*cheating-full \(1'):
        launch()
    found = launch(redo="ERM", dry_run=True)
    assert (found.backbones_to_train, found.refusal) == (every_job, "")


def test_a_plugin_that_is_named_as_a_file_gets_the_advice_for_that():
    write_spec("Mine")
    Path("spec.toml").write_text(Path("spec.toml").read_text().replace('"mine"', '"mine.py"'))
    with pytest.raises(UserError, match=r"\. Give the module's name, 'mine', with no .py"):
        launch()
