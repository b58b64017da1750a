"""Checking what users hand to a head, and serving it to the numerics a domain at a time."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

MAX_FEATURES = 65_536
MAX_DOMAINS = 10_000
ROWS_PER_BLOCK = 8_192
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


def check_features(head: BaseEstimator, X: Any, min_rows: int = 1) -> np.ndarray:
    """Validate the input of a fitted head."""
    return validate_data(
        head, to_numpy(X), reset=False, dtype=_FLOATS[:2], ensure_min_samples=min_rows
    )


def check_training_set(
    head: BaseEstimator, X: Any, y: Any, sample_domain: Any, *, numeric_y: bool = False
) -> tuple["Domains", np.ndarray]:
    device = _choose_device(head.device, X)
    # Finiteness is checked in torch, which does it many times faster on float16.
    X, y = validate_data(
        head, to_numpy(X), to_numpy(y), dtype=_FLOATS, ensure_all_finite=False, y_numeric=numeric_y
    )
    if X.shape[1] > MAX_FEATURES:
        raise ValueError(f"X has {X.shape[1]:,} features; the limit is {MAX_FEATURES:,}.")
    domains = Domains(X, _rows_by_domain(sample_domain, len(X)), device)
    domains.check_finite()
    return domains, y


def _choose_device(asked: Any, X: Any) -> torch.device:
    if asked is None:
        return X.device if isinstance(X, torch.Tensor) else torch.device("cpu")
    try:
        return torch.empty(0, device=asked).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={asked!r} cannot be used here: {error}") from error


def _rows_by_domain(sample_domain: Any, n_rows: int) -> dict[Any, np.ndarray]:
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
    for name, members in rows.items():
        if len(members) < 2:
            raise ValueError(f"Domain {name!r} has only one row (1 sample); each needs at least 2.")
    return {name: np.array(members) for name, members in rows.items()}


class Domains:
    """The rows of `X` by domain. They are copied to the device in blocks, never all at once."""

    def __init__(self, X: np.ndarray, rows: dict[Any, np.ndarray], device: torch.device) -> None:
        self.X = X
        self.names = list(rows)
        self.rows = list(rows.values())
        self.sizes = [len(members) for members in self.rows]
        self.n_features = X.shape[1]
        self.device = device
        self.dtype = torch.float64 if X.dtype == np.float64 else torch.float32
        self.means = torch.stack([self._mean(domain) for domain in range(len(self))])

    def __len__(self) -> int:
        return len(self.rows)

    def blocks(self, domain: int, dtype: torch.dtype | None = None) -> Iterator[torch.Tensor]:
        """Yield the domain's rows in order, as fresh tensors that the caller may change."""
        for start in range(0, self.sizes[domain], ROWS_PER_BLOCK):
            block = self.X[self.rows[domain][start : start + ROWS_PER_BLOCK]]
            yield torch.from_numpy(block).to(self.device, dtype or self.dtype)

    def _mean(self, domain: int) -> torch.Tensor:
        sums = [block.sum(0).double() for block in self.blocks(domain)]
        return torch.stack(sums).sum(0) / self.sizes[domain]

    def check_finite(self) -> None:
        # One bad value spoils its column's mean, so the means are all that need a look.
        if not self.means.isfinite().all():
            column = int((~self.means.isfinite()).any(0).nonzero()[0])
            raise ValueError(f"X contains NaN or infinity, or overflows, in column {column}.")
