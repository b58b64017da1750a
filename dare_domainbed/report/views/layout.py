"""The file of `--layout`: how a leaderboard's rows and columns are named, ordered and grouped."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import check_version
from dare_domainbed.toml_files import convert, read_toml

FORMAT = 1
FIRST_COLUMN = "Algorithm"


class Placed(NamedTuple):
    """A row or column: its place before the layout, its name after it, and its group."""

    at: int
    name: str
    group: str


def _refuse_repeats(names: Iterable[str], problem: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"In the layout, {name!r} {problem}.")


class Axis(msgspec.Struct):
    """The table `[rows]` or `[columns]`. It takes the names that `collect` prints without it."""

    order: list[str] = []
    hide: list[str] = []
    rename: dict[str, str] = {}
    groups: dict[str, list[str]] = {}

    def _mapped(self, change: Callable[[str], str]) -> "Axis":
        return Axis(
            list(map(change, self.order)),
            list(map(change, self.hide)),
            # Where a name is given both alone and with its dataset, the longer wins.
            {change(name): self.rename[name] for name in sorted(self.rename, key=len)},
            {title: list(map(change, names)) for title, names in self.groups.items()},
        )

    def within(self, dataset: str) -> "Axis":
        """Give the axis for one dataset's table, in which `PACS/A` is `A`."""
        return self._mapped(lambda name: name.removeprefix(f"{dataset}/"))

    def translated(self, names: Mapping[str, str]) -> "Axis":
        return self._mapped(lambda name: names.get(name, name))

    def placing(self) -> list[str]:
        return [*self.order, *self.hide, *chain(*self.groups.values())]

    def check_known(self, noun: str, known: Collection[str], also: Collection[str] = ()) -> None:
        for name in (*self.placing(), *self.rename):
            if name not in known and name not in also:
                raise unknown_name(f"{noun} in the layout:", name, known)

    def check_on(self, noun: str, names: Sequence[str]) -> None:
        """Refuse what would be ambiguous in a table of these rows or columns."""
        _refuse_repeats(self.order, "is twice in an order")
        _refuse_repeats(chain(*self.groups.values()), "is grouped twice")
        shown = self.arrange(list(dict.fromkeys(names)))
        # Under two groups' titles, one name can serve twice.
        labelled = (f"{one.group}: {one.name}" if one.group else one.name for one in shown)
        _refuse_repeats(labelled, f"would name two {noun}s")

    def name_of(self, name: str) -> str:
        return self.rename.get(name, name)

    def flat_name(self, placed: Placed) -> str:
        """Where groups have no titles, a name that serves twice must carry its group's."""
        is_shared = (
            sum(placed.name == self.name_of(name) for name in {*self.rename, placed.name}) > 1
        )
        return f"{placed.group}: {placed.name}" if is_shared and placed.group else placed.name

    def arrange(self, names: Sequence[str]) -> list[Placed]:
        """Those in `order` come first, then those in groups, and then the rest as they were.

        A group stays together, where its first member stands.
        """
        group_of = {name: title for title, members in self.groups.items() for name in members}
        listed = list(dict.fromkeys([*self.order, *group_of]))

        def place(at: int) -> tuple[int, int]:
            if (name := names[at]) not in listed:
                return len(listed), at
            mates = self.groups[group_of[name]] if name in group_of else [name]
            return min(map(listed.index, mates)), listed.index(name)

        shown = sorted((at for at, name in enumerate(names) if name not in self.hide), key=place)
        return [Placed(at, self.name_of(names[at]), group_of.get(names[at], "")) for at in shown]


class Layout(msgspec.Struct):
    """The whole file."""

    format: int = FORMAT
    caption: str = ""
    decimals: Annotated[int, msgspec.Meta(ge=0, le=10)] | None = None
    booktabs: bool = False
    rows: Axis = msgspec.field(default_factory=Axis)
    columns: Axis = msgspec.field(default_factory=Axis)

    def check(
        self, rows: Sequence[str], tables: Sequence[tuple[str, Sequence[str], Sequence[str]]]
    ) -> None:
        """`tables` has each one's dataset, its domains, and all of its headers."""
        self.rows.check_known("row", rows)
        self.rows.check_on("row", rows)
        if FIRST_COLUMN in self.columns.placing():
            raise UserError(f"A layout can rename the column {FIRST_COLUMN}, but it stays first.")
        bare = [FIRST_COLUMN, *(name for *_, headers in tables for name in headers)]
        full = [f"{dataset}/{name}" for dataset, _, headers in tables for name in headers]
        self.columns.check_known("column", bare, full)
        for dataset, _, headers in tables:
            self.columns.within(dataset).check_on("column", [FIRST_COLUMN, *headers])
        for name in self.columns.rename:  # C is Cartoon in PACS, and Caltech in VLCS.
            holders = {tuple(envs): dataset for dataset, envs, _ in tables if name in envs}
            if len(holders) > 1:
                choices = " or ".join(f'"{dataset}/{name}"' for dataset in holders.values())
                raise UserError(f"Several datasets have a column {name}. Rename {choices}.")


def _names(value: Any) -> Any:
    """A name may stand without a list, and a domain such as 15 without quotes."""
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in names]


def read_layout(path: Path) -> Layout:
    table = read_toml(path)
    check_version(path, table["format"] if isinstance(table.get("format"), int) else 0, FORMAT)
    for name in ("rows", "columns"):
        if isinstance(axis := table.get(name), dict):
            axis.update({key: _names(axis[key]) for key in ("order", "hide") if key in axis})
            if isinstance(groups := axis.get("groups"), dict):
                axis["groups"] = {title: _names(names) for title, names in groups.items()}
            for key, value in (
                axis["rename"].items() if isinstance(axis.get("rename"), dict) else ()
            ):
                if not isinstance(value, str):
                    raise UserError(
                        f"In [{name}.rename] of {path}, {key} must be given a name in quotes. A "
                        "name with a dot needs quotes before the = too."
                    )
            convert(axis, Axis, f"[{name}] of {path}")
    return convert(table, Layout, str(path))
