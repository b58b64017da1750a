"""A fitted head as data alone, which can be stored, exported and adapted with no estimator."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
import numpy as np

from dare_domainbed.heads.feature_map import PREFIX, FeatureMap
from dare_domainbed.heads.normalizing import Normalizer, normalized

# The bias of a class that was never seen. It is finite, so that a softmax stays free of NaN.
NEVER = -1e30
# The module that does each adapter's work. They import torch, so they load late.
_ADAPTERS = {
    "whitening": "whitening.mixin",
    "self_training": "tuning.legacy",
    "strategies": "tuning.adapting",
    "templates": "t3a",
}

Arrays = Mapping[str, np.ndarray]
Labelled = tuple[np.ndarray, np.ndarray]


def for_each_class(rows: np.ndarray) -> np.ndarray:
    """Give two classes a row each, where scikit-learn keeps their difference."""
    if len(rows) > 1:
        return rows
    return np.concatenate([-rows, rows]) / 2


def places_among(classes: np.ndarray, labels: Any, n_rows: int) -> np.ndarray:
    """Give each label's place among a head's classes."""
    places = {name: place for place, name in enumerate(classes.tolist())}
    labels = np.ravel(labels).tolist()
    if len(labels) != n_rows:
        raise ValueError(f"There are {n_rows} labelled rows, but {len(labels)} labels.")
    for label in labels:
        if label not in places:
            raise ValueError(f"The label {label!r} is not a class that the head was fitted on.")
    return np.array([places[label] for label in labels], int)


def _module(adapter: str) -> Any:
    """Import the module that does an adapter's work."""
    return importlib.import_module(f"{__package__}.{_ADAPTERS[adapter]}")


class LayerConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a layer has beside its arrays. The default is a plain linear layer."""

    normalizer: Normalizer | None = None
    adapter: Literal["whitening", "self_training", "strategies", "templates"] | None = None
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
    feature_map: FeatureMap | None = None
    """What `X` goes through first, in the place of the config's normalizer."""

    @classmethod
    def of_coefficients(cls, coef: np.ndarray, intercept: np.ndarray) -> "Layer":
        """Give the layer of scikit-learn's `coef_` and `intercept_`."""
        return cls(for_each_class(coef), for_each_class(intercept))

    @classmethod
    def stored(cls, config: LayerConfig, arrays: Arrays) -> "Layer":
        """Give the layer whose `config` and `arrays` these are."""
        state = {name: array for name, array in arrays.items() if not name.startswith(PREFIX)}
        weight = state.pop("weight")
        bias = state.pop("bias")
        return cls(weight, bias, config, state, FeatureMap.stored(arrays))

    @property
    def _by_class(self) -> Arrays:
        """The arrays that have a row for each class."""
        return {"weight": self.weight, "bias": self.bias, **self.state}

    @property
    def arrays(self) -> Arrays:
        """Every array, under the name with which it is stored."""
        if self.feature_map:
            return {**self._by_class, **self.feature_map.arrays}
        return self._by_class

    @property
    def n_features(self) -> int:
        """The width of the rows that the layer takes."""
        return len(self.feature_map.mean) if self.feature_map else self.weight.shape[1]

    def spread(self, classes: np.ndarray, n_classes: int) -> "Layer":
        """Put the rows at the places `classes`. Any other class is never predicted."""
        arrays = self.feature_map.astype(np.float32).arrays if self.feature_map else {}
        for name, rows in self._by_class.items():
            shape = (n_classes, *np.shape(rows)[1:])
            arrays[name] = np.full(shape, NEVER if name == "bias" else 0, np.float32)
            arrays[name][classes] = rows
        return self.stored(self.config, arrays)

    def of_classes(self, classes: np.ndarray) -> "Layer":
        """Give the layer with only the rows at the places `classes`."""
        rows = {name: array[classes] for name, array in self._by_class.items()}
        return replace(self.stored(self.config, rows), feature_map=self.feature_map)

    def frozen(self) -> "Layer":
        """Give the same layer, less its means to adapt."""
        return replace(self, config=LayerConfig(self.config.normalizer), state={})

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Give each row's score for each class."""
        if self.feature_map:
            return self.feature_map.scores(X.astype(np.float32, copy=False), self.weight, self.bias)
        import torch  # NumPy's threads would spin against those that the solver uses.

        rows = torch.from_numpy(normalized(X, self.config.normalizer)).float()
        weight = torch.from_numpy(self.weight)
        return torch.addmm(torch.from_numpy(self.bias), rows, weight.T).numpy()

    @property
    def _seen(self) -> np.ndarray:
        """The places of the classes that the head was fitted on."""
        return np.flatnonzero(self.bias > NEVER / 2)

    def suggest(self, X: np.ndarray, n: int) -> np.ndarray:
        """Give the numbers of the `n` rows of `X` that are most worth labelling, the best first."""
        return _module("strategies").suggested(self.of_classes(self._seen), X, n)

    def adapt(self, X: np.ndarray, labelled: Labelled | None = None) -> "Layer":
        """Give the layer for the domain of the unlabelled rows `X`.

        `labelled` has some rows of that domain, and each one's class as a row of `weight`.
        """
        seen = self._seen
        of_seen = self.of_classes(seen)
        if labelled is not None:
            labelled_rows, labels = labelled
            labelled = labelled_rows, places_among(seen, labels, len(labelled_rows))
        if self.feature_map or labelled is not None:
            adapted = _module("strategies").adapted(of_seen, X, labelled)
            return adapted.spread(seen, len(self.bias))
        module = _module(self.config.adapter or "")
        rows = normalized(X, self.config.normalizer)
        weight = self.weight.copy()
        bias = self.bias.copy()
        weight[seen], bias[seen] = module.adapted_layer(
            rows, **of_seen.arrays, **self.config.settings
        )
        return replace(self.frozen(), weight=weight, bias=bias)
