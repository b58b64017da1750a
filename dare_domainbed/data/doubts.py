"""What is doubtful in a user's data: one refusal for all of it, with the flags that settle it."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.notices import warn

# What `--allow CODE` accepts. Records and models keep these codes.
CODES = {
    "recurring-id": "the same ids occur in several domains",
    "repeated-rows": "many examples repeat another",
    "odd-label": "a label or a domain looks like a mark for a missing one",
    "numeric-label": "the label looks like a measurement",
    "label-mismatch": "the domains seem to label their classes in different ways",
    "similar-names": "names differ only in how they are written",
    "split-domains": "two domains seem to be splits of one",
    "extreme-value": "a value far outside its column is a measurement, and no code for missing",
    "missing-code": "a new table has a code for a missing value, which then counts as empty",
    "not-a-number": "a new table has words among numbers, which then count as empty",
    "shifted-column": "a column of a new table is far from what the training domains showed",
    "empty-column": "a column of a new table is empty, though it was not in training",
    "new-categories": "most of a column's categories in a new table are unknown to the model",
}


@dataclass(frozen=True)
class Doubt:
    """A finding about the data, and how the user can settle it.

    `--allow` with its `code` accepts it, and `--ignore_columns` with its `column` removes it. One
    that has neither is surely wrong, and must be corrected in the data.
    """

    text: str
    code: str | None = None
    column: str | None = None


def check_codes(codes: Iterable[str]) -> None:
    """Refuse a code that `--allow` does not know."""
    for code in codes:
        if code not in CODES:
            raise unknown_name("code in --allow:", code, CODES)


def _flags_to_add(doubts: Sequence[Doubt]) -> str:
    """Give the flags that settle these doubts, quoted for a shell."""
    codes = dict.fromkeys(doubt.code for doubt in doubts if doubt.code)
    columns = dict.fromkeys(doubt.column for doubt in doubts if doubt.column)
    words: list[str] = []
    if codes:
        words += ["--allow", *codes]
    if columns:
        words.append("--ignore_columns")
        for column in columns:
            # A leading space keeps a name such as -x from being taken for a flag.
            words.append(f" {column}" if column.startswith("-") else column)
    return shlex.join(words)


def _sentence(place: object, doubt: Doubt) -> str:
    """Put a doubt's place before it. Its text may be a clause, or a whole sentence."""
    return f"{place}: {doubt.text}" if doubt.text[0].isupper() else f"In {place}, {doubt.text}"


def refuse_unless_allowed(place: object, doubts: Iterable[Doubt], allowed: Collection[str]) -> None:
    """Warn of the doubts that the user allowed, and refuse all the others in one message."""
    unsettled = []
    for doubt in dict.fromkeys(doubts):
        if doubt.code in allowed:
            warn(f"{_sentence(place, doubt)} This was allowed as {doubt.code}.")
        else:
            unsettled.append(doubt)
    if not unsettled:
        return
    if len(unsettled) == 1:
        lines = [_sentence(place, unsettled[0])]
    else:
        lines = [f"In {place}, there are {len(unsettled)} findings:"]
        lines += [f"- {doubt.text[0].upper()}{doubt.text[1:]}" for doubt in unsettled]
    flags = _flags_to_add(unsettled)
    if flags:
        if all(doubt.code or doubt.column for doubt in unsettled):
            lines.append("To go on with the data as it is, add:")
        else:
            lines.append("Correct what no flag settles. To go on with the rest as it is, add:")
        lines.append(f"  {flags}")
    raise UserError("\n".join(lines))
