"""The fast loader on a card, judged by the CPU. With no card, the stand-in takes its place."""

import numpy as np
import pytest
import torch
from PIL import Image

from dare_domainbed.loading.feed import as_floats
from dare_domainbed.loading.recipes import recipe_of
from support import card, data, photos, stock

pytestmark = pytest.mark.gpu


def test_the_card_turns_every_level_into_torchvisions_float():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    transform = photos.plain_transform(16)
    with card.real_or_stand_in():
        floats = as_floats(levels[None], recipe_of(transform).output, torch.device("cuda"))
        assert floats.is_cuda
        assert floats.is_contiguous()
        floats = floats.cpu()
    assert torch.equal(floats[0], transform(Image.fromarray(levels)))


@pytest.mark.domainbed
@pytest.mark.parametrize("algorithm", ["DARE", "LP-FT"])
def test_a_job_on_the_card_gets_the_cpus_batches(tmp_path, tiny_backbone, algorithm):
    """Its workers are forked once the card is in use, and its head's rows come from them too."""
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=4)
    hparams = {**tiny_backbone, "loader": "fast", "loader_workers": 2}
    batches = []
    for place in (card.on_card(tf32=False), card.on_cpu()):
        with place as device:
            script = stock.train(tmp_path / device, algorithm, "PACS", hparams, data_dir=tmp_path)
            images, _ = next(iter(script["train_loaders"][0]))
            assert images.device.type == device
            assert script["results"]["args"]["loader"] == "fast"
            batches.append([images.cpu(), *(x.cpu() for x, _ in script["minibatches_device"])])
    torch.testing.assert_close(*batches, rtol=0, atol=0)
