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
from dare_domainbed.heads.normalizing import Normalizer, scaled

MAX_FEATURES = 65_536
MAX_DOMAINS = 10_000
ROWS_PER_BLOCK = 8_192
# Left unset, sample_weight would be an error in a pipeline that routes it to another step.
FIT_REQUESTS = {"sample_domain": True, "sample_weight": False}
_NUMBERS_IN_CACHE = 2**19
_FLOATS = [np.float64, np.float32, np.float16]
# Under both of these variances, a head's l2 and shrinkage would be too strong at every usual value.
_SMALL_TOTAL_VARIANCE = 1.0
_SMALL_MEAN_VARIANCE = 0.01
# Such features get the total variance of a pretrained ResNet's, or a mean of 1 if that is less.
_USUAL_TOTAL_VARIANCE = 25.0
# The factor becomes part of weights that are stored in float32.
_LARGEST_SCALE = 1e30


class SettingError(ValueError):
    """An argument of a head that no data could be fitted with."""

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(argument, problem)
        self.argument = argument
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.argument} {self.problem}"


def to_numpy(values: Any) -> Any:
    """Turn a torch tensor into a NumPy array, and leave anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    values = values.detach().cpu()
    if values.dtype == torch.bfloat16:  # NumPy has no such type.
        values = values.float()
    return values.numpy()


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Refuse a setting that is no number from `low` to `high`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= float(value) <= high:
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
        raise SettingError(name, f"must be a number {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuse a setting that is none of the `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise SettingError(name, f"must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    """Refuse a setting that is neither true nor false."""
    if not isinstance(value, bool | np.bool_):
        raise SettingError(name, f"must be true or false, not {value!r}.")


def check_count(name: str, value: Any) -> None:
    """Refuse a setting that is no positive integer."""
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
    """Check the arguments of `head.fit`. Give the rows by domain, and `y` as an array."""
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
    if not has_float64(device):
        device = torch.device("cpu")
    domains = Domains(X, rows, device, weights)
    domains.check_finite()
    return domains, y


def _choose_device(asked: Any, X: Any) -> torch.device:
    """Give the device that was asked for, or else the one that `X` is on."""
    if asked is None:
        return X.device if isinstance(X, torch.Tensor) else torch.device("cpu")
    try:
        return torch.empty(0, device=asked).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={asked!r} cannot be used here: {error}") from error


def _check_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    """Give a weight for each row, or refuse `sample_weight`."""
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


def _domain_of_each_row(sample_domain: Any, n_rows: int) -> Sequence[Any]:
    """Give `sample_domain` as a flat sequence, with one domain for None."""
    if sample_domain is None:
        return [0] * n_rows
    if not isinstance(sample_domain, list | tuple):
        array = np.asarray(to_numpy(sample_domain))
        if array.ndim != 1 and array.shape[1:] != (1,):
            raise ValueError(
                f"sample_domain must hold one value a row; its shape is {array.shape}."
            )
        sample_domain = array.ravel().tolist()
    if len(sample_domain) != n_rows:
        raise ValueError(f"sample_domain has {len(sample_domain)} values, but X has {n_rows} rows.")
    return sample_domain


def _rows_by_domain(sample_domain: Any, weights: np.ndarray) -> dict[Any, np.ndarray]:
    """Group the rows, less those of no weight."""
    rows: dict[Any, list[int]] = {}
    for row, name in enumerate(_domain_of_each_row(sample_domain, len(weights))):
        try:
            if isinstance(name, torch.Tensor):  # Each would hash as a domain of its own.
                name = name.item()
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
    weighted_rows = {}
    for name, members in rows.items():
        kept = np.array(members)[weights[members] > 0]
        if len(kept) == 1 and weights[kept[0]] < 2:
            raise ValueError(f"Domain {name!r} has only one row (1 sample); each needs at least 2.")
        if len(kept):
            weighted_rows[name] = kept
    return weighted_rows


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
        self.weights = np.ones(len(X)) if weights is None else weights / weights.max()
        self.totals: list[float] = []
        """Each domain's weight."""
        self.shares: list[torch.Tensor] = []
        """Each row's share of its domain."""
        for members in self.rows:
            total = float(self.weights[members].sum())
            self.totals.append(total)
            self.shares.append(torch.from_numpy(self.weights[members] / total).to(device))

    @cached_property
    def means(self) -> torch.Tensor:
        """Each domain's mean row, in float64."""
        return torch.stack([self._mean(domain) for domain in range(len(self))])

    def __len__(self) -> int:
        return len(self.rows)

    def with_rows(self, X: np.ndarray) -> "Domains":
        """Give the same domains and weights with other features."""
        return Domains(X, dict(zip(self.names, self.rows, strict=True)), self.device, self.weights)

    def _has_negatives(self) -> bool:
        for domain in range(len(self)):
            for block in self.blocks(domain):
                if block.min() < 0:
                    return True
        return False

    def normalized(self) -> tuple["Domains", Normalizer]:
        """Take roots if no feature is negative, and reach a mean variance of 1."""
        rooted = not self._has_negatives()
        rows = Normalizer(rooted, 1.0).array(self.X)
        variance = self.with_rows(rows).mean_variance()
        # Below this, the rows all point one way and differ by their rounding.
        length = variance**-0.5 if variance > 1e-12 / self.n_features else 1.0
        rows *= length
        return self.with_rows(rows), Normalizer(rooted, length)

    def in_usual_unit(self) -> tuple["Domains", float]:
        """Give the rows, scaled up if their variance is very small, and the factor."""
        limit = min(_SMALL_TOTAL_VARIANCE, _SMALL_MEAN_VARIANCE * self.n_features)
        centre = self.means.mean(0)
        variances = torch.zeros_like(centre)
        for domain, shares in enumerate(self.shares):
            start = 0
            for block in self.blocks(domain, torch.float64, small=True):
                block_shares = shares[start : start + len(block)] / len(self)
                variances += block_shares @ block.sub_(centre).square_()
                if variances.sum() >= limit:  # Ordinary features get here within a few blocks.
                    return self, 1.0
                start += len(block)
        # A constant column varies by its rounding, which must not be scaled up to a signal.
        rounding = max(2 * torch.finfo(self.dtype).eps, 1e-12) * centre.abs()
        total = float(variances[variances.sqrt() > rounding].sum())
        if total == 0:
            return self, 1.0
        scale = min(math.sqrt(min(_USUAL_TOTAL_VARIANCE, self.n_features) / total), _LARGEST_SCALE)
        return self.with_rows(scaled(self.X, scale)), scale

    def reweighted(self, factors: np.ndarray) -> "Domains":
        """Multiply each row's weight. Rows and domains that are left with none drop out."""
        rows_by_domain = {}
        for name, rows in zip(self.names, self.rows, strict=True):
            kept = rows[factors[rows] > 0]
            if len(kept):
                rows_by_domain[name] = kept
        return Domains(self.X, rows_by_domain, self.device, self.weights * factors)

    def mean_variance(self) -> float:
        """Give the features' variance about one mean, on average, with domains weighing equally."""
        centre = self.means.mean(0)
        total = centre.new_zeros(())
        for domain in range(len(self)):
            for block in self.weighted_blocks(domain, torch.float64, centre, 1 / len(self)):
                total += block.square().sum()
        return float(total) / self.n_features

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
        mean = self.shares[domain].new_zeros(self.n_features)
        start = 0
        for block in self.blocks(domain, torch.float64, small=True):
            mean.addmv_(block.T, self.shares[domain][start : start + len(block)])
            start += len(block)
        return mean

    def check_finite(self) -> None:
        """Refuse features that hold NaN or infinity."""
        # One bad value spoils its column's mean, so the means are all that need a look.
        if not self.means.isfinite().all():
            column = int((~self.means.isfinite()).any(0).nonzero()[0])
            raise ValueError(f"X contains NaN or infinity, or overflows, in column {column}.")


def as_labels(y: Any) -> Any:
    """Refuse a mixture of types, and give numbers that came as objects a type of their own."""
    y = to_numpy(y)
    # NumPy would turn a NaN in a list of words into the word "nan".
    has_words = isinstance(y, list | tuple) and any(isinstance(label, str | bytes) for label in y)
    array = np.asarray(y, object if has_words else None)
    if y is None or not array.dtype.hasobject:
        return y
    labels = array.ravel().tolist()
    for kind in (Real, np.bool_, str, bytes):
        if all(isinstance(label, kind) for label in labels):
            if kind is str and not has_words:
                return array
            return np.array(array.tolist())
    if len(set(map(type, labels))) > 1:
        raise ValueError("y mixes labels of several types, or has missing ones.")
    return array


def are_numbers_or_text(labels: np.ndarray) -> bool:
    """Say whether scikit-learn takes these labels: it knows no other kinds."""
    return labels.dtype.kind in "biufU" or all(isinstance(label, str) for label in labels.flat)


def encode(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the classes, sorted if they can be, and each row's place among them."""
    if are_numbers_or_text(y):
        check_classification_targets(y)
    elif y.dtype.kind in "mM" and np.isnat(y).any():
        raise ValueError("y has missing labels.")
    with suppress(TypeError):
        return np.unique(y, return_inverse=True)
    places = {label: place for place, label in enumerate(dict.fromkeys(y))}
    return np.fromiter(places, object), np.array([places[label] for label in y])


def check_class_weight(class_weight: Any) -> None:
    """Refuse a `class_weight` that is not None, "balanced" or a mapping of weights."""
    if isinstance(class_weight, Mapping):
        for weight in class_weight.values():
            check_number("class_weight", weight, 0, 1e30)
        return
    is_balanced = isinstance(class_weight, str) and class_weight == "balanced"
    if class_weight is not None and not is_balanced:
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
