"""Tables as releases 1 to 3 read them, so that their stored heads find their features again.

Those releases kept constant columns and codes for missing values, and left out only columns that
were named like ids. Which of those they left out need not be judged again, since a head's record
has the digest of the right answer.
"""

import re
from collections.abc import Iterator
from itertools import combinations, islice

from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.features import FileContents
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.leaks import is_whole
from dare_domainbed.data.tabular.table import Table
from dare_domainbed.data.tabular.training import LabelledTable, feature_columns, numbers_if_whole

_NAMED_LIKE_AN_ID = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(id|idx|index|path|file(name)?|name)"
    r"|(row|sample|image)[ _]?(id|no|num|number)?"
)
_NAMED_LIKE_A_MEASURE = re.compile(r"(?!row|sample|image).+[ _]index")
_MOST_READINGS = 64


def _may_have_been_kept(table: Table, place: int) -> bool:
    """Say whether release 3 could take a column that is named like an id for a feature."""
    if _NAMED_LIKE_A_MEASURE.fullmatch(column_key(table.names[place])):
        return True
    return not table.has_words(place) and not is_whole(table.numbers_of(place))


def _choices(places: list[int]) -> Iterator[tuple[int, ...]]:
    """Give every choice among these columns: none, all, and then the rest, the largest first."""
    yield ()
    for count in range(len(places), 0, -1):
        yield from combinations(places, count)


def earlier_readings(labelled: LabelledTable, columns: Columns) -> Iterator[FileContents]:
    """Give each way in which an earlier release may have read this table."""
    table = labelled.table
    names = [table.name(place) for place in labelled.other_places]
    ignored, stated = among(names, columns.ignore), among(names, columns.features)
    features, like_ids = [], []
    for place, is_ignored, is_stated in zip(labelled.other_places, ignored, stated, strict=True):
        if is_ignored:
            continue
        if _NAMED_LIKE_AN_ID.fullmatch(column_key(table.names[place])) and not is_stated:
            like_ids.append(place)
        else:
            features.append(place)
    is_folder = table.files is not None
    domain = (
        labelled.domains.cells().astype(str) if is_folder else numbers_if_whole(labelled.domains)
    )
    uncertain = [place for place in like_ids if _may_have_been_kept(table, place)]
    for kept in islice(_choices(uncertain), _MOST_READINGS):
        places = sorted([*features, *kept])
        texts = {place: table.text(place) for place in places if table.has_words(place)}
        X, categories = feature_columns(table, places, texts)
        row_names = None
        for place in like_ids:
            if place not in kept and not is_folder and any(table.typed(place)):
                row_names = table.typed(place).astype(str)
                break
        yield FileContents(
            X,
            numbers_if_whole(labelled.labels),
            domain,
            columns=[table.name(place) for place in places],
            all_columns=names,
            row_names=row_names,
            is_table=True,
            categories=categories,
        )
