"""Writes exported `hf:` models, with their logits, into the folder that is named.

A folder in `hf` is named for the versions of dare-domainbed and of transformers that wrote it.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from dare_domainbed import load_model
from dare_domainbed.cli.main import main

IMAGES = Path(__file__).absolute().parent / "release1" / "images"
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"image_size": 16, "patch_size": 8, "intermediate_size": 8}
SWIN = {"image_size": 16, "patch_size": 4, "embed_dim": 8, "depths": [1], "num_heads": [2]}
MODELS = {
    "dinov2": ("Dinov2Model", {**SIZES, "use_swiglu_ffn": True}, "DARE"),
    "vit": ("ViTForImageClassification", SIZES, "Adaptive-probe"),
    "swin": ("SwinModel", {**SWIN, "window_size": 2}, "DARE"),
    "data2vec": ("Data2VecVisionForImageClassification", SIZES, "DARE"),
}


def logits(path):
    model = load_model(path)
    images = [model.preprocess(file) for file in sorted(IMAGES.glob("a/*/*"))[::8]]
    return model(torch.stack(images)).tolist()


def write(name, output):
    kind, sizes, head = MODELS[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**sizes))
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(name)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, resample=3).save_pretrained(
        name
    )
    flags = f"--datasets Bugs --algorithms {head} --n_trials 1 --n_hparams 1 --test_envs a"
    flags += f" --single_test_envs --pretrained hf:{name} --output_dir {name}-heads"
    assert not main(["fit-heads", *flags.split()])
    [done] = Path(f"{name}-heads").glob("*/done")
    assert not main(["export", str(done.parent), "--output", str(output)])
    return logits(output)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={IMAGES}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        expected = {name: write(name, folder / f"{name}.safetensors") for name in MODELS}
    (folder / "logits.json").write_text(json.dumps(expected) + "\n")
