"""A vision model of transformers, as a featurizer. A repository's own code never runs."""

import importlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from dare_domainbed.errors import UserError


def library() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise UserError(
            'hf: backbones need transformers. In a clone: pip install ".[hf]"'
        ) from error


class TransformersFeaturizer(nn.Module):
    """Gives the pooled output if that was trained; else the class token, or the mean token."""

    def __init__(self, model: Any, processor: Any, pooled: bool) -> None:
        super().__init__()
        self.model, self.processor, self.pooled = model, processor, pooled
        if hasattr(model.config, "mask_ratio"):  # A masked autoencoder would drop most patches.
            model.config.mask_ratio = 0.0
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        self.eval()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def forward(self, pixels: Tensor) -> Tensor:
        # A model of both images and text has a method for the former alone.
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels)
        if isinstance(output, Tensor):
            return output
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


def from_hub(name: str) -> TransformersFeaturizer:
    """`name` is a repository, perhaps with `@revision`, or a folder."""
    transformers, (place, _, revision) = library(), name.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    if not sys.stderr.isatty():  # Its bars would write cursor codes into the log.
        transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(place, **options)
        with torch.random.fork_rng([]):  # An unused pooler's random weights count in the hash.
            torch.manual_seed(0)
            model, report = transformers.AutoModel.from_pretrained(
                place, output_loading_info=True, **options
            )
    except Exception as error:  # The hub's clients raise many kinds.
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"hf:{name} cannot be loaded as a vision model, with none of its own code run: {reason}"
        ) from error
    missing = sorted(report["missing_keys"])
    if lacking := [key for key in missing if "pooler" not in key and "mask_token" not in key]:
        raise UserError(
            f"hf:{name} lacks {len(lacking)} of its model's tensors, such as {lacking[0]}."
        )
    # A classifier's weights have no pooler, and transformers would make up a random one.
    return TransformersFeaturizer(
        model.float(), processor, not any("pooler" in key for key in missing)
    )


def rebuild(described: Mapping[str, Any]) -> TransformersFeaturizer:
    transformers = library()
    config = transformers.CONFIG_MAPPING[described["config"]["model_type"]].from_dict(
        described["config"]
    )
    kind = getattr(transformers, described["processor_class"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.ImageProcessingMixin)):
        raise UserError(
            f"transformers has no image processor named {described['processor_class']}."
        )
    model = transformers.AutoModel.from_config(config, trust_remote_code=False).float()
    processor: Any = kind
    return TransformersFeaturizer(
        model, processor.from_dict(dict(described["processor"])), described["pooled"]
    )
