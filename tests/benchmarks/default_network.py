"""`fit`'s report on a folder of images, with its default network, squashing or cropping them.

Name the folder, such as ~/data/PACS. `squashed` or `cropped` may follow, to run only that one.
"""

import sys
from pathlib import Path

import timm
from torchvision import transforms

from benchmarks.measure import show
from dare_domainbed import fit
from dare_domainbed.model.training_data import DEFAULT_NETWORK

NETWORKS = {"squashed": DEFAULT_NETWORK, "cropped": "benchmarks.default_network:cropping"}
HEADS = {
    "ERM-probe": "probe_accuracy",
    "Ensemble-probe": "unadapted_accuracy",
    "Adaptive-probe": "accuracy",
}


def cropping():
    """Give the default network with the preprocessing that DINOv2's authors evaluate it with."""
    network = timm.create_model(DEFAULT_NETWORK, pretrained=True, num_classes=0, img_size=224)
    steps = [
        transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
    ]
    return network, transforms.Compose(steps)


def main(folder, ways):
    for way in ways:
        report = fit(folder, pretrained=NETWORKS[way]).report
        rows = [[head, *report[column]] for head, column in HEADS.items()]
        show([way, *report["domain"]], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).expanduser(), sys.argv[2:] or NETWORKS)
