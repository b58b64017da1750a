import os

import numpy as np
import pytest
import torch

from dare_domainbed import leaderboard, load_model
from dare_domainbed.data.splits import split_domains
from dare_domainbed.store.results import read_finished
from support import data, stock
from support.commands import cli, python, refusal

pytestmark = pytest.mark.domainbed


def accuracy_on_first_domain(model, images, labels):
    right = model(images).argmax(1).numpy() == np.asarray(labels)
    return right[split_domains(np.zeros(len(right)), trial=0)[0].in_rows].mean()


@pytest.mark.filterwarnings("ignore:.*will understate")
@pytest.mark.parametrize("route", ["stock", "shared", "pretrained"])
def test_an_export_classifies_image_files_as_its_job_did(tmp_path, tiny_backbone, route):
    root = data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, ["ant", "bee", "cow"], each=10)
    job, heads = tmp_path / "jobs" / "job", tmp_path / "heads"
    fit = ["fit-heads", "--output_dir", heads, "--n_hparams", 1, "--algorithms", "DARE"]
    if route == "pretrained":
        source = ["--pretrained", tiny_backbone["timm_backbone"], "--datasets", "PACS"]
        cli(
            *fit,
            *source,
            "--data_dir",
            tmp_path,
            "--n_trials",
            1,
            "--hparams",
            '{"timm_input_size": 32}',
        )
    else:
        stock.train(
            job, "DARE" if route == "stock" else "ERM", "PACS", tiny_backbone, data_dir=tmp_path
        )
    if route == "shared":
        cli(*fit, "--input_dir", job.parent)
    if route != "stock":
        job = next(
            p.parent for p in heads.glob("*/done") if read_finished(p.parent).job.test_envs == (0,)
        )
    last = ["--checkpoint", job / "model.pkl"] if route == "stock" else []
    cli("export", job, *last, "--output", tmp_path / "model.safetensors")
    assert "will not be overwritten" in refusal(
        "export", job, "--output", tmp_path / "model.safetensors"
    )

    model = load_model(tmp_path / "model.safetensors")
    files = sorted((root / "art_painting").glob("*/*"))
    images = torch.stack([model.preprocess(file) for file in files])
    labels = [model.classes.index(file.parent.name) for file in files]
    assert (
        accuracy_on_first_domain(model, images, labels)
        == read_finished(job).last.accuracy(0, "in")
        > 0.5
    )


@pytest.mark.parametrize("dataset", ["DebugDigits", "RotatedMNIST"])
@pytest.mark.slow
def test_small_networks_export_and_load_without_domainbed(tmp_path, dataset):
    small = {"loader_workers": 0, "batch_size": 4}
    data_dir = data.mnist_files(tmp_path / "data", 60)
    job = stock.train(tmp_path / "job", "DARE", dataset, small, data_dir=data_dir)
    last = ["--checkpoint", tmp_path / "job" / "model.pkl"]
    cli("export", tmp_path / "job", *last, "--output", tmp_path / "model.safetensors")
    images = job["dataset"][0].tensors[0]
    expected = job["algorithm"].eval().predict(images)
    torch.testing.assert_close(load_model(tmp_path / "model.safetensors")(images), expected)
    if dataset == "RotatedMNIST":
        os.environ["DOMAINBED_DIR"] = str(tmp_path)
        program = "import sys, dare_domainbed as d; d.load_model('model.safetensors'); "
        program += "print(*sys.modules)"
        assert "domainbed" not in python("-c", program, cwd=tmp_path).out.split()


def test_a_file_that_is_no_export_is_refused(tmp_path, tiny_backbone):
    with pytest.raises(ValueError, match="is no exported model"):
        load_model(tiny_backbone["timm_backbone"].partition("=")[2])
    assert "no finished job" in refusal("export", tmp_path, "--output", tmp_path / "x.safetensors")


def test_a_cell_is_exported_by_its_names(tmp_path, digits_sweep):
    heads, cell = tmp_path / "heads", ["--algorithm", "ERM-probe", "--test_env"]
    cli(
        "fit-heads",
        "--input_dir",
        digits_sweep,
        "--algorithms",
        "ERM-probe",
        "--n_hparams",
        3,
        "--output_dir",
        heads,
    )
    row = leaderboard(heads, selection="oracle", show_hparams=True)[1]
    cli(
        "export", heads, *cell, row["test_env"], "--selection", "oracle", "--output", tmp_path / "a"
    )
    cli("export", row["selected"][0]["folder"], "--output", tmp_path / "b")
    by_name, by_folder = (load_model(tmp_path / name).state_dict() for name in "ab")
    torch.testing.assert_close(by_name, by_folder)
    for flags, said in [
        ([], "add --algorithm and --test_env"),
        (cell[:2], "give both"),
        ([*cell, "nowhere"], "Unknown test env"),
        ([*cell, 0, "--trial", 5], "has the trials"),
        (["--algorithm", "probe", "--test_env", 0], "Did you mean 'ERM-probe'"),
    ]:
        assert said in refusal("export", heads, *flags, "--output", tmp_path / "c")
