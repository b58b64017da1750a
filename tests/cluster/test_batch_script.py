import re
from pathlib import Path

import pytest

from dare_domainbed.cluster.options import slurm_options
from dare_domainbed.cluster.slurm import batch_script
from dare_domainbed.errors import UserError


def script(n_tasks=3, **table):
    return batch_script(Path("/sweep"), slurm_options(table, "a test"), n_tasks)


def sent(text):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", text, re.MULTILINE))


def test_no_resource_is_asked_for_unasked():
    ours = {"array", "job-name", "nodes", "ntasks", "open-mode", "output", "requeue", "signal"}
    assert sent(script()).keys() == ours
    assert sent(script(requeue=False)).keys() == ours - {"requeue"} | {"no-requeue"}


@pytest.mark.parametrize(
    ("table", "asks"),
    [
        ({}, False),
        ({"gres": "gpu"}, True),
        ({"gres": "tmp:10,gpu:a100:10"}, True),
        ({"gres": "gpu:0"}, False),
        ({"gres": "gpufs:1"}, False),
        ({"gpus_per_node": "v100:1"}, True),
        ({"gpus": 0}, False),
    ],
)
def test_which_requests_are_for_a_gpu(table, asks):
    assert slurm_options(table, "a test").asks_for_gpu == asks


def test_every_option_passes_through():
    text = script(
        account="lab",
        time="1-00:00:00",
        constraint="a100|h100",
        exclusive=True,
        oversubscribe=False,
        max_concurrent=2,
        sbatch={"site-option": 7},
        setup=["module load cuda"],
        srun_args=["--cpu-bind=none"],
    )
    expected = {
        "account": "lab",
        "time": "1-00:00:00",
        "constraint": "'a100|h100'",
        "exclusive": "",
    }
    assert sent(text).items() >= {**expected, "site-option": "7", "array": "0-2%2"}.items()
    assert "oversubscribe" not in text
    assert re.search(r"^module load cuda\n(.*\n)*srun .*--cpu-bind=none", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"partiton": "gpu"}, "Did you mean 'partition'"),
        ({"timeout_min": 60}, "Did you mean 'time'"),
        ({"mem": 32}, 'Write "32G"'),
        ({"array": "0-3"}, "set by the launcher"),
        ({"partition": ""}, "partition is empty"),
        ({"ntasks": 4}, "must be 1"),
        ({"comment": "a\nrm -r x"}, "one line"),
        ({"runs_per_task": 0}, "runs_per_task"),
        ({"setup": "module load cuda"}, "Expected `array`"),
    ],
)
def test_a_mistaken_option_is_named(table, said):
    with pytest.raises(UserError, match=re.escape(said)):
        script(**table)


@pytest.mark.parametrize("name", ["100%j", "back\\slash"])
def test_a_folder_that_slurm_cannot_log_to_is_refused(name):
    with pytest.raises(UserError, match="Choose another output_dir"):
        batch_script(Path(name), slurm_options({}, "a test"), 1)
