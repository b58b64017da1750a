"""Networks that bring their own preprocessing, judged by using them directly."""

import importlib
import json
import pickle

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dare_domainbed import load_model
from dare_domainbed.data.feature_files import read_features
from dare_domainbed.errors import UserError
from dare_domainbed.isolation import isolated
from dare_domainbed.model.model_file import FORMAT
from dare_domainbed.networks.custom import load_custom
from dare_domainbed.sources.custom import CustomSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.head_folders import read_layer
from dare_domainbed.store.results import jobs_in
from support import data
from support.commands import cli, table
from support.planned import carry_out_in_this_process

pytestmark = pytest.mark.domainbed
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
MINE = """
import torch
from torchvision import transforms

def build():
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.AdaptiveAvgPool2d(1))
    return network, transforms.Compose([transforms.CenterCrop(12), transforms.ToTensor()])

def unpooled():
    return torch.nn.Conv2d(3, 5, 3)
"""


@pytest.fixture
def images(tmp_path, monkeypatch):
    (tmp_path / "my_networks.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    return sorted(data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=8).glob("*/*/*"))


def fit(folder, *backbones, status=0):
    flags = ["--datasets", "PACS", "--data_dir", folder, "--output_dir", folder / "out"]
    flags += [
        "--n_trials",
        1,
        "--n_hparams",
        1,
        "--test_envs",
        "A",
        "--single_test_envs",
        "--algorithms",
        "DARE",
    ]
    return cli("fit-heads", "--pretrained", *backbones, *flags, status=status)


def features_and_export(folder, images, **how):
    [file], [head] = folder.rglob("*-0.safetensors"), jobs_in(folder / "out")
    cli("export", head.folder, "--output", folder / "model")
    model, features = load_model(folder / "model", **how), read_features(file).features
    assert features.row_names.tolist() == list(map(str, images))
    layer = read_layer(head.folder).arrays
    logits = model(torch.stack([model.preprocess(image) for image in images])).detach()
    np.testing.assert_allclose(logits, features.X @ layer["weight"].T + layer["bias"], atol=1e-3)
    return features.X


def test_a_users_own_module_and_transform(tmp_path, images):
    fit(tmp_path, "my_networks:build")
    build = importlib.import_module("my_networks").build
    X = features_and_export(tmp_path, images, backbone=build)
    torch.manual_seed(0)
    network, transform = build()
    expected = network(torch.stack([transform(Image.open(image)) for image in images]))
    np.testing.assert_allclose(X, expected.detach().flatten(1), atol=1e-6)
    with pytest.raises(UserError, match="may not name code to run"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("my_networks:unpooled", "gives the shape"),
        ("my_networks:gone", "is not there"),
        ("os:getcwd", "must return"),
    ],
)
def test_a_function_that_gives_no_backbone_is_named(tmp_path, images, name, said):
    assert said in fit(tmp_path, name, status=2).err


@pytest.mark.slow
def test_each_backbone_of_a_spec_gets_its_row(tmp_path, images, tiny_backbone):
    names = [tiny_backbone["timm_backbone"], "my_networks:build"]
    (tmp_path / "spec.toml").write_text(
        f'datasets = ["PACS"]\nalgorithms = ["DARE"]\nbackbone = {names}\nfine_tune = false\n'
        'data_dir = "."\noutput_dir = "out"\nn_trials = 1\nn_hparams = 1'
    )
    carry_out_in_this_process(tmp_path / "spec.toml")
    assert {row["full_name"] for row in table("collect", "--input_dir", tmp_path / "out")} == {
        f"DARE (backbone={name})" for name in names
    }
    rows = table("diagnose", "--input_dir", tmp_path / "out", "--n_hparams", 1)
    assert len({row["dataset"] for row in rows}) == 2


@pytest.fixture
def classifier(tmp_path):
    """A small ViT classifier, saved as the hub holds one. It has no pooler."""
    import transformers

    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "vit")
    return model.eval(), processor


@pytest.mark.slow
def test_a_classifier_gives_its_class_token_and_no_random_pooler(tmp_path, images, classifier):
    fit(tmp_path, f"hf:{tmp_path / 'vit'}")
    model, processor = classifier
    inputs = processor(images=[Image.open(image) for image in images], return_tensors="pt")
    expected = model.vit(**inputs).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(features_and_export(tmp_path, images), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["CLIP", "Siglip", "Data2VecVision", "Beit"])
def test_a_classifier_gives_what_its_last_layer_reads(tmp_path, images, family):
    import transformers

    sizes = {"vision_config": VISION} if family in ("CLIP", "Siglip") else VISION
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}ForImageClassification")(config).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "hub")
    fit(tmp_path, f"hf:{tmp_path / 'hub'}")
    read = []
    model.classifier.register_forward_pre_hook(lambda _, given: read.append(given[0].detach()))
    model(**processor(images=[Image.open(image) for image in images], return_tensors="pt"))
    np.testing.assert_allclose(features_and_export(tmp_path, images), read[0], atol=1e-4)


@pytest.mark.slow
def test_a_timm_model_through_transformers_exports(tmp_path, images):
    network = timm.create_model("test_resnet").eval()
    network.pretrained_cfg = {**network.pretrained_cfg, "input_size": (3, 32, 32)}
    (hub := tmp_path / "hub").mkdir()
    config = {"architecture": "test_resnet", "pretrained_cfg": network.pretrained_cfg}
    (hub / "config.json").write_text(json.dumps({**config, "num_classes": 1000}))
    save_file(network.state_dict(), hub / "model.safetensors", {"format": "pt"})
    fit(tmp_path, f"hf:{hub}")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    network.reset_classifier(0)
    expected = network(torch.stack([transform(Image.open(image)) for image in images])).detach()
    np.testing.assert_allclose(features_and_export(tmp_path, images), expected, atol=1e-5)


@pytest.mark.slow
def test_a_processor_that_gives_more_than_pixels_is_refused(tmp_path, images):
    import transformers

    vision, text = {**SIZES, "patch_size": 8, "num_patches": 16}, {**SIZES, "vocab_size": 9}
    config = transformers.Siglip2Config(vision_config=vision, text_config=text)
    transformers.Siglip2Model(config).save_pretrained(hub := tmp_path / "hub")
    transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16).save_pretrained(hub)
    said = fit(tmp_path, f"hf:{hub}", status=2).err
    assert f"hf:{hub} needs more than pixels" in said
    assert "spatial_shapes" in said


@pytest.mark.slow
def test_an_export_holds_what_was_saved_and_workers_get_no_weights(tmp_path, images, classifier):
    fit(tmp_path, name := f"hf:{tmp_path / 'vit'}")
    features_and_export(tmp_path, images)
    saved, exported = load_file(tmp_path / "vit/model.safetensors"), load_file(tmp_path / "model")
    for key in saved.keys() - {"classifier.weight", "classifier.bias"}:
        assert torch.equal(exported[key.replace("vit.", "featurizer.model.")], saved[key])
    with safe_open(tmp_path / "model", "pt") as file:
        assert file.metadata()["format"] == str(FORMAT)
    picture = Image.open(images[0])
    for transform in (load_custom(name).transform, load_model(tmp_path / "model").preprocess):
        assert b"_rebuild_tensor" not in (sent := pickle.dumps(transform))
        assert torch.equal(pickle.loads(sent)(picture), transform(picture))


@pytest.mark.slow
def test_loading_a_network_leaves_the_gpus_seed_alone(tmp_path, images, classifier, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    for name in ("my_networks:build", f"hf:{tmp_path / 'vit'}"):
        source = CustomSource("PACS", {"timm_backbone": name}, tmp_path, FeatureCache())
        assert len(source.dataset) == 4  # DomainBed's own seeding is not in question.
        seeds.clear()
        assert source.origin["transform"]
        assert seeds == []


@pytest.mark.slow
def test_a_repositorys_own_code_never_runs(tmp_path, images, classifier):
    (tmp_path / "vit" / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {
        "model_type": "theirs",
        "auto_map": {"AutoConfig": "theirs.C", "AutoModel": "theirs.M"},
    }
    (tmp_path / "vit" / "config.json").write_text(json.dumps(config))
    assert "with none of its own code run" in fit(tmp_path, f"hf:{tmp_path / 'vit'}", status=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.pacs
def test_dinov2_from_the_hub(tmp_path, images):
    import transformers

    for image in [image for image in images if int(image.stem) > 4]:
        image.unlink()
        images.remove(image)
    fit(tmp_path, "hf:facebook/dinov2-small")
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    expected = model(**processor(images=Image.open(images[0]), return_tensors="pt")).pooler_output
    [file] = tmp_path.rglob("*-0.safetensors")
    np.testing.assert_allclose(read_features(file).features.X[0], expected[0].detach(), atol=1e-3)


def test_a_constant_in_another_file_is_part_of_a_networks_code(tmp_path, monkeypatch):
    (tmp_path / "scaled_network.py").write_text("from my_scale import SCALE\n" + MINE)
    monkeypatch.syspath_prepend(tmp_path)
    codes = set()
    for scale in (1, 0, 1):
        (tmp_path / "my_scale.py").write_text(f"SCALE = {scale}\n")
        codes.add(load_custom("scaled_network:build").code)
    assert len(codes) == 2


def test_each_call_takes_the_module_that_its_name_means_then(tmp_path, monkeypatch):
    for width in (5, 6):
        folder = tmp_path / str(width)
        folder.mkdir()
        (folder / "namesake.py").write_text(MINE.replace("3, 5, 3", f"3, {width}, 3"))
        monkeypatch.syspath_prepend(folder)
        with isolated():
            assert load_custom("namesake:unpooled").module.out_channels == width
