"""One model from every labelled row, and what to expect of it on a new domain."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.image_folders import files_under, is_image
from dare_domainbed.data.manifests import is_manifest, list_labelled, listed_paths
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.data.tabular.tables import open_table
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.cross_validation import CrossValidation
from dare_domainbed.evaluation.evaluate import Evaluation
from dare_domainbed.model.image_source import ImageSource
from dare_domainbed.model.model_file import ExportedModel, row_model
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.notices import abridged, warn, warnings_kept
from dare_domainbed.probing.search import HeadRow
from dare_domainbed.progress import progress_bar
from dare_domainbed.sources.file import FileSource

DEFAULT_NETWORK = "vit_small_patch14_dinov2.lvd142m"
PROBE = "ERM-probe"
# A table with this many further columns holds features, even if it names its images too.
_MANY_COLUMNS = 10
Source = FileSource | ImageSource


def _lists_images(path: Path, has_network: bool) -> bool:
    table = open_table(path, ["label"])
    if "path" not in table.columns:
        return False
    others = [name for name in table.columns if name not in ("path", "label", "domain", "")]
    if others and not has_network:
        first = "".join(listed_paths(path)[:1])
        if len(others) >= _MANY_COLUMNS or not (is_image(first) and Path(first).is_file()):
            return False
        warn(
            f"{path} lists images, so its columns {abridged(others)} are not used. To learn from "
            "those instead, add --ignore_columns path."
        )
    return True


def open_source(
    data: Path, network: str | None, size: int | None, columns: Columns, device: torch.device
) -> Source:
    """`data` is images or features. `size` is the `timm_input_size`."""
    if not data.exists():
        raise UserError(f"{data} does not exist.")
    may_list = is_manifest(data) and columns == Columns() and _lists_images(data, bool(network))
    listing = list_labelled(data) if may_list or data.is_dir() else None
    if not listing or not listing.paths():
        if network or size or (data.is_dir() and all(map(is_image, files_under(data)))):
            raise UserError(
                f"{data} is no folder of domain/class/image or class/image, and no manifest with "
                "the columns path and label. Features need no --pretrained or timm_input_size."
            )
        return FileSource(data, columns, to_compare=False)
    if columns != Columns():
        raise UserError("--ignore_columns and --feature_columns go with features, not with images.")
    if size and is_custom(network or ""):
        raise UserError(f"{network} has its own preprocessing, so remove timm_input_size.")
    return ImageSource(listing, absolute_name(network or DEFAULT_NETWORK), size, device)


@contextmanager
def _quietly() -> Iterator[None]:
    """What is doubtful in a fold or a losing draw says nothing of the model that is kept."""
    with warnings.catch_warnings(record=True), warnings_kept():
        yield


@dataclass(frozen=True)
class Fitted:
    """A model, what its head chose, and by column and domain the accuracy when that was unseen."""

    model: ExportedModel
    choice: str
    accuracies: dict[str, dict[int, float]]
    n_folds: int


def _held_out_accuracies(runs: Sequence[CrossValidation]) -> dict[str, dict[int, float]]:
    columns: dict[str, dict[int, float]] = {}
    work = [(run, fold) for run in runs for fold in run.folds]
    for run, fold in progress_bar(work, "Held-out domains", leave=False):
        column = columns.setdefault(run.head, {})
        try:
            with _quietly():
                evaluation = run.tuned(fold)
                for env in fold:
                    rows = evaluation.features.take(run.rows[env])
                    [adapted], [plain] = evaluation.predictors_for(env), evaluation.predictors
                    column[env] = np.mean(adapted.logits(rows.X).argmax(1) == rows.y)
                    if plain.adapts:
                        unadapted = columns.setdefault("with --no_adapt", {})
                        unadapted[env] = np.mean(plain.logits(rows.X).argmax(1) == rows.y)
        except ValueError as error:
            names = abridged(run.source.features.domain_names[env] for env in sorted(fold))
            warn(f"{run.head} cannot be fitted without {names}: {error}")
    return columns


def _model(source: Source, evaluation: Evaluation) -> ExportedModel:
    if not (layer := evaluation.predictors[0].layer):
        raise UserError(
            f"{evaluation.draws.head} cannot be stored, since a model file holds no code. Choose "
            "a linear head, or give yours a method to_layer."
        )
    if isinstance(source, ImageSource):
        return source.portable(layer)
    encoding = evaluation.encoding or Encoding.fitted(source.features)
    encoding = msgspec.structs.replace(encoding, n_unnamed=source.n_unnamed)
    return row_model(encoding, layer, list(source.features.class_names))


def _final(source: Source, run: CrossValidation) -> tuple[ExportedModel, str]:
    with _quietly():
        evaluation = run.tuned()
    [best] = evaluation.draws.hparams
    drawn = (key for key in best if any(one[key] != best[key] for one in run.draws))
    shown = (
        f"{k}={best[k]:.3g}" if isinstance(best[k], float) else f"{k}={best[k]}" for k in drawn
    )
    return _model(source, evaluation), evaluation.fit(0).choice or ", ".join(shown)


def fit(source: Source, head: HeadRow, device: torch.device) -> Fitted:
    if len(np.unique(source.features.y)) < 2:
        raise UserError("The rows that can be read are all of one class.")
    runs = [CrossValidation(source, head.head, head.fixed, device)]
    try:
        model, choice = _final(source, runs[0])
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{head.head} cannot be fitted: {error}") from error
    if head.head != PROBE:
        runs.append(CrossValidation(source, PROBE, {}, device))
    return Fitted(model, choice, _held_out_accuracies(runs), len(runs[0].folds))
