import os
import shutil

import pytest

from dare_domainbed.checks import machine
from dare_domainbed.data import image_folders
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.host import checkout
from support import data
from support.commands import cli, python, refusal

pytestmark = pytest.mark.domainbed
REGISTRATION = machine.registration


@pytest.fixture(autouse=True)
def _no_fresh_process(monkeypatch):
    """It takes seconds, so only the tests that are about it start one."""
    monkeypatch.setattr(machine, "registration", lambda *_, **__: [])


@pytest.fixture
def pacs(tmp_path):
    return data.image_folder(tmp_path / "data" / "PACS", data.PACS_DOMAINS)


def doctor(*flags, status=0):
    return cli("doctor", *flags, status=status).out


@pytest.mark.slow
def test_a_healthy_set_up_yields_no_finding(tmp_path, tiny_backbone):
    data.image_folder(tmp_path / "images")
    (tmp_path / "spec.toml").write_text(
        'datasets = ["Mine", "DebugDigits"]\nalgorithms = ["DARE"]\ncluster = "local"\n'
        f'backbone = "{tiny_backbone["timm_backbone"]}"\n[folders]\nMine = "images"\n'
    )
    report = python("-m", "dare_domainbed", "doctor", tmp_path / "spec.toml", "--read_images")
    assert report.out.endswith("No errors, and 0 warning(s).\n")
    rows = [line.split() for line in report.out.splitlines()]
    assert ["cat", "6", "6", "6", "18"] in rows
    assert ["all", "450", "449", "449", "449", "1797"] in rows
    for fact in (str(checkout.root()), "registered in a fresh process", "torch 2.", "GPU:"):
        assert fact in report.out


def _nest(root, *inner):
    root.rename(root.with_name("aside"))
    root.joinpath(*inner).parent.mkdir(parents=True)
    root.with_name("aside").rename(root.joinpath(*inner))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda root: root.rename(root.with_name("pacs")), "Rename"),
        (lambda root: _nest(root.parent, "downloads"), "one level down"),
        (lambda root: _nest(root, "kfold"), "holds only the folder kfold"),
        (lambda root: _nest(root / "photo", "full"), "extra level between domains and classes"),
        (lambda root: (root / "__MACOSX").mkdir(), "would take __MACOSX"),
        (lambda root: (root / "splits").mkdir(), "each of the 5 folders"),
        (lambda root: shutil.rmtree(root / "photo"), "each of the 3 folders"),
        (lambda root: (root / "photo/.ipynb_checkpoints").mkdir(), "photo/.ipynb_checkpoints"),
        (lambda root: (root / "photo/cat/._0.png").touch(), "photo/cat/._0.png"),
        (lambda root: (root / "photo/old").mkdir(), "no images of old"),
        (lambda root: shutil.rmtree(root / "sketch/cat"), "sketch has no images of cat"),
        (lambda root: (root / "photo/cat").rename(root / "photo/Cat"), "'Cat' (in photo)"),
        (lambda root: [p.unlink() for p in root.glob("photo/*/[1-5].png")], "too few to hold out"),
        (lambda root: (root / "photo/cat/9.png").symlink_to("gone"), "link to nothing"),
        (lambda root: (root / "photo/cat/0.png").write_bytes(b"<html>"), "0.png cannot be read"),
    ],
)
def test_each_fault_in_a_folder_is_an_error(pacs, spoil, said):
    flags = ["--data_dir", pacs.parent, "--datasets", "PACS", "--read_images"]
    spoil(pacs)
    assert said in doctor(*flags, status=2)


@pytest.mark.parametrize(("level", "status"), [(["train", "test"], 2), (["2023", "2024"], 0)])
def test_a_level_above_the_domains(tmp_path, level, status):
    for seed, name in enumerate(level):
        data.image_folder(tmp_path / name, seed=seed)
    image_folders.declare({"Mine": tmp_path})
    assert "layout must be domain/class/image" in doctor(status=status)


def test_a_data_dir_that_is_too_deep_or_empty(pacs, tmp_path):
    assert f"the folder above it, {pacs.parent}," in doctor(
        "--data_dir", pacs, "--datasets", "PACS", status=2
    )
    assert "holds none of the folders" in refusal("doctor", "--data_dir", tmp_path)
    assert "needs a data_dir" in doctor("--datasets", "PACS", status=2)
    assert "every job would download it" in doctor(
        "--data_dir", tmp_path, "--datasets", "RotatedMNIST", status=2
    )
    assert "no folder fmow_v" in doctor("--data_dir", tmp_path, "--datasets", "WILDSFMoW", status=2)


def test_warnings_do_not_fail_it(pacs):
    (pacs / "art_painting").rename(pacs / "b_art")
    file = pacs / "photo/cat/0.png"
    file.write_bytes(file.read_bytes()[:200])
    image_folders.declare({"Mine": data.image_folder(pacs.parent / "mine")})
    shutil.rmtree(pacs.parent / "mine/a/cat")
    report = doctor("--data_dir", pacs.parent, "--read_images")
    assert "48 images in 2 classes here, but 9,991 in 7" in report
    assert "do not match DomainBed's names A, C, P, S" in report
    assert "is cut short" in report
    assert "a has no images of cat. Check that it is meant" in report


@pytest.mark.parametrize(("total", "said"), [(24_330, ["today's download"]), (24_788, [])])
def test_terra_incognitas_two_sizes(tmp_path, total, said):
    images = {
        domain: {name: [str(tmp_path / domain / name / "0.jpg")] for name in "0123456789"}
        for domain in ("location_100", "location_38", "location_43", "location_46")
    }
    images["location_46"]["0"] *= total - 39
    listing = image_folders.Listing(tmp_path, images)
    findings = faults_of(
        "TerraIncognita", listing, own=False, domains=["L100", "L38", "L43", "L46"]
    )
    assert len(findings) == len(said)
    assert all(text in finding.text for text, finding in zip(said, findings, strict=True))


def test_mnist_is_counted(tmp_path):
    report = doctor("--data_dir", data.mnist_files(tmp_path, 60))
    assert ["all", *["20"] * 6, "120"] in [line.split() for line in report.splitlines()]


def test_weights_that_are_missing_or_do_not_fit(tiny_backbone):
    assert "are not cached" in doctor("--backbone", "test_vit.r160_in1k")
    wrong = tiny_backbone["timm_backbone"].replace("test_resnet", "resnet18")
    assert "does not fit resnet18" in doctor("--backbone", wrong, status=2)


@pytest.mark.pacs
def test_fetched_weights_count_as_cached():
    report = doctor("--backbone", "resnet18.a1_in1k", "--fetch_weights")
    assert "resnet18.a1_in1k are on this machine" in report


@pytest.mark.slow
def test_a_plugin_that_is_switched_off(monkeypatch):
    monkeypatch.setattr(machine, "registration", REGISTRATION)
    os.environ["DARE_DOMAINBED_AUTOLOAD"] = "0"
    assert "Unset DARE_DOMAINBED_AUTOLOAD" in doctor(status=2)


def test_launch_checks_first_and_never_falls_back_to_this_machine(pacs, tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text(
        'datasets = ["PACS"]\nalgorithms = ["DARE"]\ndata_dir = "data"\noutput_dir = "o"'
    )
    shutil.rmtree(pacs / "sketch/cat")
    assert "would shift its labels" in refusal("launch", spec, "--cluster", "local")
    os.environ["PATH"] = ""
    assert "pass --cluster local" in refusal("launch", spec)
    assert "not on this machine's PATH" in doctor(spec, status=2)
    assert [path.name for path in (tmp_path / "o").iterdir()] == ["_dare"]
