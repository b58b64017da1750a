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
# An image processor's bare name meant Pillow before this version, and torchvision since.
_TORCHVISION_BY_DEFAULT = Version("5.4")


def library() -> Any:
    """Import transformers, which is an optional dependency."""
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
        self.model = model
        self.processor = processor
        self.pooled = pooled
        if hasattr(model.config, "mask_ratio"):  # A masked autoencoder would drop most patches.
            model.config.mask_ratio = 0.0
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        self.preprocess = partial(_pixels, processor)  # A method would be pickled with the weights.
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        # The class token is a view, which would keep all of the tokens alive.
        return self._features(pixels).clone()

    def _features(self, pixels: Tensor) -> Tensor:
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
        return {
            "config": json.loads(json.dumps(self.model.config.to_dict())),
            "processor": json.loads(json.dumps(self.processor.to_dict())),
            "processor_class": type(self.processor).__name__,
            "pooled": self.pooled,
        }

    def saved(self) -> dict[str, Tensor]:
        """Give the tensors by their saved names, which stay the same in every version."""
        tensors = {}
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            for file in Path(folder).glob("*.safetensors"):
                tensors.update(safetensors.torch.load_file(file))
        return tensors


def _load(place: str | None, config: Any, **options: Any) -> tuple[Any, list[str], bool]:
    """Give the model, the tensors that it lacks, and whether its pooler was among the weights."""
    transformers = library()
    saved_as = "".join(config.architectures or ())
    # A classifier made of CLIP or its kin has only the vision tower.
    is_tower = hasattr(config, "vision_config") and saved_as.endswith("ForImageClassification")
    if is_tower:
        model_class = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    else:
        model_class = transformers.MODEL_MAPPING[type(config)]
    load = partial(model_class.from_pretrained, place, output_loading_info=True, **options)
    model, report = load(config=config)
    pooler_is_unused = any("pooler." in key for key in report["unexpected_keys"])
    if pooler_is_unused and getattr(model, "pooler", True) is None:
        model, report = load(config=config, add_pooling_layer=True)  # data2vec's is on request.
    if is_tower:  # Its logits are then what that layer read.
        model.classifier = nn.Identity()
    lacking = []
    has_pooler = True
    for key in sorted(report["missing_keys"]):
        if "pooler" in key:
            has_pooler = False
        if not any(word in key for word in _MAY_BE_MISSING):
            lacking.append(key)
    return model.float(), lacking, has_pooler


@torch.no_grad()
def _check_pixels_suffice(network: TransformersFeaturizer, name: str) -> None:
    """Refuse a model that cannot do without the other inputs that its processor makes."""
    made = network.processor(images=Image.new("RGB", (224, 224)), return_tensors="pt")
    others = [key for key in made if key != "pixel_values"]
    if not others:
        return
    try:
        network(made["pixel_values"])
    except Exception as error:  # Each model misses its inputs in its own way.
        raise UserError(
            f"hf:{name} needs more than pixels: its processor also gives {', '.join(others)}. "
            "Choose a model of a fixed resolution, or wrap this one in a my_module:function."
        ) from error


def from_hub(name: str) -> TransformersFeaturizer:
    """Load a vision model. `name` is a repository, perhaps with `@revision`, or a folder."""
    transformers = library()
    place, _, revision = name.partition("@")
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
    """Build an image processor that resizes with the same library as its writer's did."""
    transformers = library()
    bare = name.removesuffix("Fast").removesuffix("Pil")
    if name == bare:
        name += "Pil" if Version(written_by) < _TORCHVISION_BY_DEFAULT else "Fast"
    bare_means_pillow = Version(transformers.__version__) < _TORCHVISION_BY_DEFAULT
    if name.endswith("Pil") == bare_means_pillow:
        name = bare
    cls: Any = getattr(transformers, name, None) or getattr(transformers, bare, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.ImageProcessingMixin)):
        raise ValueError(f"there is no image processor named {bare}")
    arguments = dict(settings)
    if "data_config" in settings:  # The processor of a timm model takes it by another name.
        arguments["pretrained_cfg"] = settings["data_config"]
    return cls.from_dict(arguments)  # type: ignore[attr-defined]


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a stored config without the keys that a file may not set, at any depth."""
    kept = {}
    for key, value in settings.items():
        if not key.endswith(_NOT_FROM_A_FILE):
            kept[key] = _harmless(value) if isinstance(value, dict) else value
    return kept


def _restored(settings: dict[str, Any], tensors: dict[str, Tensor], as_saved: bool) -> Any:
    """Build a model from its config's settings and its tensors.

    Unless they are `as_saved`, the tensors have the names that their writer had in memory.
    """
    transformers = library()
    if ":" in settings.get("architecture", ""):
        raise ValueError(f"timm would fetch {settings['architecture']}")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if not as_saved:
        model = transformers.AutoModel.from_config(config).float()
        if model.state_dict().keys() == tensors.keys():
            model.load_state_dict(tensors)
            return model
    model, lacking, has_pooler = _load(None, config, state_dict=tensors)
    if lacking:
        raise ValueError(f"it lacks {lacking[0]}")
    if not has_pooler:
        raise ValueError("it lacks the pooler")
    return model


def rebuild(
    described: Mapping[str, Any], tensors: dict[str, Tensor], as_saved: bool
) -> TransformersFeaturizer:
    """Build an exported featurizer again, from what `described` gave and from its tensors."""
    ours = library().__version__
    theirs = described["config"]["transformers_version"]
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
