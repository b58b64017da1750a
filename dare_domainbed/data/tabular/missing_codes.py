"""Numbers such as -9999 that stand for a missing value, and lie far outside the real ones."""

import re

import numpy as np

# Runs of nines, the survey codes beside them such as 997 and 888, and the limits of 16 bits.
_CODE = re.compile(r"-?(9{2,}(\.9+)?|9{2,}[78]|8{3,}|7{3,})|-9|-9[78]|9[78]|-32768|-?32767|65535")
# A column has at most a few codes, as with 997, 998 and 999 for three kinds of no answer.
_MOST_CODES = 4
# Nines of this size are negative in no column that is otherwise positive.
_SURE_NEGATIVE = -99
_EXACT_IN_FLOAT32 = 1e7
# Any other value is a code if this many rows repeat it, this many ranges from the other values.
_REPEATS = 3
_RANGES = 3
_FEWEST_OTHER_VALUES = 4
# Below a column that is otherwise positive, a code may lie this share of its range away.
NEAR_SHARE = 0.2


def _digits(value: float) -> str:
    """Write a number as it was typed, also if it has been through float32."""
    if abs(value) < _EXACT_IN_FLOAT32 and float(np.float32(value)) == float(value):
        return f"{value:.7g}"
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


def _usual_codes(values: np.ndarray) -> list[float]:
    """Give the codes such as -9999 among a column's different values, which are sorted."""
    if len(values) == 2:
        is_sure = looks_like_a_code(values[0]) and values[0] <= _SURE_NEGATIVE < values[1]
        return [float(values[0])] if is_sure else []
    if all(_digits(value).endswith("9") for value in values):
        return []  # These are prices, such as 19, 49 and 999.
    # A code at one end must not widen the range by which the other end is judged.
    low_codes = _outermost_codes(values[:-1] if looks_like_a_code(values[-1]) else values)
    return low_codes + _outermost_codes(values[len(low_codes) :][::-1])


def _lone_values(values: np.ndarray, counts: np.ndarray) -> list[float]:
    """Give a column's lowest or highest value if some rows repeat it, far from all the others."""
    if len(values) <= _FEWEST_OTHER_VALUES:
        return []
    lone = []
    for end in (0, -1):
        value, others = float(values[end]), np.delete(values, end)
        gap, width = max(others[0] - value, value - others[-1]), others[-1] - others[0]
        is_far = gap > _RANGES * width
        if value == 9:  # After a scale of 1 to 5.
            is_far = gap >= width
        elif value == -1 and others[0] > 1:
            is_far = gap >= NEAR_SHARE * width
        if is_far and _REPEATS <= counts[end] <= counts.sum() / 2:
            lone.append(value)
    return lone


def missing_codes(column: np.ndarray) -> list[float]:
    """Give the codes for a missing value in a column of numbers, which may have NaN."""
    ends = [np.fmin.reduce(column), np.fmax.reduce(column)]
    if not any(looks_like_a_code(end) or (column == end).sum() >= _REPEATS for end in ends):
        return []
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    return sorted(_usual_codes(values) or _lone_values(values, counts))
