"""Pretrained networks that bring their own preprocessing: transformers' models, and users' own."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from dare_domainbed import plugins
from dare_domainbed.errors import UserError
from dare_domainbed.files import file_digest
from dare_domainbed.networks import transformers_models
from dare_domainbed.user_code import Code, files_imported

HF = "hf:"
CODE = "dare_code"  # The attribute of a user's module that holds a digest of its files.


@dataclass(frozen=True)
class CustomNetwork:
    """A module from inputs to features, and what makes an input of a picture, if not DomainBed."""

    module: nn.Module
    transform: Callable[[Image.Image], torch.Tensor] | None
    code: str = ""
    """The digests of the files that define it, end to end, with the function's own first."""


def is_custom(name: str) -> bool:
    """Say whether a backbone's name is `hf:NAME` or `my_module:function`, and so not timm's."""
    is_function = re.fullmatch(r"(?!hf_hub:)[^\W\d][\w.]*:[^\W\d]\w*", name)
    return name.startswith(HF) or bool(is_function)


def find_function(name: str) -> Callable[[], Any]:
    """Import the function that `my_module:function` names, as its files are now."""
    module, _, function = name.partition(":")
    try:
        return getattr(plugins.import_afresh(module), function)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The backbone {name} is not there: {error}. Put its folder on PYTHONPATH."
        ) from error


def _code_digest(function: Callable[[], Any], network: nn.Module, transform: Any) -> str:
    """Hash the function's file, and each other file of the user's that its network uses."""
    layer_classes = [type(layer) for layer in network.modules()]
    code = Code([function, transform, type(transform), *layer_classes])
    modules = list(filter(None, [inspect.getmodule(function), *code.modules]))
    files = [getattr(module, "__file__", None) for module in modules]
    for module in modules:
        files.extend(files_imported(module))
    return "".join(file_digest(Path(file)) for file in dict.fromkeys(files) if file)


def from_function(function: Callable[[], Any], name: str) -> CustomNetwork:
    """Call a user's function, which returns a module, or a module and a transform."""
    with torch.random.fork_rng([]):  # Whatever it leaves random is then the same in every process.
        torch.default_generator.manual_seed(0)
        made = function()
    if isinstance(made, tuple) and len(made) == 2:
        module, transform = made
    else:
        module, transform = made, None
    if not isinstance(module, nn.Module) or not (transform is None or callable(transform)):
        raise UserError(
            f"{name} must return a torch module and a transform, not {type(made).__name__}."
        )
    code = _code_digest(function, module, transform)
    vars(module)[CODE] = code  # A scripted module takes no new attribute in the usual way.
    return CustomNetwork(module.eval(), transform, code)


def load_custom(name: str) -> CustomNetwork:
    """Build the network that `hf:NAME` or `my_module:function` names."""
    if name.startswith(HF):
        network = transformers_models.from_hub(name.removeprefix(HF))
        return CustomNetwork(network, network.preprocess)
    return from_function(find_function(name), name)
