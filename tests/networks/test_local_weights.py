"""A user's own weights, judged by timm's loading of the same."""

import argparse

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from dare_domainbed import load_model
from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host.backbones.pretrained import needed
from dare_domainbed.host.backbones.trained import Trained
from dare_domainbed.model.model_file import save_model
from dare_domainbed.model.portable import portable
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import timm_source

SHAPE = (3, 32, 32)


def featurizer(tmp_path, state, name="test_resnet", **options):
    torch.save(state, tmp_path / "mine.pth")
    return TimmFeaturizer(timm_source(f"{name}={tmp_path / 'mine.pth'}"), SHAPE, **options)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_wrappers_and_a_projection_head_change_nothing(tmp_path, prefix):
    theirs, images = timm.create_model("test_resnet", num_classes=0).eval(), torch.randn(2, *SHAPE)
    state = {**theirs.state_dict(), "fc.0.weight": torch.ones(3), "projector.bias": torch.ones(3)}
    ours = featurizer(tmp_path, {prefix + name: tensor for name, tensor in state.items()})
    torch.testing.assert_close(ours.eval()(images), theirs(images))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda s: {f"encoder_q.{k}": v for k, v in s.items()}, "It has encoder_q.*prefix"),
        (lambda s: {k: v for k, v in s.items() if "layer4" not in k}, "lacks .* such as layer4"),
        (lambda s: {k: v for k, v in s.items() if "running" not in k}, "lacks .*running_mean"),
        (lambda s: {**s, "layer1.1.conv1.weight": torch.ones(3)}, "deeper network"),
        (lambda s: {**s, "layer1.0.se.fc1.weight": torch.ones(3)}, "larger .* layer1.0.se.fc1"),
        (lambda s: {**s, "layer5.0.conv1.weight": torch.ones(3)}, "larger .* layer5"),
        (lambda s: {**s, "reg_token": torch.ones(3)}, "larger .* reg_token"),
    ],
)
def test_weights_that_do_not_fill_the_network_exactly_are_refused(tmp_path, change, said):
    with pytest.raises(UserError, match=said):
        featurizer(tmp_path, change(timm.create_model("test_resnet").state_dict()))


@pytest.mark.parametrize("averaged", [False, True])
def test_a_checkpoint_of_timms_training_script_loads_as_timm_loads_it(tmp_path, averaged):
    saved = {"arch": "test_resnet", "args": argparse.Namespace(lr=0.1), "epoch": 3}
    for key in ["state_dict", "state_dict_ema"][: 1 + averaged]:
        saved[key] = timm.create_model("test_resnet").state_dict()
    torch.save(saved, file := tmp_path / "last.pth.tar")
    theirs = timm.create_model("test_resnet", checkpoint_path=file)
    ours = TimmFeaturizer(timm_source(str(file)), SHAPE)
    assert torch.equal(ours.network.layer2[0].conv1.weight, theirs.layer2[0].conv1.weight)


def test_older_names_and_revisions_are_known():
    assert timm_source("ssl_resnet18").architecture == "resnet18.fb_ssl_yfcc100m_ft_in1k"
    for name in ("ssl_resnet18", "hf-hub:timm/no_such_model@v1"):
        assert needed({"timm_backbone": name}) == {name: False}


@pytest.mark.pacs
def test_a_revision_on_the_hub_loads_and_counts_as_cached():
    name = "hf-hub:timm/resnet18.a1_in1k@main"
    ours, theirs = (TimmFeaturizer(timm_source(one), SHAPE) for one in (name, "resnet18.a1_in1k"))
    assert torch.equal(ours.network.conv1.weight, theirs.network.conv1.weight)
    assert needed({"timm_backbone": name}) == {name: True}


def test_a_saved_folder_keeps_its_arguments_and_so_does_its_export(tmp_path):
    arguments = {"output_stride": 8, "global_pool": "max"}
    theirs, images = timm.create_model("test_resnet", **arguments), torch.randn(2, *SHAPE)
    save_for_hf(theirs, tmp_path, model_args=arguments, safe_serialization=True)
    expected = theirs.eval().forward_head(theirs.forward_features(images), pre_logits=True)
    ours = TimmFeaturizer(timm_source(str(tmp_path)), SHAPE).eval()
    torch.testing.assert_close(ours(images), expected)
    head = Layer(torch.ones(2, ours.n_outputs).numpy(), torch.ones(2).numpy())
    save_model(portable(Trained(ours, head, SHAPE), None, ["a", "b"]), tmp_path / "export")
    torch.testing.assert_close(load_model(tmp_path / "export").featurizer(images), expected)


def test_every_class_of_batch_norm_is_frozen():
    network = TimmFeaturizer(
        timm_source("levit_128s"), (3, 64, 64), freeze_bn=True, pretrained=False
    )
    norms = [module for module in network.modules() if hasattr(module, "running_mean")]
    assert {type(norm) for norm in norms} == {torch.nn.BatchNorm1d, torch.nn.BatchNorm2d}
    assert not any(norm.training for norm in norms)


def test_an_extra_channel_leaves_the_colours_scaled_alike():
    plain, wider = (
        TimmFeaturizer(timm_source("test_vit"), (n, 224, 224), pretrained=False) for n in (3, 4)
    )
    assert (plain.input_scale != 1).all()
    assert wider.input_scale.flatten().tolist() == [*plain.input_scale.flatten().tolist(), 1]


def test_too_small_an_image_names_the_hparam():
    with pytest.raises(UserError, match="timm_input_size"):
        TimmFeaturizer(timm_source("inception_v3"), SHAPE, pretrained=False)
