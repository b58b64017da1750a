"""The file of `--layout`: how a leaderboard's rows and columns are named, ordered and grouped."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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

    index_before: int
    name: str
    group: str

    @property
    def name_with_group(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


class TableColumns(NamedTuple):
    """The names that a layout may use for the columns of one table."""

    dataset: str
    domains: Sequence[str]
    headers: Sequence[str]
    """All of them but the first, and so the domains too."""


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
        """Give a copy that refers to each row or column by a changed name."""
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

    def _grouped_names(self) -> list[str]:
        names = []
        for members in self.groups.values():
            names += members
        return names

    def placed_names(self) -> list[str]:
        """Give the names that it orders, hides or groups."""
        return [*self.order, *self.hide, *self._grouped_names()]

    def check_known(self, noun: str, known: Collection[str], also: Collection[str] = ()) -> None:
        """Refuse a name that is neither `known` nor among `also`. The error lists the former."""
        for name in (*self.placed_names(), *self.rename):
            if name not in known and name not in also:
                raise unknown_name(f"{noun} in the layout:", name, known)

    def check_on(self, noun: str, names: Sequence[str]) -> None:
        """Refuse what would be ambiguous in a table of these rows or columns."""
        _refuse_repeats(self.order, "is twice in an order")
        _refuse_repeats(self._grouped_names(), "is grouped twice")
        shown = self.arrange(list(dict.fromkeys(names)))
        # Under two groups' titles, one name can serve twice.
        _refuse_repeats([placed.name_with_group for placed in shown], f"would name two {noun}s")

    def name_of(self, name: str) -> str:
        return self.rename.get(name, name)

    def flat_name(self, placed: Placed, shown: Sequence[Placed]) -> str:
        """Give a name that needs no group's title above it. One that serves twice has it."""
        in_layout = list(self.rename.values()).count(placed.name)
        in_table = [other.name for other in shown].count(placed.name)
        return placed.name_with_group if max(in_layout, in_table) > 1 else placed.name

    def arrange(self, names: Sequence[str]) -> list[Placed]:
        """Sort the names that are shown: those in `order`, those in groups, and then the rest.

        A group stays together, where its first member stands.
        """
        group_of = {}
        for title, members in self.groups.items():
            for name in members:
                group_of[name] = title
        listed = list(dict.fromkeys([*self.order, *group_of]))

        def position(index: int) -> tuple[int, int]:
            name = names[index]
            if name not in listed:
                return len(listed), index
            members = self.groups[group_of[name]] if name in group_of else [name]
            return min(map(listed.index, members)), listed.index(name)

        arranged = []
        for index in sorted(range(len(names)), key=position):
            name = names[index]
            if name not in self.hide:
                arranged.append(Placed(index, self.name_of(name), group_of.get(name, "")))
        return arranged


class Layout(msgspec.Struct):
    """The whole file."""

    format: int = FORMAT
    caption: str = ""
    decimals: Annotated[int, msgspec.Meta(ge=0, le=10)] | None = None
    booktabs: bool = False
    rows: Axis = msgspec.field(default_factory=Axis)
    columns: Axis = msgspec.field(default_factory=Axis)

    def check(self, rows: Sequence[str], tables: Sequence[TableColumns]) -> None:
        """Refuse a layout that names what these tables lack, or that is ambiguous on them."""
        self.rows.check_known("row", rows)
        self.rows.check_on("row", rows)
        if FIRST_COLUMN in self.columns.placed_names():
            raise UserError(f"A layout can rename the column {FIRST_COLUMN}, but it stays first.")
        bare_names = [FIRST_COLUMN]
        names_with_dataset = []
        for table in tables:
            for header in table.headers:
                bare_names.append(header)
                names_with_dataset.append(f"{table.dataset}/{header}")
        self.columns.check_known("column", bare_names, names_with_dataset)
        for table in tables:
            self.columns.within(table.dataset).check_on("column", [FIRST_COLUMN, *table.headers])
        for name in self.columns.rename:
            _refuse_two_meanings(name, tables)


def _refuse_two_meanings(name: str, tables: Sequence[TableColumns]) -> None:
    """Refuse to rename a domain of several datasets: C is Cartoon in PACS, and Caltech in VLCS."""
    datasets = {tuple(table.domains): table.dataset for table in tables if name in table.domains}
    if len(datasets) > 1:
        choices = " or ".join(f'"{dataset}/{name}"' for dataset in datasets.values())
        raise UserError(f"Several datasets have a column {name}. Rename {choices}.")


def _as_names(value: Any) -> list[Any]:
    """Give a list of names. One may stand alone, and a domain such as 15 without quotes."""
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in names]


def _check_axis(axis: dict[str, Any], title: str, path: Path) -> None:
    """Bring `[rows]` or `[columns]` into its full form, in place, and refuse any mistake in it."""
    for key in ("order", "hide"):
        if key in axis:
            axis[key] = _as_names(axis[key])
    if isinstance(axis.get("groups"), dict):
        axis["groups"] = {group: _as_names(names) for group, names in axis["groups"].items()}
    if isinstance(axis.get("rename"), dict):
        for old, new in axis["rename"].items():
            if not isinstance(new, str):
                raise UserError(
                    f"In [{title}.rename] of {path}, {old} must be given a name in quotes. A "
                    "name with a dot needs quotes before the = too."
                )
    convert(axis, Axis, f"[{title}] of {path}")


def read_layout(path: Path) -> Layout:
    """Read a layout file. Its names are checked later, against the tables."""
    content = read_toml(path)
    if isinstance(content.get("format"), int):
        check_version(path, content["format"], FORMAT)
    for title in ("rows", "columns"):
        if isinstance(content.get(title), dict):
            _check_axis(content[title], title, path)
    return convert(content, Layout, str(path))
