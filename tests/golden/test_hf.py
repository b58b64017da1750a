"""Exported `hf:` models give what they gave, whichever transformers wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest
from make_hf import logits
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dare_domainbed import load_model
from dare_domainbed.errors import UserError

pytestmark = pytest.mark.slow
GOLDEN = Path(__file__).parent / "hf"
FILES = sorted(GOLDEN.glob("*/*.safetensors"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_the_logits_are_the_same(file):
    expected = json.loads((file.parent / "logits.json").read_text())[file.stem]
    np.testing.assert_allclose(logits(file), expected, rtol=1e-4, atol=1e-4)


def edited(folder, without="nothing", **config):
    original = GOLDEN / "format4-transformers4.50" / "swin.safetensors"
    with safe_open(original, "pt") as file:
        metadata = file.metadata()
    description = json.loads(metadata["model"])
    description["arguments"]["config"].update(config)
    tensors = {name: one for name, one in load_file(original).items() if without not in name}
    save_file(tensors, folder / "model", {**metadata, "model": json.dumps(description)})
    return folder / "model"


@pytest.mark.parametrize("change", [{"without": "patch_embeddings"}, {"model_type": "newer"}])
def test_a_model_that_cannot_be_read_names_the_version_that_wrote_it(tmp_path, change):
    with pytest.raises(UserError, match=r"Unless the file is damaged, transformers 4\.50\.0 can"):
        load_model(edited(tmp_path, **change))


def test_a_file_chooses_no_other_precision_and_no_other_file(tmp_path):
    expected = logits(edited(tmp_path))
    assert logits(edited(tmp_path, torch_dtype="bfloat16", attn_implementation="none")) == expected
    with pytest.raises(UserError, match="timm would fetch"):
        load_model(edited(tmp_path, architecture=f"local-dir:{tmp_path}"))
