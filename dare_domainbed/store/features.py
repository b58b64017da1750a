"""The feature files that a sweep keeps, and reading any features file from Python."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dare_domainbed.data.columns import Columns, Names
from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import Damaged, Origin, origin_of, read_stored, save_stored
from dare_domainbed.files import STATE_FOLDER, json_digest, remove_partials
from dare_domainbed.isolation import isolated
from dare_domainbed.locks import locked
from dare_domainbed.notices import warn

if TYPE_CHECKING:
    import pandas as pd


def load(path: Path, origin: Origin) -> Features | None:
    """Give the file's arrays only if it is whole, and came from `origin`."""
    if not path.exists():
        return None
    try:
        stored = read_stored(path)
    except Damaged:
        warn(f"{path} is damaged, so it is not used.")
        return None
    if stored.origin != origin:
        warn(f"{path} is stale, so it is not used.")
        return None
    return Features(stored.features.X, stored.features.y, stored.features.domain)


@isolated()
def load_features(
    path: "str | os.PathLike | pd.DataFrame",
    *,
    label_column: str | None = None,
    domain_column: str | None = None,
    ignore_columns: Names = (),
    feature_columns: Names = (),
    allow: Names = (),
) -> Features:
    """Read features as arrays, with the names of their classes, domains and rows.

    Parameters
    ----------
    path : str, Path or DataFrame
        A file from a sweep's `_dare/features`, or anything that `--features` takes.
    label_column, domain_column : str, optional
        A table's columns of labels and of domains, if they are not called `label` and `domain`.
    ignore_columns : str or list of str, optional
        Columns to leave out.
    feature_columns : str or list of str, optional
        Columns that are features, whatever they look like.
    allow : str or list of str, optional
        The codes of findings to accept, as a refusal names them.

    Returns
    -------
    Features
        `X` has a float32 row for each example. `y` and `domain` count from 0, and point into
        `class_names` and `domain_names`. `row_names` names each row. Whatever has no name in the
        file is named by its number.

    Examples
    --------
    >>> import numpy as np
    >>> from dare_domainbed import load_features
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> np.savez("pets.npz", X=X, y=["cat", "dog"] * 100, domain=["day"] * 100 + ["night"] * 100)
    >>> features = load_features("pets.npz")
    >>> features.X.shape
    (200, 4)
    >>> features.class_names, features.domain_names
    (['cat', 'dog'], ['day', 'night'])
    """
    columns = Columns.from_options(
        label_column=label_column,
        domain_column=domain_column,
        ignore_columns=ignore_columns,
        feature_columns=feature_columns,
        allow=allow,
    )
    if not isinstance(path, str | os.PathLike):
        return read_features(path, columns).features.with_names()
    file = Path(path).expanduser()
    if origin_of(file) is None:
        return read_features(file, columns).features.with_names()
    return read_stored(file).features.with_names()


def origin_digest(origin: Origin, class_balanced: bool) -> str:
    """Give what a head's record keeps of its features' origin."""
    # Some stored heads ignored class_balanced, so those must not pass for current.
    return json_digest([origin, "class_balanced"] if class_balanced else origin)


def _folder(sweep: Path) -> Path:
    return sweep / STATE_FOLDER / "features"


def _path(sweep: Path, name: str) -> Path:
    return _folder(sweep) / f"{name}.safetensors"


def files_named(sweep: Path, names: Collection[str]) -> list[Path]:
    """Give the feature files of the sources that have these names, of every pass."""
    files = sorted(_folder(sweep).glob("*.safetensors"))
    return [file for file in files if file.stem.rpartition("-")[0] in names]


def sweep_of(feature_file: Path) -> Path:
    """Give the sweep in whose `_dare/features` a file lies."""
    return feature_file.parents[2]


def origins_in(sweep: Path) -> dict[Path, Origin]:
    """Give the origin of each unaugmented feature file, less its pass."""
    origins: dict[Path, Origin] = {}
    for path in sorted(_folder(sweep).glob("*-0.safetensors")):
        origin = dict(origin_of(path) or {})
        if origin:
            origin.pop("augmented_pass", None)
            origins[path] = origin
    return origins


def rows_path(sweep: Path, digest: str) -> Path:
    """Give the file of labels and names that stored predictions refer to. It has no features."""
    return sweep / STATE_FOLDER / "rows" / f"{digest}.safetensors"


@dataclass(frozen=True)
class FeatureCache:
    """The sweep that keeps new feature files, if any, and those that may have them already."""

    sweep: Path | None = None
    also_in: Sequence[Path] = ()
    _made: set[str] = field(default_factory=set, compare=False)

    def get(
        self, name: str, origin: Origin, extract: Callable[[], Features], seen: Collection[int]
    ) -> Features:
        """Give the stored features of this name and origin; or else `extract` and store them."""
        for other in self.also_in:
            if other == self.sweep:
                continue
            found = load(_path(other, name), origin)
            if found:
                return found
        if self.sweep is None:
            return extract()
        path = _path(self.sweep, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_suffix(".lock")):
            found = load(path, origin)
            if found is None:
                remove_partials(path)
                found = extract()
                save_stored(path, found, origin, seen)
                self._made.add(name)
        return found

    def discard(self, name: str) -> None:
        """Remove a file that this cache made. An earlier one stays, for earlier heads' metrics."""
        if self.sweep is None:
            return
        path = _path(self.sweep, name)
        if name in self._made:
            path.unlink(missing_ok=True)
        elif path.exists():
            warn(f"Earlier files in {path.parent} are kept, for the metrics of earlier heads.")
