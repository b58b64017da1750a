"""Which step a sweep's heads stand on, in new folders and in those that have jobs already."""

import json
import shutil
from types import SimpleNamespace

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from dare_domainbed import fit_heads, launch
from dare_domainbed.cluster.ledger import Context, Ledger
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.results import jobs_in
from dare_domainbed.sweep import backbone_step
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from support import stock
from support.commands import cli, refusal, snapshot
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
STEPS = 13
SPEC = f"""datasets = ["DebugDigits"]
output_dir = "runs"
test_envs = [1]
n_trials = 1
n_hparams = 1
steps = {STEPS}
checkpoint_freq = 4
cluster = "local"
hparams = {{ lr = 0.003, batch_size = 8, loader_workers = 0 }}
"""


def write(folder, algorithms=("ERM", "DARE"), more=""):
    (folder / "spec.toml").write_text(f"{SPEC}algorithms = {list(algorithms)}\n{more}")
    return folder / "spec.toml"


def wrapper_options(spec):
    """Give each training job's options. The stock script has none."""
    options = []
    for run in plan(read_spec(spec)).runs:
        module, after = run.stages[0].argv[3:5]
        options.append(after if module.endswith("wrapper") else "")
    return options


def steps_of_heads(sweep):
    return sorted(head.last.source.weights for head in jobs_in(sweep) if head.last.source)


@pytest.fixture(scope="module", autouse=True)
def _spoil_the_last_step():
    """Negate the classifier as training ends, so that an earlier step is selected."""

    def spoil(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][-2]
        if optimizer.state[weight]["step"] == STEPS:
            weight.data.neg_()

    with register_optimizer_step_post_hook(spoil):
        yield


@pytest.fixture(scope="module")
def _trained_without_heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("erm")
    launch_in_this_process(write(folder, ["ERM"]))
    return folder / "runs"


@pytest.fixture
def sweep(_trained_without_heads, tmp_path):
    return shutil.copytree(_trained_without_heads, tmp_path / "runs")


def as_an_earlier_release_left_it(sweep):
    (sweep / "_dare/backbone_step.json").unlink()
    for file in sweep.glob("*/model_step*.pkl"):
        file.unlink()


def test_heads_that_are_asked_for_later_stand_on_the_selected_step(sweep, tmp_path):
    [erm] = jobs_in(sweep)
    before = snapshot(erm.folder)
    launch_in_this_process(write(tmp_path))
    [head] = [result for result in jobs_in(sweep) if result.last.source]
    assert head.last.source.step == checkpoint_files.selected(erm.records).step < STEPS - 1
    assert snapshot(erm.folder) == before


def test_a_folder_with_jobs_and_no_record_goes_on_with_the_last_step(sweep, tmp_path):
    as_an_earlier_release_left_it(sweep)
    [erm] = jobs_in(sweep)
    before = snapshot(erm.folder)
    launch_in_this_process(write(tmp_path))
    assert steps_of_heads(sweep) == ["last"]
    assert snapshot(erm.folder) == before
    assert launch(tmp_path / "spec.toml").n_started == 0


@pytest.mark.parametrize(
    ("more", "new", "old"),
    [
        ("", ["selected,resume", "selected,resume", "resume"], ["resume"] * 3),
        (
            "backbone_step = 'last'",
            ["selected,resume", "selected,resume", "resume"],
            ["resume"] * 3,
        ),
        (
            "backbone_step = 'selected'",
            ["selected,resume", "selected,resume", "resume"],
            ["selected,resume", "resume", "resume"],
        ),
    ],
)
def test_jobs_that_were_queued_with_no_record_keep_the_options_that_their_saves_state(
    tmp_path, more, new, old
):
    spec = write(tmp_path, ["ERM", "CORAL", "DARE"], f"resume = true\ncheating = true\n{more}")
    assert wrapper_options(spec) == new
    queued = plan(read_spec(spec)).runs
    Ledger(tmp_path / "runs").new_submission("slurm", [queued], Context("/", {}))
    assert wrapper_options(spec) == old


def test_the_first_launch_decides_for_a_spec_that_names_no_step(tmp_path):
    assert launch(write(tmp_path), dry_run=True).backbone_step == "selected"
    launch_in_this_process(write(tmp_path, more="backbone_step = 'last'"))
    again = launch(write(tmp_path), dry_run=True)
    assert (again.backbone_step, again.n_done) == ("last", 1)


def test_a_refused_launch_records_no_choice(tmp_path):
    spec = write(tmp_path, more="backbone_step = 'last'")
    spec.write_text(spec.read_text().replace("DebugDigits", "PACS"))
    assert "PACS" in refusal("launch", spec, "--data_dir", tmp_path / "absent")
    assert launch(write(tmp_path), dry_run=True).backbone_step == "selected"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{", "is damaged"),
        ("[]", "is damaged"),
        (json.dumps({"format": 1, "backbone_step": "best", "keeps_selected": True}), "is damaged"),
        (json.dumps({"format": 2}), "newer"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(sweep, tmp_path, content, said):
    (sweep / "_dare/backbone_step.json").write_text(content)
    assert said in refusal("launch", write(tmp_path), "--dry_run")


def test_a_fork_that_writes_no_checkpoints_runs_its_own_script(tmp_path, monkeypatch):
    script = (checkout.root() / "domainbed/scripts/train.py").read_text()
    fork = tmp_path / "fork/domainbed/scripts/train.py"
    fork.parent.mkdir(parents=True)
    fork.write_text(script.replace("save_model_every_checkpoint", "keep_all"))
    monkeypatch.setattr(backbone_step, "checkout", SimpleNamespace(root=lambda: tmp_path / "fork"))
    with pytest.warns(UserWarning, match="fitted on the last step"):
        assert wrapper_options(write(tmp_path)) == [""]
    stated = write(tmp_path, more="backbone_step = 'selected'")
    assert "Remove backbone_step" in refusal("launch", stated)


def test_fit_heads_takes_the_selected_step_only_where_every_job_kept_it(sweep, tmp_path):
    options = {"input_dir": sweep, "algorithms": "ERM-probe", "n_hparams": 1}
    fit_heads(output_dir=tmp_path / "kept", **options)
    assert steps_of_heads(tmp_path / "kept") == ["selected"]
    stock.train(sweep / "stock", steps=STEPS, checkpoint_freq=4, test_envs=[2])
    fit_heads(output_dir=tmp_path / "mixed", **options)
    assert steps_of_heads(tmp_path / "mixed") == ["last", "last"]
    with pytest.raises(UserError, match="for its selected weights"):
        fit_heads(output_dir=tmp_path / "kept", **options)
    assert steps_of_heads(tmp_path / "kept") == ["selected"]


def test_fit_heads_adds_no_second_row_to_heads_on_the_last_step(sweep, tmp_path):
    command = ["fit-heads", "--input_dir", sweep, "--output_dir", tmp_path / "heads"]
    command += ["--algorithms", "ERM-probe", "--n_hparams"]
    cli(*command, 1, "--backbone_step", "last")
    assert "pass --backbone_step selected" in cli(*command, 2).err
    assert steps_of_heads(tmp_path / "heads") == ["last", "last"]
