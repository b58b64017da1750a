"""Extraction from JPEG files, against a bare forward loop on tensors in memory."""

import itertools
from functools import partial

import timm
import torch

from benchmarks.measure import in_turns, timed
from dare_domainbed.devices import resolve_device
from dare_domainbed.networks.extraction import extract
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.store.features import FeatureCache
from support import data


@torch.no_grad()
def _bare_loop(network, images, batch_size):
    return [network(batch).cpu() for batch in images.split(batch_size)]


def rows():
    found = []
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        backbone = PretrainedSource(
            "PACS",
            {"timm_backbone": name},
            data.REAL,
            FeatureCache(),
            device=resolve_device("auto"),
        )
        envs = {0: backbone.dataset[0]}
        images = torch.stack([image for env in envs.values() for image, _ in env]).to(
            resolve_device("auto")
        )
        network = (
            timm.create_model(name, pretrained=True, num_classes=0)
            .eval()
            .to(resolve_device("auto"))
        )
        # The bare loop gets its best batch size and memory layout.
        layouts = torch.contiguous_format, torch.channels_last
        inputs = [images.contiguous(memory_format=layout) for layout in layouts]
        loop = partial(_bare_loop, network)
        best, size = min(
            itertools.product(inputs, (8, 64)),
            key=lambda choice, loop=loop: timed(partial(loop, choice[0][:64], choice[1]))[0],
        )
        seconds, bare = in_turns(
            partial(extract, backbone.featurizer, envs), partial(loop, best, size)
        )
        work = f"extraction, {name}, {len(images)} images"
        found.append([work, seconds, "bare forward loop", bare, bare / seconds])
    return found
