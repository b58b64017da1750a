"""What each column of a table is for: a feature, or something that no model can use."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from dare_domainbed.data.doubts import Doubt
from dare_domainbed.data.features import LARGEST_VALUE
from dare_domainbed.data.tabular.cells import missing_marks
from dare_domainbed.data.tabular.leaks import counts_the_rows, is_whole, leaking_columns
from dare_domainbed.data.tabular.table import Table, TextColumn

# With more different texts, a column holds ids or free text, unless the user calls it a feature.
_MOST_CATEGORIES = 200
_MOST_STATED_CATEGORIES = 1_000
# Up to this many different dates, or numbers among words, are categories.
_FEW_VALUES = 20
# A word among numbers that this many rows have is no typing error.
_ROWS_OF_A_CATEGORY = 3
_STEPS_OF_A_SCALE = 10
_MOST = 0.8
_VALUES_SAMPLED = 500

_NAME_OF_AN_ID = re.compile(
    r"|#|unnamed: \d+|(.*[ _.-])?(id|uid|uuid|guid)|idx|index|mrn|row[ _.]?names?"
    r"|(row|sample|image)[ _.]?(id|no|num|number)"
    r"|(case|customer|participant|patient|person|record|subject|user)[ _.]?(id|no|num|number)"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](ID|Id)")
_NAME_OF_AN_ID_OR_A_FEATURE = re.compile(
    r"(.*[ _])?(idx|index|path|file(name)?|name)|row|sample|image"
)
_NAME_OF_A_MEASURE = re.compile(r"(?!row|sample|image).+[ _]index")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)?"
_DATE_OR_TIME = re.compile(
    r"([a-z]{3,9},? )?"
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d{4}[-/]\d\d|\d\d?/\d{4}"
    rf"|(\d\d?\.?[ -]?)?{_MONTH}[ -]?\d{{2,4}}|{_MONTH} \d\d?(st|nd|rd|th)?(,? \d{{4}})?"
    rf"|\d\d?[ -]{_MONTH})"
    rf"(,?[ t]{_TIME} ?(z|utc|[+-]\d\d:?\d\d)?)?|{_TIME}",
    re.IGNORECASE,
)
# A number with a currency before it, a unit after it, or its thousands marked.
_QUANTITY = re.compile(r"[-+(]?([^\w\s]{0,2}) ?-?\d+(?:[.,' \xa0\u202f]\d+)*\s?([^\d]{0,8})")


class Role(Enum):
    """A column's use. The value of one that is left out says why, of one column and of several."""

    NUMBERS = ("holds numbers", "hold numbers")
    CATEGORIES = ("holds categories", "hold categories")
    EMPTY = ("is empty", "are empty")
    CONSTANT = ("is constant", "are constant")
    ID = ("names the rows", "name the rows")
    DATES = ("holds dates or times", "hold dates or times")
    FREE_TEXT = ("holds ids or free text", "hold ids or free text")

    @property
    def is_feature(self) -> bool:
        return self in (Role.NUMBERS, Role.CATEGORIES)


@dataclass(frozen=True)
class _Column:
    """One column to be judged. `y` and `domain` have each row's class and domain."""

    table: Table
    place: int
    y: np.ndarray
    domain: np.ndarray

    @property
    def name(self) -> str:
        return self.table.name(self.place)


def is_named_as_an_id(name: str) -> bool:
    """Say whether a name such as `patient_id` or `rownames` is that of an id."""
    return bool(_NAME_OF_AN_ID.fullmatch(name.casefold()) or _CAMEL_CASE_ID.fullmatch(name))


def may_name_the_rows(name: str) -> bool:
    """Say whether a column of this name may be an id, whose cells must then stay as typed."""
    return is_named_as_an_id(name) or bool(_NAME_OF_AN_ID_OR_A_FEATURE.fullmatch(name.casefold()))


def _count_pairs(values: np.ndarray, domain: np.ndarray) -> int:
    """Count the different values of each domain, and add them up."""
    codes = np.unique(values, return_inverse=True)[1]
    return len(np.unique(codes * (domain.max() + 1) + domain))


def _tells_nothing_new(values: np.ndarray, y: np.ndarray, domain: np.ndarray) -> bool:
    """Say whether a column only repeats the domain or the label, or numbers the rows."""
    if _count_pairs(values, domain) == len(np.unique(domain)):
        return True
    return any(leaking_columns(values[:, None], y, domain))


def _are_days_as_numbers(values: np.ndarray) -> bool:
    """Say whether whole numbers are many dates such as 20240131."""
    if values.min() < 1900_01_01 or values.max() > 2100_12_31:
        return False
    months, days = values // 100 % 100, values % 100
    are_valid = (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)
    return bool(are_valid.all()) and len(np.unique(values)) > _FEW_VALUES


def _judge_numbers(column: _Column) -> Role | Doubt:
    """Judge a column that holds only numbers and missing values."""
    values = column.table.numbers_of(column.place)
    is_filled = ~np.isnan(values)
    y, domain = column.y, column.domain
    if not is_filled.all():
        values, y, domain = values[is_filled], y[is_filled], domain[is_filled]
    if not len(values):
        return Role.EMPTY
    if is_filled.all() and values.min() == values.max():
        return Role.CONSTANT
    if max(-values.min(), values.max()) >= LARGEST_VALUE:  # As a feature, it is refused later.
        return Role.ID if may_name_the_rows(column.name) else Role.NUMBERS
    is_a_measure = bool(_NAME_OF_A_MEASURE.fullmatch(column.name.casefold()))
    may_be_an_id = may_name_the_rows(column.name) and not is_a_measure
    if not is_whole(values):
        return Role.ID if may_be_an_id and (np.diff(values) > 0).mean() > 0.9 else Role.NUMBERS
    if _are_days_as_numbers(values):
        return Role.DATES
    is_named_id = is_named_as_an_id(column.name) and len(np.unique(values)) > 2
    if is_named_id or counts_the_rows(values, domain):
        return Role.ID
    if may_name_the_rows(column.name) and _tells_nothing_new(values, y, domain):
        return Role.ID
    if not may_be_an_id or len(np.unique(values)) <= _STEPS_OF_A_SCALE:
        return Role.NUMBERS
    if _count_pairs(values, domain) == len(values):
        return Role.ID
    text = (
        f"the column {column.name!r} may be an id or a measurement. Leave it out with "
        "--ignore_columns, or name it in --feature_columns."
    )
    return Doubt(text, column=column.name)


def are_dates(values: Sequence[str]) -> bool:
    """Say whether most values are dates or times of day."""
    sample = values[:_VALUES_SAMPLED]
    return sum(bool(_DATE_OR_TIME.fullmatch(value)) for value in sample) >= _MOST * len(sample)


def _are_quantities(words: Sequence[str]) -> bool:
    """Say whether most words are numbers with one unit, such as 12%, $5 or 1,234,567."""
    sample = words[:_VALUES_SAMPLED]
    units: Counter[tuple[str, ...]] = Counter()
    for word in sample:
        match = _QUANTITY.fullmatch(word)
        if match:
            units[match.groups()] += 1
    return bool(units) and max(units.values()) >= _MOST * len(sample)


def _domains_disagree(text: TextColumn, domain: np.ndarray) -> bool:
    """Say whether one domain has only numbers and another only words, as with 0, 1 and no, yes."""
    n_numbers = np.bincount(domain, ~np.isnan(text.numbers)[text.codes])
    n_words = np.bincount(domain, np.isin(text.codes, text.words))
    only_numbers = (n_numbers >= _FEW_VALUES) & (n_words == 0)
    only_words = (n_words >= _FEW_VALUES) & (n_numbers == 0)
    return bool(only_numbers.any() and only_words.any())


def _judge_words_among_numbers(column: _Column, text: TextColumn) -> Role | Doubt | None:
    """Judge a column of numbers with words among them. Give None if it is one of words."""
    counts = text.counts()
    is_number = ~np.isnan(text.numbers)
    if len(text.words) <= _FEW_VALUES and _domains_disagree(text, column.domain):
        problem = f"the column {column.name} has numbers in one domain, and text in another"
        return Doubt(f"{problem}. Write it alike in all.", column=column.name)
    in_most_rows = counts[is_number].sum() > counts[text.words].sum()
    if not in_most_rows and is_number.sum() <= max(_FEW_VALUES, len(text.words)):
        return None
    n_values = is_number.sum() + len(text.words)
    if n_values <= _FEW_VALUES and counts[text.words].min() >= _ROWS_OF_A_CATEGORY:
        return Role.CATEGORIES  # Such as 0, 1, 2 and 3+.
    words = [text.values[value] for value in text.words]
    if len(words) > max(_FEW_VALUES, n_values / 10) and not _are_quantities(words):
        return Role.FREE_TEXT  # Such as tickets, of which some have letters.
    problem = f"{column.table.first_word(column.place)}, though other cells are"
    if len(words) > 1:
        problem += f". So it is with {len(words) - 1:,} more, such as {words[1]!r}"
    remedy = "Correct it, or name the column in --feature_columns if all are categories"
    return Doubt(f"{problem}. {remedy}.", column=column.name)


def _too_many_categories(column: _Column, n_values: int) -> Doubt:
    """Give the doubt about a measurement that is written as text."""
    text = (
        f"{column.table.first_word(column.place)}, and its {n_values:,} different values are too "
        "many for categories. Save plain numbers, with no unit and no mark for thousands."
    )
    return Doubt(text, column=column.name)


def _judge_words(column: _Column) -> Role | Doubt:
    """Judge a column in which some cell is a word."""
    text = column.table.text(column.place)
    marks = missing_marks(text.values)
    values = [value for value in text.values if value not in marks]
    if len(text.values) == 1:
        return Role.CONSTANT
    if is_named_as_an_id(column.name) and len(values) > 2:
        return Role.ID
    if are_dates(values):
        return Role.CATEGORIES if len(values) <= _FEW_VALUES else Role.DATES
    role = _judge_words_among_numbers(column, text)
    if role:
        return role
    if len(values) > _FEW_VALUES and _are_quantities([text.values[word] for word in text.words]):
        return _too_many_categories(column, len(values))
    is_filled = ~np.isin(text.codes, [text.values.index(mark) for mark in marks])
    codes, domain = text.codes[is_filled], column.domain[is_filled]
    if may_name_the_rows(column.name):
        are_many = len(values) >= len(codes) / 10
        if are_many or _tells_nothing_new(codes, column.y[is_filled], domain):
            return Role.ID
    if len(values) > min(_MOST_CATEGORIES, len(column.table) // 2):
        return Role.FREE_TEXT
    if len(values) > _FEW_VALUES and _count_pairs(codes, domain) >= 0.98 * len(codes):
        return Role.FREE_TEXT  # No two rows of a domain share a value.
    return Role.CATEGORIES


def judge(
    table: Table, place: int, y: np.ndarray, domain: np.ndarray, is_stated: bool
) -> Role | Doubt:
    """Give a column's role, or the doubt about it. `is_stated`: the user calls it a feature."""
    column = _Column(table, place, y, domain)
    if not table.has_words(place):
        return Role.NUMBERS if is_stated else _judge_numbers(column)
    if not is_stated:
        return _judge_words(column)
    text = table.text(place)
    values = [value for value in text.values if value]
    most = _MOST_STATED_CATEGORIES
    if are_dates(values) or _are_quantities(values):
        most = _FEW_VALUES  # Beyond that it is a measurement, and categories would hide its order.
    return _too_many_categories(column, len(values)) if len(values) > most else Role.CATEGORIES
