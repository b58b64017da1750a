"""Extraction from JPEG files, against a bare forward loop on tensors in memory."""

from functools import partial

import timm
import torch

from benchmarks.measure import show, timed
from dare_domainbed.backbone.extraction import best_device, extract
from dare_domainbed.pipeline.backbones import Backbone
from support import data


@torch.no_grad()
def _bare_loop(network, images, batch_size):
    return [network(batch).cpu() for batch in images.split(batch_size)]


def rows():
    found = []
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        backbone = Backbone.pretrained(
            {"dataset": "PACS", "hparams": {"timm_backbone": name}}, data.REAL
        )
        envs = {0: backbone.dataset[0], 3: backbone.dataset[3]}
        images = torch.stack([image for env in envs.values() for image, _ in env]).to(best_device())
        network = timm.create_model(name, pretrained=True, num_classes=0).eval().to(best_device())
        featurizer = backbone.featurizer
        seconds, _ = timed(lambda f=featurizer, e=envs: extract(f, e), repeats=2)
        # The bare loop gets its best batch size and memory layout.
        bare = min(
            timed(partial(_bare_loop, network, images.contiguous(memory_format=layout), size))[0]
            for layout in (torch.contiguous_format, torch.channels_last)
            for size in (8, 64)
        )
        work = f"extraction, {name}, {len(images)} images"
        found.append([work, seconds, "bare forward loop", bare, bare / seconds, 0.8])
    return found


if __name__ == "__main__":
    show(["work", "ours, s", "against", "theirs, s", "speed-up", "target"], rows())
