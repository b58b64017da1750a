"""What one cell of text holds: a number, nothing, or a name. And when two cells are the same."""

import re
import unicodedata
from collections.abc import Collection, Iterable

# Programs write these for a missing value.
_MARKS = r"|n[./]?a\.?|na[nt]|null|missing|[?.-]+|#n/a|#[a-z/0]+[!?]|<na>|\\n"
# People write these for one, but each may be a class too.
_WORDS = (
    r"inf|none|nil|unknown|unk|undefined|unassigned|unclassified|ignored?|void|tbd"
    r"|not[ _-]?available"
)
_MARK = re.compile(_MARKS, re.IGNORECASE)
_MARK_OR_WORD = re.compile(f"{_MARKS}|{_WORDS}", re.IGNORECASE)
_NEVER_A_NAME = ("", "nan", "NaN", "NaT", "#N/A", "<NA>", "N/A", "n/a")
_ANSWERS = {"YES", "NO", "TRUE", "FALSE", "OK", "ON", "OFF", "UP", "DOWN"}
_REGIONS = {"EMEA", "APAC", "LATAM"}
# With three zeros, a comma would mark thousands.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:\.0*|,0{0,2})?")
_DECIMAL_NUMBER = re.compile(r"([+-]?)0*([0-9]+)(?:[.,]([0-9]+))?")
_GROUPED_BY_UNDERSCORES = re.compile(r"\s*[+-]?\d{1,3}(_\d{3})+(\.\d*)?\s*")


def as_number(cell: str) -> float | None:
    """Give a cell's number, or None if it has none. Decimals may follow a comma."""
    if "_" in cell and not _GROUPED_BY_UNDERSCORES.fullmatch(cell):
        return None  # Python would read the code 1_2 as 12.
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def as_whole_number(cell: str) -> int | None:
    """Give the number in a cell such as 7, 007 or 7.0, or None for any other cell."""
    match = _WHOLE_NUMBER.fullmatch(cell)
    return int(match[1]) if match else None


def is_missing(cell: str) -> bool:
    """Say whether a cell means "no value" where it stands among measurements."""
    return bool(_MARK_OR_WORD.fullmatch(cell.strip()))


def _are_codes(names: Collection[str]) -> bool:
    """Say whether these are codes such as EU and AS, among which NA may be North America."""
    if not all(name.isupper() for name in names) or set(names) <= _ANSWERS:
        return False
    return any(len(name) == 2 or name in _REGIONS for name in names)


def missing_marks(names: Collection[str]) -> set[str]:
    """Give those of a column's labels or categories that surely stand for a missing value."""
    marks = {name for name in names if name == "None" or _MARK.fullmatch(name)}
    if not marks:
        return marks
    others = [name for name in names if not is_missing(name)]
    if others and all(as_number(name) is not None for name in others):
        return marks
    sure = set(_NEVER_A_NAME)
    if not _are_codes(others):
        sure.update(["NA", "NULL"])
    if not others or any(len(name) > 1 for name in others):  # Among letters, ? is one more sign.
        sure.update(["?", "null"])
    return marks & sure


def identity(cell: str) -> str:
    """Give what two cells share if they are the same: 1.0 is 1, but 007 is not 7, nor 1.10 1.1."""
    text = unicodedata.normalize("NFC", cell).strip()
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def likeness(cell: str) -> str:
    """Give what stays of a cell that is typed again: no case, full stop or leading zeros."""
    text = unicodedata.normalize("NFKC", cell)
    if not text.isprintable():
        text = "".join(letter for letter in text if unicodedata.category(letter)[0] != "C")
    text = identity(text.casefold().strip().removeprefix("'").rstrip("."))
    number = _DECIMAL_NUMBER.fullmatch(text)
    if not number:
        return text
    sign, whole, decimals = number.groups()
    return sign.strip("+") + whole + (f".{decimals}" if decimals else "")


def _saved_by_a_spreadsheet(name: str) -> str:
    """Give a name's likeness after a spreadsheet has dropped the last zero of 1.10."""
    text = likeness(name)
    if "." in text and _DECIMAL_NUMBER.fullmatch(text):
        return text.rstrip("0").rstrip(".")
    return text


class NameFinder:
    """Finds a cell among known names: as it is written, or else as the only one that is like it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, int] = {}
        self._same: dict[str, set[int]] = {}
        self._alike: dict[str, set[int]] = {}
        for place, name in enumerate(names):
            self._exact[name] = place
            self._same.setdefault(identity(name), set()).add(place)
            self._alike.setdefault(likeness(name), set()).add(place)
            self._alike.setdefault(_saved_by_a_spreadsheet(name), set()).add(place)

    def find(self, cell: str) -> int | None:
        """Give the place of the name that a cell means, or None if that is not clear."""
        if cell in self._exact:
            return self._exact[cell]
        places = self._same.get(identity(cell)) or self._alike.get(likeness(cell), set())
        return min(places) if len(places) == 1 else None
