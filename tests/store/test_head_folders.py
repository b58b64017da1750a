"""A stored head gives back what was written, or is refused by name."""

import numpy as np
import pytest
import safetensors.numpy

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.store import head_folders
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Provenance, Record

WEIGHT = np.arange(6, dtype=np.float32).reshape(3, 2).T
PREDICTIONS = {"env0_in": np.arange(4, dtype=np.float32), "flag": np.array(True)}
READERS = {
    head_folders.HEAD_FILE: lambda folder: head_folders.read_layer(folder).arrays,
    head_folders.PREDICTIONS_FILE: head_folders.read_predictions,
}


@pytest.fixture
def folder(tmp_path):
    record = Record(Job("PACS", "DARE", (0,)), 0, {}, 2, source=Provenance())
    config = LayerConfig(adapter="templates", settings={"supports": 20})
    layer = Layer(WEIGHT, np.ones(2, np.float32), config)
    head_folders.write(tmp_path / "head", record, layer, PREDICTIONS)
    return tmp_path / "head"


def test_a_head_gives_back_what_was_written(folder):
    layer = head_folders.read_layer(folder)
    np.testing.assert_array_equal(layer.weight, WEIGHT)
    assert layer.config.settings == {"supports": 20}
    np.testing.assert_equal(head_folders.read_predictions(folder), PREDICTIONS)


@pytest.mark.parametrize("name", READERS)
def test_a_flipped_bit_anywhere_is_refused_by_name(folder, name):
    whole = (folder / name).read_bytes()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        (folder / name).write_bytes(damaged)
        with pytest.raises(UserError, match=name):
            READERS[name](folder)


@pytest.mark.parametrize("name", READERS)
def test_a_file_that_was_cut_short_or_lost_its_checksum_is_refused(folder, name):
    arrays = safetensors.numpy.load_file(folder / name)
    (folder / name).write_bytes((folder / name).read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        READERS[name](folder)
    safetensors.numpy.save_file(arrays, folder / name, {"format": "4"})
    with pytest.raises(UserError, match=f"{name} is damaged.*fit the head again"):
        READERS[name](folder)
