"""Building a timm model, and making sure that a user's weights really went into it."""

import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
from torch import nn

from dare_domainbed.errors import UserError
from dare_domainbed.networks.weights import TimmSource
from dare_domainbed.patching import swapped

# Of a config's arguments, these are ours to set, or would make timm read further files.
_NOT_FROM_A_CONFIG = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "img_size")


@contextmanager
def _watch_loading() -> Iterator[list[Any]]:
    """timm drops the classifier by loading leniently, and keeps the outcome to itself."""
    outcomes: list[Any] = []
    original = nn.Module.load_state_dict

    def load(*args: Any, **kwargs: Any) -> Any:
        outcomes.append(original(*args, **kwargs))
        return outcomes[-1]

    with swapped(nn.Module, "load_state_dict", load):
        yield outcomes


def _is_of_the_backbone(network: Any, key: str) -> bool:
    """Tell a larger network's layers from a classifier or a projection head, which may go."""
    root, classifiers = key.split(".")[0], network.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    if root in (name.split(".")[0] for name in classifiers):
        return False
    families = {name.rstrip(string.digits) for name, _ in network.named_children()}
    return root.rstrip(string.digits) in families or ("token" in root and "mask" not in root)


def _check_loaded(network: nn.Module, outcome: Any) -> None:
    if missing := outcome.missing_keys:
        spare = outcome.unexpected_keys
        hint = f" It has {spare[0]} instead; is there a prefix to remove?" if spare else ""
        raise ValueError(f"it lacks {len(missing)} tensor(s), such as {missing[0]}.{hint}")
    if further := [key for key in outcome.unexpected_keys if _is_of_the_backbone(network, key)]:
        raise ValueError(f"it is of a larger or deeper network, which has {further[0]}.")


def create_network(source: TimmSource, channels: int, size: int, pretrained: bool) -> Any:
    options = {k: v for k, v in source.arguments.items() if not k.startswith(_NOT_FROM_A_CONFIG)}
    options.update(num_classes=0, in_chans=channels, pretrained=pretrained)
    overlay, from_file = dict(source.statistics), pretrained and source.file
    if from_file:
        overlay.update(state_dict=source.state_dict(), hf_hub_id=None, url=None, custom_load=False)
    config = timm.models.get_pretrained_cfg(source.architecture)
    if config is not None and config.fixed_input_size:
        options["img_size"] = size
    try:
        with _watch_loading() as outcomes:
            network = timm.create_model(
                source.architecture, pretrained_cfg_overlay=overlay, **options
            )
        # timm answers for its own weights. A file or a repository can be anyone's.
        if from_file or (outcomes and source.repository):
            _check_loaded(network, outcomes[-1])
    except Exception as error:  # The hub's clients raise many kinds.
        reason = " ".join(str(error).split())[:300]
        if source.file:
            message = f"{source.file} does not fit {source.architecture}: {reason}"
            raise UserError(message) from error
        raise UserError(
            f"The weights of {source.architecture} could not be loaded: {reason} On an offline "
            "node, first run `dare-domainbed doctor --fetch_weights` where there is a network."
        ) from error
    return network
