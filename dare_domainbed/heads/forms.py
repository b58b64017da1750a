"""What a fitted head has beside its layer, as its folder and an exported model store it."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from dare_domainbed.heads.normalizing import Normalizer

# The bias of a class that was never seen. It is finite, so that a softmax stays free of NaN.
NEVER = -1e30
Arrays = Mapping[str, np.ndarray]


class Form(msgspec.Struct, frozen=True, omit_defaults=True):
    """The default is a plain linear layer."""

    normalizer: Normalizer | None = None
    adapter: Literal["whitening", "self_training", "templates"] | None = None
    """How it follows an unlabelled domain: see `adapters`."""
    settings: dict[str, Any] = {}
    """The adapter's arguments, less those that are arrays."""
