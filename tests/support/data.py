"""Small datasets with known answers."""

import os
import struct
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

REAL = Path(os.environ.get("DARE_TEST_DATA", "no-test-data")).absolute()
PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")


def domains(sizes=(40, 60, 50), width=6, n_classes=3, seed=0):
    """Give X, y and domain. Each domain shifts and stretches the same classes."""
    random = np.random.RandomState(seed)
    centres = random.randn(n_classes, width)
    parts = []
    for domain, size in enumerate(sizes):
        y = random.permutation(size) % n_classes
        stretch = np.eye(width) + 0.3 * random.randn(width, width) / np.sqrt(width)
        X = (centres[y] + random.randn(size, width)) @ stretch + random.randn(width)
        parts.append((X, y, np.full(size, domain)))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def image_folder(root, domains=("a", "b", "c"), classes=("cat", "dog"), each=6, seed=0):
    """Write grey pictures, as RGB files, whose top rows are brighter for later classes."""
    random = np.random.RandomState(seed)
    for domain in domains:
        for label, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True)
            for number in range(each):
                pixels = random.randint(0, 150, (20, 20)).astype(np.uint8)
                pixels[:8] += 90 * label // max(len(classes) - 1, 1)
                pixels[-2:] = 255
                Image.fromarray(pixels).convert("RGB").save(root / domain / name / f"{number}.png")
    return root


def tiny_backbone(folder):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        state = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(state, folder / "tiny.safetensors")
    return {
        "timm_backbone": f"test_resnet={folder / 'tiny.safetensors'}",
        "timm_input_size": 32,
        "loader_workers": 0,
        "batch_size": 4,
        "lr": 1e-3,
    }


def mnist_files(data_dir, n_images=150):
    """Write scikit-learn's digits in MNIST's file format, for DomainBed's own MNIST datasets."""
    from dare_domainbed.data.digits import rotated_digits

    images, labels = rotated_digits()[0]
    raw = data_dir / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for start, name in enumerate(["train", "t10k"]):
        x, y = images[start::2][:n_images], labels[start::2][:n_images]
        header = struct.pack(">4i", 2051, len(x), 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + (255 * x).astype("u1").tobytes())
        header = struct.pack(">2i", 2049, len(y))
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(header + y.astype("u1").tobytes())
    return data_dir
