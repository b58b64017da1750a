"""A sweep with the fast loader, on a Slurm whose node dies under one of its jobs."""

import json
import os
import re

import pytest
import torch

from dare_domainbed.host import checkout
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.patching import swapped
from support import data, stock
from support.commands import cli, wait_for
from support.slurm_nodes import SlurmNodes, why_no_nodes

pytestmark = [pytest.mark.domainbed, pytest.mark.slurm]


@pytest.fixture
def cluster():
    reason = why_no_nodes()
    if reason:
        (pytest.fail if os.environ.get("DARE_TEST_NO_SKIPS") else pytest.skip)(reason)
    with SlurmNodes(3) as cluster, cluster.in_use():
        yield cluster


def test_a_job_whose_node_dies_ends_on_another_with_each_step_recorded_once(cluster, tmp_path):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=4)
    hparams = data.tiny_backbone(tmp_path)
    del hparams["loader_workers"]
    spec, sweep = tmp_path / "spec.toml", tmp_path / "sweep"
    spec.write_text(
        'datasets = ["PACS"]\nalgorithms = ["ERM"]\nn_trials = 1\nn_hparams = 1\n'
        'test_envs = [0, 1]\nsteps = 25\ncheckpoint_freq = 8\nresume = true\nloader = "fast"\n'
        + "".join(f"hparams.{key} = {json.dumps(value)}\n" for key, value in hparams.items())
    )
    # With this plugin, the job that holds out env 0 logs its steps, and waits at step 20.
    environment = {**checkout.worker_environment(), "DARE_DOMAINBED_PLUGINS": "interruptions"}
    environment["PYTHONPATH"] += os.pathsep + os.path.dirname(data.__file__)
    with swapped(checkout, "worker_environment", environment.copy):
        launched = cli("launch", spec, "--output_dir", sweep, "--data_dir", tmp_path)
    assert "2 run(s) launched" in launched.out
    job = wait_for(lambda: list(sweep.glob("*/training")), 250)[0].parent
    [log] = (sweep / "_dare" / "cluster").rglob(f"{job.name}.log")

    def nodes_of_attempts():
        return re.findall(r"^--- .* on (\w+)$", log.read_text(), re.MULTILINE)

    cluster.stop(nodes_of_attempts()[0])
    # The dead node still has the job's lease. Ageing it saves this test a wait of 90 s.
    [holder] = log.with_suffix(".lock.holder").iterdir()
    holder.write_text("1.0")
    cluster.drain()

    dead, other = nodes_of_attempts()
    assert dead != other
    assert cluster.states()[dead].startswith("down")
    assert "2 done" in cli("status", sweep).out
    assert list(map(int, (job / "steps").read_text().split())) == [*range(21), *range(17, 25)]
    records = list(map(json.loads, (job / "results.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records] == [0, 8, 16, 24]
    assert {record["args"]["loader"] for record in records} == {"fast"}

    flags = {key: records[0]["args"][key] for key in ("seed", "steps", "data_dir")}
    stock.train(tmp_path / "calm", "ERM", "PACS", {**hparams, "loader": "fast"}, **flags)
    weights = [load_checkpoint(at / "model.pkl")["model_dict"] for at in (job, tmp_path / "calm")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
