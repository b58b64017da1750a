"""Fitting a search's heads on one backbone, and writing each as an ordinary DomainBed job."""

import json
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from dare_domainbed.backbone.extraction import best_device
from dare_domainbed.errors import UserError
from dare_domainbed.features import Features
from dare_domainbed.files import STATE_FOLDER, atomic_path, json_digest, set_aside, write_text
from dare_domainbed.heads import catalog
from dare_domainbed.heads.layers import Layer, LayerFitter, accuracies, adapt_layers
from dare_domainbed.host.hparams import check_linear_head
from dare_domainbed.host.job_data import is_dealt_at_random
from dare_domainbed.pipeline.backbones import Backbone, splits_of
from dare_domainbed.pipeline.jobs import Args, HeadRow, Search
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.records import RESULTS, Record, parse_overrides, read_run
from dare_domainbed.splits import Split, training_rows

FORMAT = 1
HEAD_FILE = "head.safetensors"


def _is_current(folder: Path, origin: str) -> bool:
    try:
        run = read_run(folder)
    except FileNotFoundError:
        return False
    return run.finished and run.last.get("source", {}).get("origin") == origin


def _write_job(folder: Path, record: Record, layer: Layer | None) -> None:
    """Build the folder out of sight, and move it in whole."""
    draft = folder.parent / STATE_FOLDER / "drafts" / folder.name
    shutil.rmtree(draft, ignore_errors=True)
    write_text(draft / RESULTS, json.dumps(record, sort_keys=True) + "\n")
    if layer:
        with atomic_path(draft / HEAD_FILE) as temporary:
            arrays = {"weight": layer.weight, "bias": layer.bias}
            safetensors.numpy.save_file(arrays, temporary, {"format": str(FORMAT)})
    (draft / "done").write_text("done")
    draft.rename(folder)


def _retire(folders: Sequence[Path]) -> None:
    for folder in folders:
        kept = folder.parent / STATE_FOLDER / "replaced" / folder.name
        kept.parent.mkdir(parents=True, exist_ok=True)
        set_aside(kept)
        folder.rename(kept)
    if folders:
        warnings.warn(
            f"{len(folders)} head(s) were damaged, or came from other weights or data. They are "
            f"fitted again; the old folders are in {kept.parent}.",
            stacklevel=2,
        )


def _scores(
    layers: Sequence[Layer], rows: Features, splits: Sequence[Split], adapts: bool
) -> list[dict[str, float]]:
    scores: list[dict[str, float]] = [{} for _ in layers]
    for env, split in enumerate(splits):
        used = adapt_layers(layers, rows.X[split.in_rows]) if adapts else layers
        for name, members in (("in", split.in_rows), ("out", split.out_rows)):
            values = accuracies(used, rows.X[members], rows.y[members])
            for score, value in zip(scores, values, strict=True):
                score[f"env{env}_{name}_acc"] = value
    return scores


class _HeadWriter:
    def __init__(self, backbone: Backbone, search: Search, sweep: Path, also_in: Sequence[Path]):
        self.backbone, self.search, self.sweep = backbone, search, sweep
        self.rows = backbone.features(sweep, 0, also_in)
        passes = range(1, search.augmented_passes + 1)
        self.augmented = [backbone.features(sweep, number, also_in) for number in passes]
        if mismatch := backbone.mismatch(self.rows):
            warnings.warn(mismatch, stacklevel=2)
        self.source = {
            "format": FORMAT,
            "checkpoint": str(backbone.checkpoint or backbone.hparams["timm_backbone"]),
            "sha256": backbone.weights_digest,
            "origin": json_digest(backbone.origin),
            "data": None
            if is_dealt_at_random(backbone.args["dataset"])
            else backbone.origin["data"],
            "fine_tuned": backbone.checkpoint is not None,
            "matches_its_job": mismatch is None,
            "backbone_draws": len(search.backbone_seeds),
            "augmented_passes": search.augmented_passes,
        }

    def _fitter(self, args: Args, splits: Sequence[Split]) -> LayerFitter:
        members = training_rows(splits, args["test_envs"])
        parts = [self.rows.rows(members)]
        for extra in self.augmented:
            covered = np.flatnonzero(np.isin(self.rows.domain, extra.domain))
            parts.append(extra.rows(np.searchsorted(covered, members)))
        train = Features.joined(parts)
        return LayerFitter(train.X, train.y, train.domain, self.backbone.dataset.num_classes)

    def _record(self, args: Args, row: HeadRow, draw: int, folder: Path) -> dict[str, Any]:
        recipe = catalog.recipe(row.head)
        inherited = parse_overrides(args.get("hparams"))
        overrides = {k: v for k, v in inherited.items() if not k.startswith(catalog.PREFIXES)}
        overrides.update(row.fixed)
        drawn = recipe.of_draw(draw, args["trial_seed"])
        return {
            "args": {
                **args,
                "algorithm": row.label,
                "hparams_seed": draw,
                "hparams": json.dumps(overrides, sort_keys=True) if overrides else None,
                "data_dir": str(self.backbone.data_dir) if self.backbone.data_dir else None,
                "output_dir": str(folder),
            },
            "hparams": {**self.backbone.hparams, **drawn, **row.fixed},
            "step": self.backbone.last_record.get("step", 0),
            "epoch": self.backbone.last_record.get("epoch", 0),
            "source": {**self.source, "head": row.head, "revision": row.revision},
            "uses_test_inputs": recipe.adapts,
        }

    def write(self, args: Args, wanted: Sequence[tuple[HeadRow, Mapping[int, Path]]]) -> list[str]:
        """Give what went wrong: a row that cannot be fitted must not cost the others."""
        splits = splits_of(args, self.rows.domain)
        fitter, problems = self._fitter(args, splits), []
        for row, folders in wanted:
            # All of a row's draws are solved together, also if some exist, so that a resumed
            # sweep rounds exactly as an undisturbed one does.
            recipe = catalog.recipe(row.head)
            records = [self._record(args, row, draw, path) for draw, path in folders.items()]
            try:
                layers = fitter.fit([recipe.build(r["hparams"], best_device()) for r in records])
                scores = _scores(layers, self.rows, splits, recipe.adapts)
            except ValueError as error:
                problems.append(f"{row.label} cannot be fitted: {error}")
                continue
            for folder, record, layer, score in zip(
                folders.values(), records, layers, scores, strict=True
            ):
                record.update(score, head_converged=getattr(layer.head, "converged_", True))
                if not folder.exists():
                    _write_job(folder, record, None if recipe.adapts else layer)
        return problems


def fit_backbone(
    backbone: Backbone,
    settings: Sequence[Args],
    search: Search,
    sweep: Path,
    also_in: Sequence[Path] = (),
) -> list[str]:
    """Fit what is missing for each trial and held-out set in `settings`; name the new folders."""
    check_linear_head(search.rows[0].label, backbone.hparams)
    locks = sweep / STATE_FOLDER / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    written, problems, writer = [], [], None
    with FileLock(locks / f"{backbone.name}.lock"):
        origin = json_digest(backbone.origin)
        for args in progress_bar(settings, "Heads", leave=False):
            wanted, missing = [], []
            named = search.folders(args, fine_tuned=backbone.checkpoint is not None)
            for row, names in zip(search.rows, named, strict=True):
                folders = {draw: sweep / name for draw, name in names.items()}
                if absent := [path for path in folders.values() if not _is_current(path, origin)]:
                    wanted.append((row, folders))
                    missing += absent
            if wanted:
                writer = writer or _HeadWriter(backbone, search, sweep, also_in)
                _retire([path for path in missing if path.exists()])
                problems += writer.write(args, wanted)
                written += [path.name for path in missing]
        for number in () if search.keep_features else range(search.augmented_passes + 1):
            backbone.feature_path(sweep, number).unlink(missing_ok=True)
    if problems:
        raise UserError(" ".join(dict.fromkeys(problems)))
    return written
