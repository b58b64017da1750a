"""Labelling new images or rows with a model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from dare_domainbed.data.columns import Columns, Names
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.files import require_new_file
from dare_domainbed.isolation import isolated
from dare_domainbed.model import labelling
from dare_domainbed.model.given_labels import LabelReader
from dare_domainbed.model.inputs import Data, NewInputs, as_data, read_images, read_rows
from dare_domainbed.model.model_file import ExportedModel, load_model
from dare_domainbed.model.new_rows import RowReader
from dare_domainbed.model.output import output_columns, output_frame, scores_of, write_output
from dare_domainbed.networks.custom import find_function
from dare_domainbed.networks.image_features import ImageNetwork

MOST_SUGGESTIONS = 10_000
Given: TypeAlias = str | os.PathLike | pd.DataFrame


@dataclass(frozen=True)
class _Options:
    """The names of the inputs' columns of labels and domains, and the findings that are allowed."""

    label_column: str
    domain_column: str
    allow: Sequence[str]


def _as_sources(given: Given | Sequence[Given] | None) -> list[Data]:
    """Give an argument that takes one input or several as a list."""
    if given is None:
        return []
    return list(map(as_data, given)) if isinstance(given, list | tuple) else [as_data(given)]


def _check_requests(suggest: int | None, label_sources: Sequence[Data], no_adapt: bool) -> None:
    """Refuse options that cannot be met, before any work."""
    is_whole = isinstance(suggest, Integral) and not isinstance(suggest, bool)
    if suggest is not None and not (is_whole and 1 <= suggest <= MOST_SUGGESTIONS):
        raise UserError(
            f"--suggest: {str(suggest)!r} is not a whole number from 1 to {MOST_SUGGESTIONS:,}"
        )
    if label_sources and no_adapt:
        raise UserError("--no_adapt is not allowed with --labels, which the head adapts to.")
    for source in label_sources:
        if isinstance(source, Path) and not source.is_file():
            raise UserError(f"--labels {source} is no file. Give a CSV file with a column label.")


def _open_model(
    model: ExportedModel | str | os.PathLike, backbone: str | Callable[[], Any] | None
) -> ExportedModel:
    """Give a model as it is, or load it from its file."""
    if isinstance(model, ExportedModel):
        return model
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"A {type(model).__name__} is no model. Make one with `fit` or `export`.")
    path = Path(model).expanduser()
    if not path.is_file():
        raise UserError(f"{path} is no file. Make a model with `fit` or `export`.")
    return load_model(path, find_function(backbone) if isinstance(backbone, str) else backbone)


def _source_of_features(
    model: ExportedModel, options: _Options, device: str
) -> RowReader | ImageNetwork:
    """Give what turns inputs into the model's features."""
    chosen_device = resolve_device(device)
    encoding = model.description.encoding
    if encoding is None:
        return ImageNetwork(model.featurizer, model.preprocess, chosen_device)
    return RowReader(encoding, model.description.summaries, options.domain_column, options.allow)


def _read_inputs(
    sources: Sequence[Data], reader: RowReader | ImageNetwork, options: _Options, as_typed: bool
) -> NewInputs:
    """Read the images or the rows that are to be labelled."""
    if not sources:
        raise UserError("There is nothing to label. Give images, or one table of rows.")
    for source in sources:
        if isinstance(source, Path) and not source.exists():
            raise UserError(f"{source} does not exist.")
    if isinstance(reader, RowReader):
        return read_rows(sources, reader, as_typed)
    return read_images(sources, reader, options.domain_column)


def _require_stated_columns(inputs: NewInputs, options: _Options, model: ExportedModel) -> None:
    """Refuse a name that is neither among the input's columns, nor the one used in training."""
    for flag, name, in_training in (
        ("--label_column", options.label_column, model.description.label_column),
        ("--domain_column", options.domain_column, model.description.domain_column),
    ):
        if column_key(name) != column_key(in_training) and inputs.other(name) is None:
            others = ", ".join(inputs.others) or "none"
            raise UserError(f"{flag} {name} is none of the input's other columns: {others}.")


@isolated()
def predict(
    model: ExportedModel | str | os.PathLike,
    data: Given | Sequence[Given],
    *,
    output: str | os.PathLike | None = None,
    probabilities: bool = False,
    suggest: int | None = None,
    labels: Given | Sequence[Given] | None = None,
    no_adapt: bool = False,
    label_column: str | None = None,
    domain_column: str | None = None,
    allow: Names = (),
    device: str = "auto",
    backbone: str | Callable[[], Any] | None = None,
) -> pd.DataFrame:
    """Label new rows or images with a model.

    Parameters
    ----------
    model : model, str or Path
        What `fit`, `export` or `load_model` gave, or its file.
    data : str, Path or DataFrame, or a list of them
        One table or array of rows; or images, folders of them, and tables that list them.
    output : str or Path, optional
        A new CSV file to write the result to.
    probabilities : bool, default False
        Add a column `probability_CLASS` for each class.
    suggest : int, optional
        Give only this many rows, those most worth labelling, with their own cells.
    labels : str, Path or DataFrame, or a list of them, optional
        Labelled rows to learn from, such as corrected suggestions.
    no_adapt : bool, default False
        Label each row by itself.
    label_column, domain_column : str, optional
        The columns of true labels and of domains, if they are not named as in training.
    allow : str or list of str
        The codes of findings to accept. A refusal names them.
    device : str, default "auto"
        "cpu", "cuda" or "cuda:N".
    backbone : str or callable, optional
        The function that builds the model's network, if that is your own.

    Returns
    -------
    labels : DataFrame
        The columns `row` or `path`, `label` as text, `probability`, and the input's other columns.
        It has the index of a DataFrame that was given. `attrs["n_inputs"]` counts the inputs. If
        they have true labels, `attrs["scores"]` lists the accuracies of each domain.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from dare_domainbed import fit, predict
    >>> weight = np.random.default_rng(0).normal(70, 10, 90)
    >>> model = fit(pd.DataFrame({"weight": weight, "label": np.where(weight > 70, "ill", "well")}))
    >>> new = pd.DataFrame({"weight": [55.5, 84.0]}, index=["Ann", "Bob"])
    >>> predict(model, new)["label"].to_dict()
    {'Ann': 'well', 'Bob': 'ill'}
    """
    sources, label_sources = _as_sources(data), _as_sources(labels)
    _check_requests(suggest, label_sources, no_adapt)
    stated = Columns.from_options(
        label_column=label_column, domain_column=domain_column, allow=allow
    )
    if output is not None:
        require_new_file(Path(output).expanduser())
    opened = _open_model(model, backbone)
    layer = opened.layer()
    if (label_sources or suggest) and layer.config.adapter != "strategies":
        raise UserError(
            "This model's head cannot learn from further labels. For --suggest and --labels, "
            "make a model with `fit` and its default head, Adaptive-probe."
        )
    options = _Options(
        stated.label or opened.description.label_column,
        stated.domain or opened.description.domain_column,
        stated.allow,
    )

    reader = _source_of_features(opened, options, device)
    inputs = _read_inputs(sources, reader, options, as_typed=bool(suggest or label_sources))
    _require_stated_columns(inputs, options, opened)
    given = LabelReader(
        inputs, opened.classes, options.label_column, options.domain_column, reader
    ).read(label_sources)
    guesses = labelling.guess(layer, inputs, given, adapt=not no_adapt, every_class=probabilities)
    labelling.note_missing_classes(inputs, guesses, opened.classes)
    rows = np.arange(len(inputs.X))
    if suggest:
        rows = labelling.suggestions(layer, inputs, suggest, given)

    columns = output_columns(inputs, guesses, opened.classes, rows, all_cells=bool(suggest))
    if output is not None:
        write_output(columns, Path(output).expanduser())
    frame = output_frame(columns, inputs, rows)
    frame.attrs["n_inputs"] = inputs.count
    frame.attrs["scores"] = scores_of(inputs, guesses, opened.classes, options.label_column, given)
    return frame
