"""The network that a finished job trained."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.files import file_digest, json_digest
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host import job_data
from dare_domainbed.host.backbones.trained import Trained, read_checkpoint, trained_of
from dare_domainbed.host.job_data import DatasetSpec
from dare_domainbed.host.listing_order import LISTING_ORDER, listing_order
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.records import Provenance, accuracy_key
from dare_domainbed.store.results import JobResult

# Rounding on another device flips a few predictions; other data or weights flip many.
_ACCURACY_TOLERANCE = 0.02
_FLIPPED_BY_ROUNDING = 0.001


def folder_keys_of(weights: str) -> tuple[str, ...]:
    return () if weights == "last" else (weights,)


class CheckpointSource(NetworkSource):
    """A job's last weights, or those in another `path`. `record` has their accuracies."""

    weights = "last"

    def __init__(
        self,
        result: JobResult,
        data_dir: Path | None,
        cache: FeatureCache,
        folder_keys: tuple[str, ...] = (),
        path: Path | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.files = [path] if path else checkpoint_files.files_of(result, self.weights)
        record = (
            checkpoint_files.selected(result.records) if self.weights == "selected" else result.last
        )
        path = path or checkpoint_files.file_of(result, record)
        job, self.folder_keys = record.job, (*folder_keys, *folder_keys_of(self.weights))
        if job.seed is None or record.hparams is None:
            raise UserError(f"The records in {path.parent} lack the job's seed or hparams.")
        data = DatasetSpec(job.dataset, record.hparams, data_dir, job.seed, job.test_envs)
        super().__init__(data, cache, device)
        self.record, self.path, self.description = record, path, str(path)
        self.step, self.epoch = result.last.step, record.epoch or 0
        self.seen_domains = set(range(record.n_envs)) - set(job.test_envs)
        if job.task == "domain_adaptation" and job.algorithm != "ERM":  # It was given their inputs.
            self.seen_domains = set(range(record.n_envs))

    @property
    def name(self) -> str:
        name = self.record.job.name
        return json_digest([name, *self.folder_keys]) if self.folder_keys else name

    @property
    def row_prefix(self) -> str:
        return "" if self.record.job.algorithm == "ERM" else f"{self.record.job.algorithm}+"

    def read(self) -> Any:
        # A head's record names no training job, so `export` checks the file's hash instead.
        return read_checkpoint(self.path, None if self.record.source else self.record.job)

    @cached_property
    def trained(self) -> Trained:
        saved = self.read()
        if network := self.record.inputs.network:  # As the job was given it, it may be relative.
            saved["model_hparams"] = {**saved["model_hparams"], "timm_backbone": network}
        return trained_of(saved, self.path)

    @property
    def featurizer(self) -> Any:
        return self.trained.featurizer

    @property
    def own_head(self) -> Layer:
        return self.trained.head

    @cached_property
    def weights_digest(self) -> str:
        return file_digest(self.path)

    def _other_data(self, what: str) -> UserError:
        return UserError(
            f"{what}, which is not what the job in {self.path.parent} had, so its splits cannot "
            "be rebuilt. Give the data that it was trained on."
        )

    def _check_sizes(self) -> None:
        """One image more or less reshuffles a domain, and moves training rows into its out split.

        A job records no sizes, but each of its accuracies times its split's size is whole.
        """
        sizes = list(map(len, self.dataset))
        if (n_classes := self.dataset.num_classes) != len(self.own_head.bias):
            raise self._other_data(f"{self.data.name} now has {n_classes} classes")
        if len(sizes) != self.record.n_envs:
            raise self._other_data(f"{self.data.name} now has {len(sizes)} domains")
        splits = self.record.job.holdout(np.repeat(range(len(sizes)), sizes)).splits
        for env, split in enumerate(splits):
            for name, rows in (("in", split.in_rows), ("out", split.out_rows)):
                right = self.record.accuracies.get(accuracy_key(env, name), 0) * len(rows)
                if abs(right - round(right)) > 1e-4:
                    raise self._other_data(
                        f"Env {env} of {self.data.name} now has {sizes[env]:,} images"
                    )

    def _check_record(self) -> None:
        """Names may change as long as every image keeps its place and its label."""
        known = self.record.inputs
        if known.data and known.data != self.data_digest:
            now = job_data.inputs_of(self.data.name, self.dataset, {}, self.data_dir)
            raise self._other_data(f"{self.data.name} now has {now.difference_from(known)}")

    def _surplus(self, features: Features) -> Iterator[tuple[int, list[int], int]]:
        """For each test env, give how many more rows of each split are right than were recorded."""
        splits = self.record.job.holdout(features.domain).splits
        for env in (env for env in self.record.job.test_envs if env < len(splits)):
            surplus = []
            for name, rows in (("in", splits[env].in_rows), ("out", splits[env].out_rows)):
                accuracy = Predictions.of(self.own_head, features.take(rows)).accuracy()
                recorded = self.record.accuracies.get(accuracy_key(env, name), accuracy)
                surplus.append(round((accuracy - recorded) * len(rows)))
            yield env, surplus, len(splits[env].in_rows)

    def load(self) -> Features:
        self._check_record()
        self._check_sizes()
        order, recorded = listing_order(self.dataset), self.record.job.flags.get(LISTING_ORDER)
        reordered = self._other_data(
            f"The files of {self.data.name} are now listed in another order"
        )
        if recorded and recorded != order:
            raise reordered
        features = super().load()
        # A network that has diverged answers at random, and its heads are marked as such.
        sound = not features.have_diverged() and not features.have_collapsed()
        for env, moved, n_rows in self._surplus(features) if sound else ():
            # With no order on record, a change shows as right answers that went between the splits.
            least, rounding = min(map(abs, moved)), max(_FLIPPED_BY_ROUNDING * n_rows, 1)
            if order and not recorded and least > max(2 * abs(sum(moved)), rounding):
                raise reordered
            if abs(moved[0]) > _ACCURACY_TOLERANCE * n_rows + 1:
                accuracy = self.record.accuracy(env, "in")
                raise UserError(
                    f"{self.path} scores {accuracy + moved[0] / n_rows:.1%} on env {env}, but its "
                    f"job recorded {accuracy:.1%}. The data or the checkpoint has changed since. "
                    "Give the data that it was trained on, under the same names."
                )
        return features

    @cached_property
    def recorded_inputs(self) -> RecordedInputs:
        if self.record.inputs.data:
            return self.record.inputs
        now = job_data.inputs_of(self.data.name, self.dataset, {}, self.data_dir)
        return msgspec.structs.replace(now, code=self.record.inputs.code)

    def provenance(self) -> Provenance:
        return msgspec.structs.replace(super().provenance(), weights=self.weights)


class SelectedSource(CheckpointSource):
    """The step that the training domains chose. Its heads are paired with the job's own row."""

    weights = "selected"

    def provenance(self) -> Provenance:
        return msgspec.structs.replace(super().provenance(), step=self.record.step)
