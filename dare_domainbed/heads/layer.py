"""A fitted head as data alone, which can be stored, exported and adapted with no estimator."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
import numpy as np

from dare_domainbed.heads.normalizing import Normalizer, normalized

# The bias of a class that was never seen. It is finite, so that a softmax stays free of NaN.
NEVER = -1e30
# The module whose `adapted_layer` does each adapter's work. They import torch, so they load late.
_ADAPTERS = {
    "whitening": "whitening.mixin",
    "self_training": "tuning.self_training",
    "templates": "t3a",
}

Arrays = Mapping[str, np.ndarray]


def for_each_class(rows: np.ndarray) -> np.ndarray:
    """Give two classes a row each, where scikit-learn keeps their difference."""
    return rows if len(rows) > 1 else np.r_[-rows, rows] / 2


class LayerConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a layer has beside its arrays. The default is a plain linear layer."""

    normalizer: Normalizer | None = None
    adapter: Literal["whitening", "self_training", "templates"] | None = None
    """How it follows an unlabelled domain."""
    settings: dict[str, Any] = {}
    """The adapter's arguments, less those that are arrays."""


@dataclass(frozen=True)
class Layer:
    """The logits are `X @ weight.T + bias`, with a row of `weight` for each class."""

    weight: np.ndarray
    bias: np.ndarray
    config: LayerConfig = field(default_factory=LayerConfig)
    state: Arrays = field(default_factory=dict)
    """What the adapter needs, with a row for each class."""

    @classmethod
    def of_coefficients(cls, coef: np.ndarray, intercept: np.ndarray) -> "Layer":
        return cls(for_each_class(coef), for_each_class(intercept))

    @classmethod
    def stored(cls, config: LayerConfig, arrays: Arrays) -> "Layer":
        state = dict(arrays)
        return cls(state.pop("weight"), state.pop("bias"), config, state)

    @property
    def arrays(self) -> Arrays:
        return {"weight": self.weight, "bias": self.bias, **self.state}

    def spread(self, classes: np.ndarray, n_classes: int) -> "Layer":
        """Put the rows at the places `classes`. Any other class is never predicted."""
        arrays = {}
        for name, rows in self.arrays.items():
            shape = n_classes, *np.shape(rows)[1:]
            arrays[name] = np.full(shape, NEVER if name == "bias" else 0, np.float32)
            arrays[name][classes] = rows
        return self.stored(self.config, arrays)

    def frozen(self) -> "Layer":
        """Give the same layer, less its means to adapt."""
        return Layer(self.weight, self.bias, LayerConfig(self.config.normalizer))

    def logits(self, X: np.ndarray) -> np.ndarray:
        import torch  # NumPy's threads would spin against those that the solver uses.

        X = normalized(X, self.config.normalizer)
        rows, weight, bias = map(torch.from_numpy, (X, self.weight, self.bias))
        return torch.addmm(bias, rows.float(), weight.T).numpy()

    def adapt(self, X: np.ndarray) -> "Layer":
        """Give the layer for the domain of the unlabelled rows `X`."""
        module = importlib.import_module(f"{__package__}.{_ADAPTERS[self.config.adapter or '']}")
        weight, bias, seen = self.weight.copy(), self.bias.copy(), self.bias > NEVER / 2
        known = {name: rows[seen] for name, rows in self.arrays.items()}
        rows = normalized(X, self.config.normalizer)
        weight[seen], bias[seen] = module.adapted_layer(rows, **known, **self.config.settings)
        return replace(self.frozen(), weight=weight, bias=bias)
