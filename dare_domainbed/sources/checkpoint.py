"""The network that a finished job trained."""

from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.evaluation.predictors import Layer
from dare_domainbed.files import file_digest
from dare_domainbed.host.checkpoints import Trained, load_trained
from dare_domainbed.host.job_data import DatasetRecipe
from dare_domainbed.notices import warn
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.records import CHECKPOINT, JobResult, Lineage, Record

# Rounding on another device flips a few predictions; other data or weights flip many.
_ACCURACY_TOLERANCE = 0.02


class CheckpointSource(NetworkSource):
    """The weights in `path`, of which `record` has the job and the accuracies."""

    def __init__(self, record: Record, path: Path, data_dir: Path | None, cache: FeatureCache):
        job = record.job
        if job.seed is None or record.hparams is None:
            raise UserError(f"The records in {path.parent} lack the job's seed or hparams.")
        data = DatasetRecipe(job.dataset, record.hparams, data_dir, job.seed, job.test_envs)
        super().__init__(data, cache)
        self.record, self.path, self.description = record, path, str(path)
        self.step, self.epoch = record.step, record.epoch
        self.seen_domains = set(range(record.n_envs)) - set(job.test_envs)

    @classmethod
    def of_result(
        cls, result: JobResult, data_dir: Path | None, cache: FeatureCache
    ) -> "CheckpointSource":
        return cls(result.last, result.folder.absolute() / CHECKPOINT, data_dir, cache)

    @property
    def name(self) -> str:
        return self.record.job.name

    @cached_property
    def trained(self) -> Trained:
        trained = load_trained(self.path, self.record.job)
        if len(trained.head.bias) != self.dataset.num_classes:
            raise UserError(
                f"{self.path} has {len(trained.head.bias)} classes, but the data now has "
                f"{self.dataset.num_classes}. Give the data that the job was trained on."
            )
        return trained

    @property
    def featurizer(self) -> Any:
        return self.trained.featurizer

    @property
    def own_head(self) -> Layer:
        return self.trained.head

    @cached_property
    def weights_digest(self) -> str:
        return file_digest(self.path)

    def load(self) -> Features:
        """One image more or less reshuffles a domain, and moves training rows into its out split.

        A job records no sizes, but each of its accuracies times its split's size is whole.
        """
        sizes = list(map(len, self.dataset))
        splits = self.record.job.holdout(np.repeat(range(len(sizes)), sizes)).splits
        for env, split in enumerate(splits):
            for name, rows in (("in", split.in_rows), ("out", split.out_rows)):
                right = (
                    self.record.accuracy(env, name) * len(rows) if env < self.record.n_envs else 0.5
                )
                if not abs(right - round(right)) < 1e-4:
                    raise UserError(
                        f"Env {env} of {self.data.name} now has {sizes[env]:,} images, which is "
                        f"not what the job in {self.path.parent} had, so its splits cannot be "
                        "rebuilt. Give the data that it was trained on."
                    )
        return super().load()

    def matches_its_job(self) -> bool:
        """Warn if its own head, on these features, does not score as the job recorded."""
        splits = self.record.job.holdout(self.features.domain).splits
        for env in (env for env in self.record.job.test_envs if env < len(splits)):
            test, recorded = (
                self.features.take(splits[env].in_rows),
                self.record.accuracy(env, "in"),
            )
            accuracy = Predictions.of(self.own_head, test).accuracy()
            if abs(accuracy - recorded) > _ACCURACY_TOLERANCE + 1 / len(test.y):
                warn(
                    f"{self.path} scores {accuracy:.1%} on env {env}, but its job recorded "
                    f"{recorded:.1%}. The data or the checkpoint has changed since."
                )
                return False
        return True

    def lineage(self) -> Lineage:
        return msgspec.structs.replace(super().lineage(), matches_its_job=self.matches_its_job())
