"""Numbers such as -9999 that stand for a missing value, and lie far outside the real ones."""

import re

import numpy as np

# Runs of nines, the survey codes beside them such as 997 and 888, and the limits of 16 bits.
_CODE = re.compile(r"-?(9{2,}(\.9+)?|9{2,}[78]|8{3,}|7{3,})|-9|-9[78]|9[78]|-32768|-?32767|65535")
# A column has at most a few codes, as with 997, 998 and 999 for three kinds of no answer.
_MOST_CODES = 4
# Nines of this size are negative in no column that is otherwise positive.
_SURE_NEGATIVE = -99


def _digits(value: float) -> str:
    return f"{value:.12g}"


def looks_like_a_code(value: float) -> bool:
    return bool(_CODE.fullmatch(_digits(value)))


def lies_far_outside(value: float, low: float, high: float) -> bool:
    """Say whether a value is further from a column's range than that range is wide."""
    if value <= _SURE_NEGATIVE and low >= 0:
        return True
    return max(low - value, value - high) > high - low


def _outermost_codes(values: np.ndarray) -> list[float]:
    """Give the codes at the start of a column's different values, which are sorted either way."""
    codes: list[float] = []
    for count, value in enumerate(values[:_MOST_CODES], 1):
        rest = values[count:]
        if not looks_like_a_code(value) or len(rest) < 2:
            break
        if lies_far_outside(value, rest.min(), rest.max()):
            codes = values[:count].tolist()
    return codes


def missing_codes(column: np.ndarray) -> list[float]:
    """Give the codes for a missing value in a column of numbers, which may have NaN."""
    lowest, highest = np.fmin.reduce(column), np.fmax.reduce(column)
    if not (looks_like_a_code(lowest) or looks_like_a_code(highest)):
        return []
    values = np.unique(column[~np.isnan(column)])
    if all(_digits(value).endswith("9") for value in values):
        return []  # These are prices, such as 19, 49 and 999.
    # A code at one end must not widen the range by which the other end is judged.
    low_codes = _outermost_codes(values[:-1] if looks_like_a_code(highest) else values)
    high_codes = _outermost_codes(values[len(low_codes) :][::-1])
    return sorted(low_codes + high_codes)
