"""A vision model of transformers, as a featurizer. A repository's own code never runs."""

import importlib
import json
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from packaging.version import Version
from PIL import Image
from torch import Tensor, nn

from dare_domainbed.errors import UserError

# These keys of a stored config would round the weights, or have other files fetched or read.
_NOT_FROM_A_FILE = ("dtype", "attn_implementation", "quantization_config", "checkpoint_path")
# Features do without these, but for the last, which the model computes.
_MAY_BE_MISSING = ("pooler", "mask_token", "classifier.", "relative_position_index")


def library() -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise UserError(
            'hf: backbones need transformers. In a clone: pip install ".[hf]"'
        ) from error
    if not sys.stderr.isatty():  # Its bars would write cursor codes into the log.
        transformers.logging.disable_progress_bar()
    return transformers


def _pixels(processor: Any, image: Image.Image) -> Tensor:
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


class TransformersFeaturizer(nn.Module):
    """Gives the pooled output if that was trained; else the class token, or the mean token."""

    def __init__(self, model: Any, processor: Any, pooled: bool) -> None:
        super().__init__()
        self.model, self.processor, self.pooled = model, processor, pooled
        if hasattr(model.config, "mask_ratio"):  # A masked autoencoder would drop most patches.
            model.config.mask_ratio = 0.0
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        self.preprocess = partial(_pixels, processor)  # A method would be pickled with the weights.
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        # A model of both images and text has a method for the former alone.
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels)
        if isinstance(output, Tensor):
            return output
        if isinstance(getattr(self.model, "classifier", None), nn.Identity):
            return output.logits
        if self.pooled and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)

    def described(self) -> Mapping[str, Any]:
        """Give, as plain data, all that `rebuild` needs."""
        parts = {"config": self.model.config, "processor": self.processor}
        described = {name: json.loads(json.dumps(one.to_dict())) for name, one in parts.items()}
        return {
            **described,
            "processor_class": type(self.processor).__name__,
            "pooled": self.pooled,
        }

    def saved(self) -> dict[str, Tensor]:
        """The names in memory change with transformers' version, but the saved ones do not."""
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            parts = map(safetensors.torch.load_file, Path(folder).glob("*.safetensors"))
            return {name: one for part in parts for name, one in part.items()}


def _load(place: str | None, config: Any, **options: Any) -> tuple[Any, list[str], bool]:
    """Give the model, the tensors that it lacks, and whether its pooler was among the weights."""
    transformers, saved_as = library(), "".join(config.architectures or ())
    # A classifier made of CLIP or its kin has only the vision tower.
    tower = hasattr(config, "vision_config") and saved_as.endswith("ForImageClassification")
    of_classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    cls = (of_classifiers if tower else transformers.MODEL_MAPPING)[type(config)]
    load = partial(cls.from_pretrained, place, output_loading_info=True, **options)
    model, report = load(config=config)
    left_out = any("pooler." in key for key in report["unexpected_keys"])
    if left_out and getattr(model, "pooler", True) is None:  # data2vec's is built on request.
        model, report = load(config=config, add_pooling_layer=True)
    if tower:  # Its logits are then what that layer read.
        model.classifier = nn.Identity()
    missing = sorted(report["missing_keys"])
    lacking = [key for key in missing if not any(word in key for word in _MAY_BE_MISSING)]
    return model.float(), lacking, not any("pooler" in key for key in missing)


@torch.no_grad()
def _check_pixels_suffice(network: TransformersFeaturizer, name: str) -> None:
    made = network.processor(images=Image.new("RGB", (224, 224)), return_tensors="pt")
    if more := [key for key in made if key != "pixel_values"]:
        try:
            network(made["pixel_values"])
        except Exception as error:  # Each model misses its inputs in its own way.
            raise UserError(
                f"hf:{name} needs more than pixels: its processor also gives {', '.join(more)}. "
                "Choose a model of a fixed resolution, or wrap this one in a my_module:function."
            ) from error


def from_hub(name: str) -> TransformersFeaturizer:
    """`name` is a repository, perhaps with `@revision`, or a folder."""
    transformers, (place, _, revision) = library(), name.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(place, **options)
        config = transformers.AutoConfig.from_pretrained(place, **options)
        with torch.random.fork_rng([]):  # An unused pooler's random weights count in the hash.
            torch.default_generator.manual_seed(0)
            model, lacking, pooled = _load(place, config, revision=options["revision"])
    except Exception as error:  # The hub's clients raise errors of many classes.
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"hf:{name} cannot be loaded as a vision model, with none of its own code run: {reason}"
        ) from error
    if lacking:
        raise UserError(
            f"hf:{name} lacks {len(lacking)} of its model's tensors, such as {lacking[0]}."
        )
    # A classifier's weights have no pooler, and transformers would make up a random one.
    network = TransformersFeaturizer(model, processor, pooled)
    _check_pixels_suffice(network, name)
    return network


def _processor(name: str, settings: Mapping[str, Any], written_by: str) -> Any:
    """Resize as the writer did. A bare name meant Pillow before 5.4, and torchvision since."""
    transformers, bare = library(), name.removesuffix("Fast").removesuffix("Pil")
    if name == bare:
        name += "Pil" if Version(written_by) < Version("5.4") else "Fast"
    if name.endswith("Pil") == (Version(transformers.__version__) < Version("5.4")):
        name = bare
    cls: Any = getattr(transformers, name, None) or getattr(transformers, bare, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.ImageProcessingMixin)):
        raise ValueError(f"there is no image processor named {bare}")
    of_timm = {"pretrained_cfg": settings["data_config"]} if "data_config" in settings else {}
    return cls.from_dict({**settings, **of_timm})  # type: ignore[attr-defined]


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: one for key, one in settings.items() if not key.endswith(_NOT_FROM_A_FILE)}
    return {key: _harmless(one) if isinstance(one, dict) else one for key, one in kept.items()}


def _restored(settings: dict[str, Any], tensors: dict[str, Tensor], as_saved: bool) -> Any:
    """Unless they are `as_saved`, the tensors have the names that their writer had in memory."""
    transformers = library()
    if ":" in settings.get("architecture", ""):
        raise ValueError(f"timm would fetch {settings['architecture']}")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    model = None if as_saved else transformers.AutoModel.from_config(config).float()
    if model and model.state_dict().keys() == tensors.keys():
        model.load_state_dict(tensors)
        return model
    model, lacking, has_pooler = _load(None, config, state_dict=tensors)
    if lacking or not has_pooler:
        raise ValueError(f"it lacks {lacking[0] if lacking else 'the pooler'}")
    return model


def rebuild(
    described: Mapping[str, Any], tensors: dict[str, Tensor], as_saved: bool
) -> TransformersFeaturizer:
    ours, theirs = library().__version__, described["config"]["transformers_version"]
    verbosity = library().logging.get_verbosity()
    library().logging.set_verbosity_error()  # It would report tensors that are left out on purpose.
    try:
        model = _restored(_harmless(described["config"]), tensors, as_saved)
        processor = _processor(described["processor_class"], described["processor"], theirs)
    except Exception as error:  # transformers raises errors of many classes.
        raise UserError(
            f"transformers {ours} cannot read this model ({str(error)[:300]}). Unless the file is "
            f"damaged, transformers {theirs} can."
        ) from error
    finally:
        library().logging.set_verbosity(verbosity)
    return TransformersFeaturizer(model, processor, described["pooled"])
