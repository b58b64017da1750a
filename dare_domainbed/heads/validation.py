"""Checking what users hand to a head, and serving it to the numerics a domain at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, validate_data

from dare_domainbed.heads.linalg import has_float64
from dare_domainbed.heads.normalizing import Normalizer

MAX_FEATURES = 65_536
MAX_DOMAINS = 10_000
ROWS_PER_BLOCK = 8_192
# Left unset, sample_weight would be an error in a pipeline that routes it to another step.
FIT_REQUESTS = {"sample_domain": True, "sample_weight": False}
_NUMBERS_IN_CACHE = 2**19
_FLOATS = [np.float64, np.float32, np.float16]


class SettingError(ValueError):
    """An argument of a head that no data could be fitted with."""

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(argument, problem)
        self.argument, self.problem = argument, problem

    def __str__(self) -> str:
        return f"{self.argument} {self.problem}"


def to_numpy(values: Any) -> Any:
    """Turn a torch tensor into a NumPy array, and leave anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
        raise SettingError(name, f"must be a number {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(name, f"must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise SettingError(name, f"must be true or false, not {value!r}.")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise SettingError(name, f"must be a positive integer, not {value!r}.")


def check_features(head: BaseEstimator, X: Any, min_rows: int = 1) -> np.ndarray:
    """Validate the input of a fitted head."""
    return validate_data(
        head, to_numpy(X), reset=False, dtype=_FLOATS[:2], ensure_min_samples=min_rows
    )


def check_training_set(
    head: BaseEstimator,
    X: Any,
    y: Any,
    sample_domain: Any,
    sample_weight: Any,
    *,
    numeric_y: bool = False,
) -> tuple["Domains", np.ndarray]:
    device = _choose_device(head.device, X)
    # Finiteness is checked in torch, which does it many times faster on float16.
    X, y = validate_data(
        head, to_numpy(X), to_numpy(y), dtype=_FLOATS, ensure_all_finite=False, y_numeric=numeric_y
    )
    if X.shape[1] > MAX_FEATURES:
        raise ValueError(f"X has {X.shape[1]:,} features; the limit is {MAX_FEATURES:,}.")
    weights = _check_weights(sample_weight, len(X))
    rows = _rows_by_domain(sample_domain, weights)
    # Every fit is checked in float64, which MPS lacks.
    domains = Domains(X, rows, device if has_float64(device) else torch.device("cpu"), weights)
    domains.check_finite()
    return domains, y


def _choose_device(asked: Any, X: Any) -> torch.device:
    if asked is None:
        return X.device if isinstance(X, torch.Tensor) else torch.device("cpu")
    try:
        return torch.empty(0, device=asked).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={asked!r} cannot be used here: {error}") from error


def _check_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    if isinstance(sample_weight, Real):
        sample_weight = [sample_weight] * n_rows
    weights = check_array(
        to_numpy(sample_weight), dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    if weights.min() < 0:
        raise ValueError(f"sample_weight[{weights.argmin()}] is negative.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero; at least one must be non-zero.")
    return weights


def _rows_by_domain(sample_domain: Any, weights: np.ndarray) -> dict[Any, np.ndarray]:
    """Group the rows, less those of no weight."""
    n_rows = len(weights)
    if sample_domain is None:
        sample_domain = [0] * n_rows
    if not isinstance(sample_domain, list | tuple):
        array = np.asarray(to_numpy(sample_domain))
        if array.ndim != 1 and array.shape[1:] != (1,):
            raise ValueError(
                f"sample_domain must hold one value a row; its shape is {array.shape}."
            )
        sample_domain = array.ravel().tolist()
    if len(sample_domain) != n_rows:
        raise ValueError(f"sample_domain has {len(sample_domain)} values, but X has {n_rows} rows.")
    rows: dict[Any, list[int]] = {}
    for row, name in enumerate(sample_domain):
        try:
            # Tensors hash by identity, so each would become a domain of its own.
            name = name.item() if isinstance(name, torch.Tensor) else name
            missing = name is None or name != name or name in (math.inf, -math.inf)
            rows.setdefault(name, []).append(row)
        except (TypeError, ValueError, RuntimeError):
            missing = True
        if missing:
            raise ValueError(f"sample_domain[{row}] is {name!r}: NaN, missing or not a name.")
    if len(rows) > MAX_DOMAINS:
        raise ValueError(
            f"sample_domain names {len(rows):,} domains; the limit is {MAX_DOMAINS:,}."
        )
    kept = {name: np.array(members)[weights[members] > 0] for name, members in rows.items()}
    for name, members in kept.items():
        if len(members) == 1 and weights[members[0]] < 2:
            raise ValueError(f"Domain {name!r} has only one row (1 sample); each needs at least 2.")
    return {name: members for name, members in kept.items() if len(members)}


class Domains:
    """The rows of `X` by domain. They are copied to the device in blocks, never all at once."""

    def __init__(
        self,
        X: np.ndarray,
        rows: dict[Any, np.ndarray],
        device: torch.device,
        weights: np.ndarray | None = None,
    ) -> None:
        self.X = X
        self.names = list(rows)
        self.rows = list(rows.values())
        self.sizes = [len(members) for members in self.rows]
        self.n_features = X.shape[1]
        self.device = device
        self.dtype = torch.float64 if X.dtype == np.float64 else torch.float32
        self.weights = weights = np.ones(len(X)) if weights is None else weights / weights.max()
        self.totals = [float(weights[members].sum()) for members in self.rows]
        self.shares = [
            torch.from_numpy(weights[members] / total).to(device)
            for members, total in zip(self.rows, self.totals, strict=True)
        ]
        """Each row's share of its domain."""

    @cached_property
    def means(self) -> torch.Tensor:
        return torch.stack([self._mean(domain) for domain in range(len(self))])

    def __len__(self) -> int:
        return len(self.rows)

    def with_rows(self, X: np.ndarray) -> "Domains":
        """Give the same domains and weights with other features."""
        return Domains(X, dict(zip(self.names, self.rows, strict=True)), self.device, self.weights)

    def normalized(self) -> tuple["Domains", Normalizer]:
        """Take roots if no feature is negative, and reach a mean variance of 1."""
        rooted = not any(block.min() < 0 for e in range(len(self)) for block in self.blocks(e))
        units = Normalizer(rooted, 1.0).array(self.X)
        variance = self.with_rows(units).mean_variance()
        # Below this, the rows all point one way and differ by their rounding.
        length = variance**-0.5 if variance > 1e-12 / self.n_features else 1.0
        units *= length
        return self.with_rows(units), Normalizer(rooted, length)

    def reweighted(self, factors: np.ndarray) -> "Domains":
        """Multiply each row's weight. Rows and domains that are left with none drop out."""
        kept = (rows[factors[rows] > 0] for rows in self.rows)
        rows = {name: one for name, one in zip(self.names, kept, strict=True) if len(one)}
        return Domains(self.X, rows, self.device, self.weights * factors)

    def mean_variance(self) -> float:
        """The features' variance about one mean, on average, with domains weighing equally."""
        centre = self.means.mean(0)
        squares = (
            block.square().sum()
            for e in range(len(self))
            for block in self.weighted_blocks(e, torch.float64, centre, 1 / len(self))
        )
        return float(sum(squares)) / self.n_features

    def blocks(
        self, domain: int, dtype: torch.dtype | None = None, *, small: bool = False
    ) -> Iterator[torch.Tensor]:
        """Yield the domain's rows in order, as fresh tensors that the caller may change.

        `small` blocks stay in a CPU's cache, which pays when there is little to do with each.
        """
        size = ROWS_PER_BLOCK
        if small and self.device.type == "cpu":
            size = min(size, _NUMBERS_IN_CACHE // self.n_features + 1)
        for start in range(0, self.sizes[domain], size):
            block = self.X[self.rows[domain][start : start + size]]
            yield torch.from_numpy(block).to(self.device).to(dtype or self.dtype)

    def weighted_blocks(
        self, domain: int, dtype: torch.dtype, centre: torch.Tensor | float, total: float
    ) -> Iterator[torch.Tensor]:
        """Yield blocks whose Gram matrix is `total` times the scatter about `centre`."""
        scales = (total * self.shares[domain]).sqrt().to(dtype).split(ROWS_PER_BLOCK)
        for block, scale in zip(self.blocks(domain, dtype), scales, strict=True):
            yield block.sub_(centre).mul_(scale[:, None])

    def _mean(self, domain: int) -> torch.Tensor:
        mean, start = self.shares[domain].new_zeros(self.n_features), 0
        for block in self.blocks(domain, torch.float64, small=True):
            mean.addmv_(block.T, self.shares[domain][start : start + len(block)])
            start += len(block)
        return mean

    def check_finite(self) -> None:
        # One bad value spoils its column's mean, so the means are all that need a look.
        if not self.means.isfinite().all():
            column = int((~self.means.isfinite()).any(0).nonzero()[0])
            raise ValueError(f"X contains NaN or infinity, or overflows, in column {column}.")


def as_labels(y: Any) -> Any:
    """Refuse a mixture of types, and give numbers that came as objects a type of their own."""
    y = to_numpy(y)
    # NumPy would turn a NaN in a list of words into the word "nan".
    words = isinstance(y, list | tuple) and any(isinstance(label, str | bytes) for label in y)
    if y is None or not (array := np.asarray(y, object if words else None)).dtype.hasobject:
        return y
    labels = array.ravel().tolist()
    for kind in (Real, np.bool_, str, bytes):
        if all(isinstance(label, kind) for label in labels):
            return array if kind is str and not words else np.array(array.tolist())
    if len(set(map(type, labels))) > 1:
        raise ValueError("y mixes labels of several types, or has missing ones.")
    return array


def are_usual(labels: np.ndarray) -> bool:
    """Say whether scikit-learn takes these labels: it knows numbers and text only."""
    return labels.dtype.kind in "biufU" or all(isinstance(label, str) for label in labels.flat)


def encode(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the classes, sorted if they can be, and each row's place among them."""
    if are_usual(y):
        check_classification_targets(y)
    elif y.dtype.kind in "mM" and np.isnat(y).any():
        raise ValueError("y has missing labels.")
    with suppress(TypeError):
        return np.unique(y, return_inverse=True)
    places = {label: place for place, label in enumerate(dict.fromkeys(y))}
    return np.fromiter(places, object), np.array([places[label] for label in y])


def check_class_weight(class_weight: Any) -> None:
    if isinstance(class_weight, Mapping):
        for weight in class_weight.values():
            check_number("class_weight", weight, 0, 1e30)
    elif class_weight is not None and not (
        isinstance(class_weight, str) and class_weight == "balanced"
    ):
        raise SettingError(
            "class_weight", f"must be 'balanced' or a weight for each class, not {class_weight!r}."
        )


def weights_of_classes(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Give a factor for each class, whose rows weigh `totals` so far."""
    if not isinstance(class_weight, Mapping):
        return 1 / totals
    labels = classes.tolist()
    # JSON and TOML have only text for keys.
    weights = [class_weight.get(label, class_weight.get(str(label))) for label in labels]
    strays = class_weight.keys() - {*labels, *map(str, labels)}
    if strays and None in weights:
        raise ValueError(
            f"class_weight names {sorted(map(repr, strays))[0]}, which is not in y, and leaves out "
            f"{labels[weights.index(None)]!r}."
        )
    return np.array([1.0 if weight is None else float(weight) for weight in weights])
