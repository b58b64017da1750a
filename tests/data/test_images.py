import multiprocessing

import numpy as np
import pytest
from PIL import Image, ImageFile
from torch import nn
from torchvision import datasets, transforms

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.data import image_folders
from dare_domainbed.data.images import open_rgb
from dare_domainbed.errors import UserError
from dare_domainbed.networks.extraction import extract
from support import data

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


@pytest.mark.parametrize(
    "values", [(RAMP * 65_535).astype("u2"), RAMP.astype("f4"), (RAMP * 255).astype("f4")]
)
def test_deep_images_over_their_whole_range_keep_their_shades(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "scan.tif")
    np.testing.assert_allclose(
        np.asarray(open_rgb(tmp_path / "scan.tif"))[..., 0], RAMP * 255, atol=1.1
    )


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 4095).astype("u2"),
        (RAMP * 1e6).astype("i4"),
        (RAMP * 4000 - 1000).astype("f4"),
        (RAMP * 3).astype("f4"),
        (RAMP * 0.01).astype("f4"),
        (RAMP * np.nan).astype("f4"),
    ],
)
def test_images_that_would_turn_flat_are_refused_by_name(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "scan.tif")
    with pytest.raises(UserError, match=r"scan\.tif has values from"):
        open_rgb(tmp_path / "scan.tif")


def test_a_dark_image_among_bright_ones_is_merely_dark(tmp_path):
    for name, peak in [("dark", 4095), ("bright", 65_535)]:
        Image.fromarray((RAMP * peak).astype("u2")).save(tmp_path / f"{name}.png")
    with pytest.warns(UserWarning, match=r"dark\.png .* taken to be dark"):
        assert np.asarray(open_rgb(tmp_path / "dark.png")).max() == 15


def test_a_bright_image_of_another_mode_vouches_for_nothing(tmp_path):
    Image.fromarray(RAMP.astype("f4")).save(tmp_path / "float.tif")
    Image.fromarray((RAMP * 4095).astype("u2")).save(tmp_path / "scan.tif")
    with pytest.raises(UserError, match=r"scan\.tif has values from"):
        open_rgb(tmp_path / "scan.tif")


@pytest.mark.domainbed
def test_a_dataset_of_them_is_refused_before_any_job(tmp_path):
    root = data.image_folder(tmp_path)
    Image.fromarray((RAMP * 4095).astype("u2")).save(root / "a" / "cat" / "0.png")
    image_folders.declare({"Scans": root})
    with pytest.raises(UserError, match=r"0\.png has values from 0 to 4095"):
        require_data("Scans", None)


@pytest.mark.slow
def test_a_truncated_image_loads_alike_in_a_spawned_worker(tmp_path, monkeypatch):
    file = data.image_folder(tmp_path, "a", ["cat"], each=1) / "a" / "cat" / "0.png"
    file.write_bytes(file.read_bytes()[:300])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # As DomainBed sets it.
    envs = {0: datasets.ImageFolder(tmp_path / "a", transforms.ToTensor())}
    here, before = extract(nn.Flatten(), envs, workers=0), multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        np.testing.assert_array_equal(extract(nn.Flatten(), envs, workers=1).X, here.X)
    finally:
        multiprocessing.set_start_method(before, force=True)
