"""A backbone on its dataset, and its features: from the store if they are there, else extracted."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from dare_domainbed import features
from dare_domainbed.backbone.extraction import extract
from dare_domainbed.errors import UserError
from dare_domainbed.features import Features
from dare_domainbed.files import STATE_FOLDER, file_digest, json_digest, remove_partials
from dare_domainbed.host import checkout, job_data
from dare_domainbed.host.checkpoints import CHECKPOINT, Trained, load_trained
from dare_domainbed.host.weight_cache import pretrained_featurizer
from dare_domainbed.pipeline.jobs import Args, job_name
from dare_domainbed.report.records import Record, Run, parse_overrides
from dare_domainbed.splits import Split, split_domains

# Rounding on another device flips a few predictions; other data or weights flip many.
_ACCURACY_TOLERANCE = 0.02


def splits_of(args: Mapping[str, Any], domain: np.ndarray) -> list[Split]:
    fractions = args.get("holdout_fraction", 0.2), args.get("uda_holdout_fraction", 0)
    return split_domains(domain, args["trial_seed"], fractions[0], args["test_envs"], fractions[1])


class Backbone:
    """Everything is loaded on first use. Without a checkpoint, it is the pretrained network."""

    def __init__(
        self,
        args: Args,
        hparams: Mapping[str, Any],
        data_dir: Path | None,
        checkpoint: Path | None = None,
        last_record: Record | None = None,
    ) -> None:
        self.args, self.hparams, self.data_dir = args, hparams, data_dir
        self.checkpoint, self.last_record = checkpoint, last_record or {}
        shown = {key: hparams.get(key) for key in ("timm_backbone", "timm_input_size")}
        self.name = job_name(args) if checkpoint else json_digest([args["dataset"], shown])

    @classmethod
    def of_run(cls, run: Run, data_dir: Path | None) -> "Backbone":
        if "seed" not in run.args or not isinstance(run.last.get("hparams"), dict):
            raise UserError(f"The records in {run.folder} lack the job's seed or hparams.")
        checkpoint = run.folder.absolute() / CHECKPOINT
        return cls(run.args, run.last["hparams"], data_dir, checkpoint, run.last)

    @classmethod
    def pretrained(cls, args: Args, data_dir: Path | None) -> "Backbone":
        defaults = checkout.load("hparams_registry").default_hparams("ERM", args["dataset"])
        hparams = {**defaults, **parse_overrides(args.get("hparams"))}
        # It has seen no domain, so one deal of the data serves every trial and held-out set.
        return cls({"dataset": args["dataset"], "seed": 0, "test_envs": []}, hparams, data_dir)

    @cached_property
    def dataset(self) -> Any:
        return job_data.build_dataset(self.args, self.hparams, self.data_dir, augment=False)

    @cached_property
    def trained(self) -> Trained:
        assert self.checkpoint is not None
        trained = load_trained(self.checkpoint, self.args)
        if len(trained.head.bias) != self.dataset.num_classes:
            raise UserError(
                f"{self.checkpoint} has {len(trained.head.bias)} classes, but the data now has "
                f"{self.dataset.num_classes}. Give the data that the job was trained on."
            )
        return trained

    @cached_property
    def featurizer(self) -> Any:
        if self.checkpoint:
            return self.trained.featurizer
        return pretrained_featurizer(self.dataset.input_shape, self.hparams)

    @cached_property
    def weights_digest(self) -> str:
        if self.checkpoint:
            return file_digest(self.checkpoint)
        digest = hashlib.sha256()
        for tensor in self.featurizer.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def origin(self) -> dict[str, Any]:
        return {
            "weights": self.weights_digest,
            "data": job_data.data_digest(self.dataset),
            "preprocessing": job_data.preprocessing(self.dataset),
            "input_size": self.hparams.get("timm_input_size"),
        }

    def feature_path(self, sweep: Path, augmented_pass: int = 0) -> Path:
        return sweep / STATE_FOLDER / "features" / f"{self.name}-{augmented_pass}.safetensors"

    def _extract(self, augmented_pass: int) -> Features:
        envs = dict(enumerate(self.dataset))
        if augmented_pass:
            augmented = job_data.build_dataset(self.args, self.hparams, self.data_dir, augment=True)
            if job_data.preprocessing(augmented) == job_data.preprocessing(self.dataset):
                message = "DomainBed does not augment {}, so augmented passes only repeat its rows."
                warnings.warn(message.format(self.args["dataset"]), stacklevel=2)
            envs = {env: augmented[env] for env in envs if env not in self.args["test_envs"]}
        workers = self.hparams.get("loader_workers")
        return Features(*extract(self.featurizer, envs, augmented_pass, workers))

    def _check_sizes(self) -> None:
        """One image more or less reshuffles a domain, and moves training rows into its out split.

        A job records no sizes, but each of its accuracies times its split's size is whole.
        """
        if not self.checkpoint:
            return
        sizes = list(map(len, self.dataset))
        for env, split in enumerate(splits_of(self.args, np.repeat(range(len(sizes)), sizes))):
            for name, rows in (("in", split.in_rows), ("out", split.out_rows)):
                right = self.last_record.get(f"env{env}_{name}_acc", np.nan) * len(rows)
                if not abs(right - np.round(right)) < 1e-4:
                    raise UserError(
                        f"Env {env} of {self.args['dataset']} now has {sizes[env]:,} images, which "
                        f"is not what the job in {self.checkpoint.parent} had, so its splits "
                        "cannot be rebuilt. Give the data that it was trained on."
                    )

    def features(
        self, store: Path | None, augmented_pass: int = 0, also_in: Sequence[Path] = ()
    ) -> Features:
        """Give every row's features; of an augmented pass, those of the training domains."""
        self._check_sizes()
        origin = {**self.origin, "augmented_pass": augmented_pass}
        for sweep in also_in:
            path = self.feature_path(sweep, augmented_pass)
            if sweep != store and (found := features.load(path, origin)):
                return found
        if store is None:
            return self._extract(augmented_pass)
        path = self.feature_path(store, augmented_pass)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not (found := features.load(path, origin)):
                remove_partials(path)
                found = self._extract(augmented_pass)
                features.save(path, found, origin)
        return found

    def mismatch(self, rows: Features) -> str | None:
        """Say so if ERM's own head, on these features, does not score as the job recorded."""
        if not self.checkpoint:
            return None
        splits = splits_of(self.args, rows.domain)
        for env in (env for env in self.args["test_envs"] if env < len(splits)):
            test, recorded = rows.rows(splits[env].in_rows), self.last_record[f"env{env}_in_acc"]
            accuracy = self.trained.head.accuracy(test.X, test.y)
            if abs(accuracy - recorded) > _ACCURACY_TOLERANCE + 1 / len(test.y):
                return (
                    f"{self.checkpoint} scores {accuracy:.1%} on env {env}, but its job recorded "
                    f"{recorded:.1%}. The data or the checkpoint has changed since."
                )
        return None
