"""A dry run's estimate, against the files that the sweep then writes."""

import re

import numpy as np
import pytest

from dare_domainbed.heads import registry
from dare_domainbed.sweep.dry_run import Storage
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from support import data
from support.commands import cli
from support.planned import carry_out_in_this_process

pytestmark = [pytest.mark.domainbed, pytest.mark.slow]
SMALL = "output_dir = 'runs'\nn_trials = 1\nn_hparams = 2\ntest_envs = [0]\ncluster = 'local'\n"


def assert_estimated(folder, text, within=0.1):
    (spec := folder / "spec.toml").write_text(SMALL + text)
    estimate = Storage()
    for search in plan(read_spec(spec)).searches:
        estimate.add_source(*search)
    carry_out_in_this_process(spec)
    files = [*folder.glob("runs/[!_]*/*"), *folder.glob("runs/_dare/*/*.safetensors")]
    assert estimate.n_files == len(files)
    sizes = {file.stat().st_ino: file.stat().st_size for file in files}  # Links count once.
    assert estimate.n_bytes == pytest.approx(sum(sizes.values()), within)


@pytest.mark.parametrize("head", registry.head_specs())
def test_each_head_on_a_features_file(tmp_path, head):
    X, y, domain = data.domains(sizes=(90, 90, 90), width=96, n_classes=20)
    np.savez(tmp_path / "toy.npz", X=X.astype(np.float32), y=y, domain=domain)
    assert_estimated(tmp_path, f"features = ['toy.npz']\nalgorithms = ['{head}']")


@pytest.mark.parametrize("kept", ["true", "false"])
def test_heads_on_a_network(tmp_path, tiny_backbone, kept):
    data.image_folder(tmp_path / "images", classes="vwxyz", each=6)
    text = f"datasets = ['Own']\nalgorithms = ['ERM-probe']\nkeep_features = {kept}\n"
    text += f"backbone = '{tiny_backbone['timm_backbone']}'\nfine_tune = false\n"
    text += "folders.Own = 'images'\nhparams = { timm_input_size = 32, loader_workers = 0 }"
    assert_estimated(tmp_path, text, 0.25)  # At this size the paths' lengths matter.


def test_a_dry_run_needs_no_data_to_size_domainnet(tmp_path):
    text = "datasets = ['DomainNet']\nalgorithms = ['Adaptive-probe']\ndata_dir = 'absent'"
    (spec := tmp_path / "spec.toml").write_text(SMALL + text)
    printed = cli("launch", spec, "--dry_run").out
    # Two backbones, each with 586,575 rows of 2,048 features and one head.
    assert re.search(r"about 9\.9 GB in 12 files\. .*DomainNet will have no auroc", printed)
