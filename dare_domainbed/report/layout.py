"""The file of `--layout`: how a leaderboard's rows and columns are named, ordered and grouped."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import check_version
from dare_domainbed.toml_files import convert, read_toml

FORMAT = 1
Names = list[str | int]


class Placed(NamedTuple):
    """A row or column: its place before the layout, its name after it, and its group."""

    at: int
    name: str
    group: str


class Axis(msgspec.Struct):
    """The table `[rows]` or `[columns]`. Each key takes the names that `collect` prints without it."""

    order: Names = []
    hide: Names = []
    rename: dict[str, str] = {}
    groups: dict[str, Names] = {}

    def check(self, kind: str, present: Collection[str]) -> None:
        grouped = [str(name) for names in self.groups.values() for name in names]
        for name in map(str, [*self.order, *self.hide, *self.rename, *grouped]):
            if name not in present:
                raise unknown_name(f"{kind} in the layout:", name, present)
        for what, names in (
            ("in two groups", grouped),
            (
                "two " + kind + "s' name",
                [self.rename.get(n, n) for n in present if n not in map(str, self.hide)],
            ),
        ):
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise UserError(f"By the layout, {twice[0]!r} would be {what}.")

    def arrange(self, names: Sequence[str]) -> list[Placed]:
        """Groups come first, as listed. Then comes `order`, and then the rest, as they were."""
        group_of = {str(name): title for title, members in self.groups.items() for name in members}
        titles, order = [*self.groups, ""], [*map(str, self.order), *group_of]
        shown = [at for at, name in enumerate(names) if name not in map(str, self.hide)]
        shown.sort(
            key=lambda at: (
                titles.index(group_of.get(names[at], "")),
                [*order, names[at]].index(names[at]),
            )
        )
        return [
            Placed(at, self.rename.get(names[at], names[at]), group_of.get(names[at], ""))
            for at in shown
        ]


class Layout(msgspec.Struct):
    """The whole file."""

    format: int = FORMAT
    caption: str = ""
    decimals: Annotated[int, msgspec.Meta(ge=0, le=10)] | None = None
    booktabs: bool = False
    rows: Axis = msgspec.field(default_factory=Axis)
    columns: Axis = msgspec.field(default_factory=Axis)


def read_layout(path: Path) -> Layout:
    table = read_toml(path)
    check_version(path, table["format"] if isinstance(table.get("format"), int) else 0, FORMAT)
    for name in ("rows", "columns"):
        if isinstance(axis := table.get(name), dict):
            axis.update(
                {key: [axis[key]] for key in ("order", "hide") if isinstance(axis.get(key), str)}
            )
            convert(axis, Axis, f"[{name}] of {path}")
    return convert(table, Layout, str(path))
