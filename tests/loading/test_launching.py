"""`loader` in a spec and in the stock launcher's file, and what is then shown of it."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from dare_domainbed.cluster import local
from dare_domainbed.loading.budget import LOCAL_JOBS_VARIABLE
from dare_domainbed.sweep import stock_launcher
from dare_domainbed.sweep.launcher import Launcher
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from support import data
from support.commands import REPOSITORY, cli, refusal, table
from support.fake_sweeps import write_row
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
FAST = json.dumps({"loader": "fast"})


@pytest.fixture
def spec(tmp_path, tiny_backbone, monkeypatch):
    """Give a function that writes a spec of one job and one head, with a further line."""
    monkeypatch.chdir(tmp_path)
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=4)

    def write(line):
        lines = [f"hparams.{key} = {json.dumps(value)}" for key, value in tiny_backbone.items()]
        Path("spec.toml").write_text(
            'datasets = ["PACS"]\nalgorithms = ["ERM", "ERM-probe"]\nn_trials = 1\nn_hparams = 1\n'
            'test_envs = [0]\nsteps = 3\ndata_dir = "."\noutput_dir = "runs"\n'
            + "\n".join([line, *lines])
        )
        return Path("spec.toml")

    return write


def test_only_the_fast_loader_changes_a_jobs_name(spec):
    lines = "", 'loader = "stock"', 'loader = "fast"'
    unstated, stock, fast = ([run.name for run in plan(read_spec(spec(x))).runs] for x in lines)
    assert unstated == stock != fast
    assert "Did you mean 'fast'" in refusal("launch", spec('loader = "fats"'), "--dry_run")


def test_a_launch_trains_with_it_and_status_shows_the_wait(spec):
    launch_in_this_process(spec('loader = "fast"'))
    files = list(Path("runs").glob("*/results.jsonl"))
    lasts = [json.loads(file.read_text().splitlines()[-1]) for file in files]
    [training] = [record for record in lasts if "source" not in record]
    assert training["args"]["loader"] == "fast"
    assert [record["hparams"]["loader"] for record in lasts] == ["fast", "fast"]
    assert f"{training['data_wait_share']:.0%}" in cli("status", "runs").out


def test_a_launch_without_opencv_queues_nothing(spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "dare-domainbed[fast]" in refusal(
        "launch", spec('loader = "fast"'), "--cluster", "local"
    )
    assert not list(Path().glob("runs/[!_]*"))


def test_the_stock_launcher_adds_it_to_each_jobs_hparams(tmp_path, monkeypatch):
    class Caught(Exception):
        pass

    def launch(launcher, runs):
        raise Caught(launcher.preflight.overrides, runs)

    (tmp_path / "slurm.toml").write_text('loader = "fast"\n[slurm]\npartition = "main"')
    os.environ["DARE_SLURM_CONFIG"] = str(tmp_path / "slurm.toml")
    monkeypatch.setattr(Launcher, "launch", launch)
    command = f"python -m domainbed.scripts.train --dataset Debug28 --output_dir {tmp_path}/s/job"
    with pytest.raises(Caught) as caught:
        stock_launcher.launch([command + " --hparams '{\"lr\": 0.5}'"])
    overrides, [run] = caught.value.args
    words = shlex.split(run.stages[0].argv[-1])
    last_hparams = words[len(words) - words[::-1].index("--hparams")]
    assert json.loads(last_hparams) == overrides == {"lr": 0.5, "loader": "fast"}


def test_local_jobs_are_told_how_many_they_are():
    environments = local.worker_environments(3, on_cpu=True)
    assert [variables[LOCAL_JOBS_VARIABLE] for variables in environments] == ["3"] * 3


@pytest.mark.parametrize("name", ["pacs", "paper", "domainbed_full"])
def test_the_slurm_specs_use_it_with_a_pool_of_the_default_size(name):
    text = (REPOSITORY / "sweeps" / f"{name}.toml").read_text()
    assert 'loader = "fast"' in text
    assert "loader_workers" not in text


def test_a_row_never_mixes_the_loaders(tmp_path):
    write_row(tmp_path, "ERM", 0.5)
    write_row(tmp_path, "ERM", 0.7, trial=1, hparams=FAST, loader="fast")
    write_row(tmp_path, "ERM", 0.5, trial=2, hparams=FAST, loader="stock")  # It kept stock's.
    rows = table("collect", "--input_dir", tmp_path, "--selection", "train_domain")
    means = {row["algorithm"]: float(row["mean"]) for row in rows if row["test_env"] == "Avg"}
    assert means == pytest.approx({"ERM": 50, "ERM (loader=fast)": 70})


def test_a_table_that_mixes_the_loaders_says_so(tmp_path):
    write_row(tmp_path, "ERM", 0.5)
    write_row(tmp_path, "CORAL", 0.7, hparams=FAST, loader="fast")
    warnings = cli("collect", "--input_dir", tmp_path).err
    assert "loader" in warnings
