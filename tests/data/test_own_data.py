import json
import shutil
import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from dare_domainbed.data import image_folders
from dare_domainbed.data.images import as_rgb, open_rgb
from dare_domainbed.host import job_data
from support import data, stock
from support.commands import cli, leaderboard, python, records
from support.planned import carry_out_in_this_process

pytestmark = pytest.mark.domainbed
DOMAINS, CLASSES = ["by day", "nuit étoilée"], ["Kätzchen", "big dog"]


def _transparent(grey):
    """Hide black under the white pixels, as drawing programs do."""
    pixels = np.asarray(grey)
    layers = [np.where(pixels == 255, 0, pixels), np.where(pixels == 255, 0, 255)]
    return Image.fromarray(np.stack(layers, 2).astype(np.uint8)).convert("RGBA")


def make_messy(root, elsewhere):
    formats = [
        (".PNG", lambda grey: grey),
        (".png", lambda grey: grey.convert("P")),
        (".TIF", lambda grey: grey.convert("CMYK")),
        (".png", _transparent),
        (".png", lambda grey: Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)),
    ]
    for number, path in enumerate(sorted(root.glob("*/*/*"))):
        suffix, change = formats[number % len(formats)]
        grey = open_rgb(path).convert("L")
        path.unlink()
        change(grey).save(path.with_suffix(suffix))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    for folder in [root, *root.glob("*/"), *root.glob("*/*/")]:
        (folder / ".DS_Store").write_bytes(b"\0")
        (folder / "notes.txt").write_text("notes")
        for clutter in ("__MACOSX", ".ipynb_checkpoints"):
            (folder / clutter / "inner").mkdir(parents=True)
            (folder / clutter / "inner" / "0.png").write_bytes(b"\0")
    linked = root / DOMAINS[0] / CLASSES[0]
    shutil.move(linked, elsewhere)
    linked.symlink_to(elsewhere)
    (root / DOMAINS[1] / CLASSES[1] / "loop").symlink_to(root / DOMAINS[1] / CLASSES[1])


@pytest.mark.slow
def test_a_messy_folder_gives_the_clean_ones_numbers_through_every_command(tmp_path, tiny_backbone):
    hparams = "".join(f"{key} = {value!r}\n" for key, value in tiny_backbone.items())
    outcomes, file_hashes = [], set()
    for name in ("clean", "messy"):
        root = data.image_folder(tmp_path / name / "my images", DOMAINS, CLASSES, each=12)
        if name == "messy":
            make_messy(root, tmp_path / "elsewhere")
        (tmp_path / name / "spec.toml").write_text(
            'datasets = ["Pets"]\nalgorithms = ["DARE"]\noutput_dir = "out"\ncluster = "local"\n'
            "n_trials = 1\nn_hparams = 2\nbackbone_draws = 1\nsteps = 4\n"
            f'[folders]\nPets = "my images"\n[local]\nworkers = 2\n[hparams]\n{hparams}'
        )
        sweep = tmp_path / name / "out"
        diagnose = ["diagnose", "--input_dir", sweep, "--format", "csv", "--n_hparams", 2]
        if name == "clean":
            carry_out_in_this_process(tmp_path / name / "spec.toml")
            diagnosis = cli(*diagnose)
        else:
            cli("launch", tmp_path / name / "spec.toml")
            diagnosis = python("-m", "dare_domainbed", *diagnose)
        board, jobs = leaderboard(sweep), records(sweep)
        heads = [line for lines in jobs.values() for line in lines if "source" in line]
        file_hashes.update(line["source"].pop("data") for line in heads)
        for line in (line for lines in jobs.values() for line in lines):
            for holder in (line, line["args"]):  # These say which files were read.
                holder.get("dare_inputs", {}).update(data="", folder="")
        jobs = {json.dumps(lines[0]["args"], sort_keys=True): lines for lines in jobs.values()}
        outcomes.append((jobs, board, diagnosis.out))
    assert outcomes[0] == outcomes[1]
    assert len(file_hashes) == 2  # The same pixels, in other bytes.
    assert board.keys() == {(a, env) for a in ("ERM", "DARE") for env in [*DOMAINS, "Avg"]}
    assert f"Pets,{DOMAINS[1]},DARE (pretrained)," in diagnosis.out


def own_dataset(name, root, hparams, augment=False):
    image_folders.declare({name: root})
    return job_data.DatasetSpec(name, hparams, None, test_envs=[1]).build(augment)


def test_an_own_folder_is_read_as_domainbed_reads_its_own(tmp_path, tiny_backbone):
    image_folders.declare({"SameAsPacs": data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS)})
    own_dataset("SameAsPacs", tmp_path / "PACS", tiny_backbone)
    lasts = []
    for name in ("PACS", "SameAsPacs"):
        job = stock.train(tmp_path / "jobs" / name, "CORAL", name, tiny_backbone, data_dir=tmp_path)
        lasts.append(
            {
                k: v
                for k, v in job["results"].items()
                if k not in ("args", "step_time", "data_wait_share")
            }
        )
    assert lasts[0] == lasts[1]
    printed = stock.script("collect_results", "--input_dir", tmp_path / "jobs")[1]
    assert "art_painting" in printed.split("Dataset: SameAsPacs")[1].splitlines()[1]


def test_a_class_that_one_domain_lacks_shifts_no_label(tmp_path, tiny_backbone):
    data.image_folder(tmp_path, ["a"], ["ant", "bee", "cow"])
    data.image_folder(tmp_path, ["b"], ["cow"], seed=1)
    dataset = own_dataset("Lacking", tmp_path, tiny_backbone)
    assert dataset.num_classes == 3
    assert {label for _, label in dataset[1].samples} == {2}


@pytest.mark.parametrize("other", ["kätzchen", unicodedata.normalize("NFD", "Kätzchen")])
def test_class_names_that_only_look_alike_are_named(tmp_path, tiny_backbone, other):
    data.image_folder(tmp_path, ["a"], ["dog", "Kätzchen"])
    data.image_folder(tmp_path, ["b"], ["dog", other])
    with pytest.raises(ValueError, match=r"'K\\xe4tzchen' \(in a\) and .*tzchen' \(in b\)"):
        own_dataset(f"Alike{len(other)}", tmp_path, tiny_backbone)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_once(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"photo{suffix}"
    exif[0x0112] = orientation
    pixels = np.random.RandomState(0).randint(256, size=(2, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(as_rgb(open_rgb(path)), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("turn", [(3, 1, b"\6"), (1, 1, b"\6"), (2, 2, b"6")])
def test_tags_of_the_wrong_type_do_not_stop_that(tmp_path, turn):
    tags = struct.pack("<HHI4s", 0x112, *turn) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.new("RGB", (4, 2)).save(tmp_path / "photo.jpg", exif=exif)
    assert open_rgb(tmp_path / "photo.jpg").size == (2, 4)
