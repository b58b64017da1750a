"""One model from every labelled row, and what to expect of it on a new domain."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import torch

from dare_domainbed.data.columns import Columns, Names
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.cross_validation import CrossValidation
from dare_domainbed.evaluation.evaluate import Evaluation
from dare_domainbed.files import require_new_file
from dare_domainbed.host.hparams import check_hparams
from dare_domainbed.isolation import isolated
from dare_domainbed.model.column_summaries import summarize
from dare_domainbed.model.inputs import as_data
from dare_domainbed.model.model_file import ExportedModel, row_model
from dare_domainbed.model.report import FitReport, HeldOutGuesses, score_domains
from dare_domainbed.model.training_data import ImageSource, open_source
from dare_domainbed.notices import abridged, warn, warnings_kept
from dare_domainbed.probing.search import HeadRow, head_rows
from dare_domainbed.progress import progress_bar
from dare_domainbed.sources.file import FileSource

DEFAULT_HEAD = "Adaptive-probe"
PROBE = "ERM-probe"


@contextmanager
def _quietly() -> Iterator[None]:
    """Drop warnings, since those of a fold or a losing draw say nothing of the final model."""
    with warnings.catch_warnings(record=True), warnings_kept():
        yield


def _held_out_guesses(run: CrossValidation) -> tuple[HeldOutGuesses, HeldOutGuesses]:
    """Label each domain with a head that never saw its labels: adapted to it, and unadapted.

    A head that does not adapt has no guesses of the second kind.
    """
    adapted_guesses: HeldOutGuesses = {}
    unadapted_guesses: HeldOutGuesses = {}
    for fold in progress_bar(run.folds, f"{run.head} on held-out domains", leave=False):
        try:
            with _quietly():
                evaluation = run.tuned(fold)
                [unadapted] = evaluation.predictors
                for env in fold:
                    X = evaluation.features.X[run.rows[env]]
                    [adapted] = evaluation.predictors_for(env)
                    adapted_guesses[env] = adapted.logits(X).argmax(1)
                    if unadapted.adapts:
                        unadapted_guesses[env] = unadapted.logits(X).argmax(1)
        except ValueError as error:
            names = abridged(run.source.features.domain_names[env] for env in sorted(fold))
            warn(f"{run.head} cannot be fitted without {names}: {error}")
    return adapted_guesses, unadapted_guesses


def _majority_guesses(run: CrossValidation) -> HeldOutGuesses:
    """Give each held-out domain the class that most rows of its training domains have."""
    features = run.source.features
    guesses = {}
    for fold in run.folds:
        majority = np.bincount(features.y[~np.isin(features.domain, list(fold))]).argmax()
        for env in fold:
            guesses[env] = np.full(len(run.rows[env]), majority)
    return guesses


def _choice(run: CrossValidation, evaluation: Evaluation) -> str:
    """Say what the head chose by itself, or else which drawn hparams were best."""
    own_choice = evaluation.fit_summary(0).choice
    if own_choice:
        return own_choice
    [best] = evaluation.draws.hparams
    shown = []
    for key, value in best.items():
        if any(draw[key] != value for draw in run.draws):
            shown.append(f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}")
    return ", ".join(shown)


def _report(run: CrossValidation, choice: str, device: torch.device) -> FitReport:
    """Fit everything again without each domain, and score that beside the two baselines."""
    features = run.source.features
    guesses = {"majority": _majority_guesses(run)}
    guesses["model"], guesses["unadapted"] = _held_out_guesses(run)
    if run.head != PROBE:
        guesses["probe"], _ = _held_out_guesses(CrossValidation(run.source, PROBE, {}, device))
    domains, verdicts = score_domains(features, guesses)
    n_rows, n_domains = len(features.y), len(features.domain_names)
    return FitReport(run.head, choice, n_rows, n_domains, len(run.folds), domains, verdicts)


def _as_model(source: FileSource | ImageSource, evaluation: Evaluation) -> ExportedModel:
    """Put a fitted head together with its network, or with the encoding of its columns."""
    layer = evaluation.predictors[0].layer
    if not layer:
        raise UserError(
            f"{evaluation.draws.head} cannot be stored, since a model file holds no code. Choose "
            "a linear head, or give yours a method to_layer."
        )
    if isinstance(source, ImageSource):
        return source.portable(layer)
    features = source.features
    encoding = evaluation.encoding or Encoding.fitted(features)
    encoding = msgspec.structs.replace(encoding, n_unnamed=source.file.n_unnamed)
    model = row_model(encoding, layer, list(features.class_names))
    model.description.summaries = summarize(features, encoding, source.file.missing_codes)
    return model


def _fit_model(
    source: FileSource | ImageSource, head: HeadRow, device: torch.device
) -> ExportedModel:
    """Fit the head on every row, and then again for its report."""
    if len(np.unique(source.features.y)) < 2:
        raise UserError("The rows that can be read are all of one class.")
    run = CrossValidation(source, head.head, head.fixed, device)
    try:
        with _quietly():
            evaluation = run.tuned()
        model = _as_model(source, evaluation)  # This fits the best draw, with its warnings.
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{head.head} cannot be fitted: {error}") from error
    model.description.report = _report(run, _choice(run, evaluation), device)
    return model


@isolated()
def fit(
    data: str | os.PathLike | pd.DataFrame,
    *,
    output: str | os.PathLike | None = None,
    pretrained: str | None = None,
    head: str = DEFAULT_HEAD,
    hparams: Mapping[str, Any] | None = None,
    label_column: str | None = None,
    domain_column: str | None = None,
    ignore_columns: Names = (),
    feature_columns: Names = (),
    allow: Names = (),
    device: str = "auto",
) -> ExportedModel:
    """Make one model from all of your labelled rows or images.

    Parameters
    ----------
    data : str, Path or DataFrame
        A table, a features file, a folder of images, or a table that lists images.
    output : str or Path, optional
        A new file to save the model in.
    pretrained : str, optional
        The network for images. The default is DINOv2-small.
    head : str, default "Adaptive-probe"
        The name of the head.
    hparams : dict, optional
        Hparams of the head to fix, or `timm_input_size`.
    label_column, domain_column : str, optional
        A table's columns of classes and of domains, if not `label` and `domain`.
    ignore_columns, feature_columns : str or list of str
        Columns to leave out, and columns that are features whatever they look like.
    allow : str or list of str
        The codes of findings to accept. A refusal names them.
    device : str, default "auto"
        "cpu", "cuda" or "cuda:N".

    Returns
    -------
    model : torch.nn.Module
        What `load_model` gives. `model.report` has its scores on held-out domains, and
        `model.save(path)` writes it.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from dare_domainbed import fit
    >>> weight = np.random.default_rng(0).normal(70, 10, 90)
    >>> outcome = np.where(weight > 70, "ill", "well")
    >>> patients = pd.DataFrame({"weight": weight, "outcome": outcome, "hospital": [*"ABC"] * 30})
    >>> model = fit(patients, label_column="outcome", domain_column="hospital")
    >>> model.classes
    ['ill', 'well']
    >>> model.report["domain"].tolist()
    ['A', 'B', 'C', 'Avg']
    """
    chosen_device = resolve_device(device)
    if output is not None:
        require_new_file(Path(output).expanduser())
    columns = Columns.from_options(
        label_column=label_column,
        domain_column=domain_column,
        ignore_columns=ignore_columns,
        feature_columns=feature_columns,
        allow=allow,
    )
    if not isinstance(hparams, Mapping | None):
        raise UserError(f"--hparams {hparams!r} is not a JSON object, or a dict.")
    fixed = dict(hparams or {})
    input_size = fixed.pop("timm_input_size", None)
    check_hparams({"timm_input_size": input_size})
    [head_row] = head_rows([head], fixed)

    source = open_source(as_data(data), pretrained, input_size, columns, chosen_device)
    model = _fit_model(source, head_row, chosen_device)
    model.description.label_column = columns.label_name
    model.description.domain_column = columns.domain_name
    model.description.allowed = columns.allow
    if output is not None:
        model.save(output)
    return model
