"""The network that a finished job trained."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import Subset

from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import Origin
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.files import STATE_FOLDER, file_digest, json_digest
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host import job_data
from dare_domainbed.host.backbones.switches import unsaved_state_error
from dare_domainbed.host.backbones.trained import (
    PossibleNetworks,
    Trained,
    networks_in,
    read_checkpoint,
)
from dare_domainbed.host.job_data import DatasetSpec
from dare_domainbed.host.listing_order import LISTING_ORDER, listing_order
from dare_domainbed.networks.extraction import extract
from dare_domainbed.sources import job_splits
from dare_domainbed.sources.code_changes import CodeState, code_state
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store import checkpoint_files, own_outputs
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Part, Provenance, Record, accuracy_key, has_users_algorithm
from dare_domainbed.store.results import JobResult, read_finished

# An export is checked on the out split alone where the in split is larger than this.
MOST_ROWS_TO_CHECK = 5000
# Stored features are compared with the network's on this many rows.
_ROWS_TO_COMPARE = 16
# They may differ by this share of their norm, which leaves room for a lower precision.
_FEATURE_ROUNDING = 0.02


def folder_keys_of(weights: str) -> tuple[str, ...]:
    """Give what the names of heads' folders hash for these weights. The last step adds nothing."""
    return () if weights == "last" else (weights,)


def name_of_features(job: Job, folder_keys: tuple[str, ...]) -> str:
    """Give the name under which a sweep keeps the features of a job's network."""
    return json_digest([job.name, *folder_keys]) if folder_keys else job.name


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
        """`result` is the training job's; or, together with a `path`, that of one of its heads."""
        self.result = result
        self.files = [path] if path else checkpoint_files.files_of(result, self.weights)
        if self.weights == "selected":
            self.record = checkpoint_files.selected(result.records)
        else:
            self.record = result.last
        self.path = path or checkpoint_files.file_of(result, self.record)
        job, hparams = self.record.job, self.record.hparams
        if job.seed is None or hparams is None:
            raise UserError(f"The records in {self.path.parent} lack the job's seed or hparams.")
        data = DatasetSpec(job.dataset, hparams, data_dir, job.seed, job.test_envs)
        super().__init__(data, cache, device)
        self.description = str(self.path)
        self.folder_keys = (*folder_keys, *folder_keys_of(self.weights))
        self.step = result.last.step
        self.epoch = self.record.epoch or 0
        every_domain = set(range(self.record.n_envs))
        if job.task == "domain_adaptation" and job.algorithm != "ERM":
            self.seen_domains = every_domain  # It was given the test domains' inputs.
        else:
            self.seen_domains = every_domain - set(job.test_envs)

    @property
    def name(self) -> str:
        return name_of_features(self.record.job, self.folder_keys)

    @property
    def row_prefix(self) -> str:
        algorithm = self.record.job.algorithm
        return "" if algorithm == "ERM" else f"{algorithm}+"

    @cached_property
    def weights_digest(self) -> str:
        return file_digest(self.path)

    @cached_property
    def origin(self) -> Origin:
        origin = super().origin
        # A guess makes these other features than those of the algorithm as it is built.
        if has_users_algorithm(self.record) and self.possible.in_doubt:
            return {**origin, "guessed": list(self.possible.in_doubt)}
        return origin

    @cached_property
    def recorded_inputs(self) -> RecordedInputs:
        if self.record.inputs.identifies_data:
            return self.record.inputs
        now = job_data.inputs_of(self.data.name, self.dataset, {}, self.data_dir)
        then = self.record.inputs
        return msgspec.structs.replace(
            now, code=then.code, code_is_the_checkouts=then.code_is_the_checkouts
        )

    def provenance(self) -> Provenance:
        return msgspec.structs.replace(super().provenance(), weights=self.weights)

    def read(self) -> Any:
        """Give the content of the checkpoint, if it is this job's."""
        # A head's record names no training job, so `export` checks the file's hash instead.
        return read_checkpoint(self.path, None if self.record.source else self.record.job)

    @cached_property
    def possible(self) -> PossibleNetworks:
        saved = self.read()
        network = self.record.inputs.network
        if network:  # As the job was given it, its path may be relative.
            saved["model_hparams"] = {**saved["model_hparams"], "timm_backbone": network}
        try:
            return networks_in(saved, self.path)
        except UserError as error:
            if self.code_state != "changed":
                raise
            raise UserError(
                f"The code of {self.record.trained_by} has changed since its job ran. {error}"
            ) from error

    @cached_property
    def code_state(self) -> CodeState:
        return code_state(self.record, self.path.absolute().parent)

    @property
    def may_be_another_network(self) -> bool:
        """Whether `predict` may once have led to another network of the checkpoint than now."""
        if self.possible.in_doubt:
            return True
        return self.possible.is_traced and self.code_state != "same"

    def _networks_that_repeat(self, records: list[Record]) -> list[Trained]:
        """Give the possible networks that have one record's accuracies, but for rounding."""
        self._check_record()
        parts = [part for part in self.splits if self._was_scored_unaugmented(part)]
        found = []
        for network in self.possible.networks:
            if records and job_splits.repeats_a_record(self.predict(network, parts), records):
                found.append(network)
        return found

    def check_code(self) -> None:
        """Refuse an algorithm that was or may have been edited, unless it repeats its record."""
        if self.code_state == "same":
            return
        name = self.record.trained_by
        records = self.training_records()
        if self.code_state == "changed":
            if not self._networks_that_repeat(records):
                raise UserError(
                    f"The code of {name} has changed since it trained {self.path}, and is not "
                    "shown to predict as that job recorded. Restore the code, or train again."
                )
            return
        # A network in doubt has a check of its own, and so has a head whose job's records are gone.
        is_checked_here = self.possible.is_traced and not self.possible.in_doubt and records
        if is_checked_here and not self._networks_that_repeat(records):
            raise UserError(
                f"{name} does not predict as the job of {self.path} recorded. That job kept no "
                "digest of its code, so the fork may have been edited since. Restore the code, the "
                "data and the checkpoint that it had, or train again."
            )

    @cached_property
    def trained(self) -> Trained:
        """The network that the job's `predict` used at this checkpoint."""
        self.check_code()
        if not self.possible.in_doubt:
            return self.possible.networks[0]
        records = self.training_records()
        fitting = self._networks_that_repeat(records)
        if len(fitting) == 1:
            return fitting[0]
        if not records:
            outcome = f"No record of {self.path} is at hand to show which network it used."
        elif fitting:
            outcome = f"The recorded accuracies do not show which network of {self.path} it used."
        else:
            outcome = f"No network that {self.path} holds gives the recorded accuracies."
        raise unsaved_state_error(self.record.job.algorithm, self.possible.in_doubt, outcome)

    @property
    def featurizer(self) -> Any:
        return self.trained.featurizer

    @property
    def own_head(self) -> Layer:
        return self.trained.head

    @cached_property
    def splits(self) -> dict[Part, Subset]:
        return job_splits.splits_of(self.dataset, self.record.job)

    def training_records(self) -> list[Record]:
        """Give the training job's records of the steps that these weights may be of."""
        trained = read_finished(self.path.parent) if self.record.source else self.result
        if trained is None or trained.last.source:
            return []
        return checkpoint_files.records_of(trained, self.path)

    def predict(self, network: Trained, parts: Iterable[Part]) -> dict[Part, Predictions]:
        """Run a network on some of the job's splits. Nothing is stored."""
        splits = {part: self.splits[part] for part in parts}
        workers = self.hparams.get("loader_workers")
        return job_splits.predict_splits(network, splits, workers, self.device)

    def _was_scored_unaugmented(self, part: Part) -> bool:
        """A job scores its training domains on augmented images, where it augments them."""
        env, _ = part
        if env in self.record.job.test_envs or not self.hparams.get("data_augmentation", True):
            return True
        return hasattr(self.dataset[env], "tensors")

    def _other_data(self, what: str) -> UserError:
        return UserError(
            f"{what}, which is not what the job in {self.path.parent} had, so its splits cannot "
            "be rebuilt. Give the data that it was trained on."
        )

    def _other_order(self) -> UserError:
        return self._other_data(f"The files of {self.data.name} are now listed in another order")

    def _other_accuracy(self, env: int, found: float, recorded: float) -> UserError:
        """Word the refusal of a checkpoint that misses its record, with the causes that remain."""
        is_own_code = self.record.inputs.code_is_the_checkouts or self.code_state != "same"
        if has_users_algorithm(self.record) or is_own_code:
            cause = (
                f"The predict of {self.record.job.algorithm} relies on state that is not in a "
                "parameter or a buffer, or else its code or the checkpoint has changed since."
            )
        else:
            cause = "The checkpoint has changed since."
        if not self.record.inputs.identifies_data and job_data.is_of_files(self.dataset):
            cause += " Or the data has: give the data that it was trained on, under the same names."
        return UserError(
            f"{self.path} scores {found:.1%} on env {env}, but its job recorded {recorded:.1%}. "
            + cause
        )

    def has_other_data(self) -> bool:
        """Say whether the job's digest of its data shows that the data has changed since."""
        known = self.record.inputs
        return known.identifies_data and known.data != self.data_digest

    def _check_record(self) -> None:
        """Refuse other data. Names may change as long as every image keeps its place and label."""
        if self.has_other_data():
            now = job_data.inputs_of(self.data.name, self.dataset, {}, self.data_dir)
            difference = now.difference_from(self.record.inputs)
            raise self._other_data(f"{self.data.name} now has {difference}")

    def _check_sizes(self) -> None:
        """Refuse data of other sizes, since one image more or less reshuffles a domain's splits.

        A job may record no sizes, but each of its accuracies times its split's size is whole.
        """
        name, n_classes = self.data.name, self.dataset.num_classes
        if n_classes != len(self.possible.networks[0].head.bias):
            raise self._other_data(f"{name} now has {n_classes} classes")
        if len(self.dataset) != self.record.n_envs:
            raise self._other_data(f"{name} now has {len(self.dataset)} domains")
        for (env, split), rows in self.splits.items():
            right = self.record.accuracies.get(accuracy_key(env, split), 0) * len(rows)
            if abs(right - round(right)) > 1e-4:
                size = len(self.dataset[env])
                raise self._other_data(f"Env {env} of {name} now has {size:,} images")

    def _surplus(self, features: Features) -> Iterator[tuple[int, list[int], int]]:
        """Yield each test env, the surplus of its in and out splits, and its in split's size."""
        splits = self.record.job.holdout(features.domain).splits
        for env in self.record.job.test_envs:
            if env >= len(splits):  # A cheating network holds out an env past the last.
                continue
            surplus = []
            for name, rows in (("in", splits[env].in_rows), ("out", splits[env].out_rows)):
                predictions = Predictions.of(self.own_head, features.take(rows))
                surplus.append(job_splits.surplus(self.record, (env, name), predictions))
            yield env, surplus, len(splits[env].in_rows)

    def _check_features_are_this_networks(self, features: Features) -> None:
        """Refuse stored features of another network of the checkpoint. Both have one origin."""
        first_env = self.dataset[0]
        rows = Subset(first_env, range(min(_ROWS_TO_COMPARE, len(first_env))))
        expected = extract(self.featurizer, {0: rows}, 0, 0, self.device).X
        stored = features.X[: len(rows)]
        allowed = _FEATURE_ROUNDING * np.linalg.norm(expected)
        if stored.shape != expected.shape or np.linalg.norm(stored - expected) > allowed:
            raise UserError(
                f"The stored features of {self.path} are not those of the network that "
                f"{self.record.trained_by} predicts with. Move away the files {self.name}-* in "
                f"{STATE_FOLDER}/features and the heads on them, and fit the heads again."
            )

    def _check_features(self, features: Features, order_is_unknown: bool) -> None:
        """Refuse features on which the job's own head misses the recorded test accuracy."""
        if self.may_be_another_network:
            self._check_features_are_this_networks(features)
        for env, (of_in, of_out), n_rows in self._surplus(features):
            # Files in another order show as right answers that went from one split to the other.
            moved = min(abs(of_in), abs(of_out))
            chance = max(2 * abs(of_in + of_out), job_splits.most_flips_by_rounding(n_rows))
            if order_is_unknown and moved > chance:
                raise self._other_order()
            if job_splits.shows_a_change(of_in, n_rows):
                recorded = self.record.accuracy(env, "in")
                raise self._other_accuracy(env, recorded + of_in / n_rows, recorded)

    def check_accuracy(self) -> None:
        """Refuse a checkpoint that misses its job's test accuracy, with no pass over all data."""
        self._check_sizes()
        records = self.training_records()
        parts = []
        for (env, split), rows in self.splits.items():
            is_too_large = split == "in" and len(rows) > MOST_ROWS_TO_CHECK
            if env in self.record.job.test_envs and not is_too_large:
                parts.append((env, split))
        refusals = []
        found = self.predict(self.trained, parts)
        for record in records:
            for part, predictions in found.items():
                flips = job_splits.surplus(record, part, predictions)
                if job_splits.shows_a_change(flips, len(predictions.labels)):
                    accuracy, recorded = predictions.accuracy(), record.accuracy(*part)
                    refusals.append(self._other_accuracy(part[0], accuracy, recorded))
                    break
        if refusals and len(refusals) == len(records):
            raise refusals[-1]

    def _keep_own_head(self) -> None:
        """Store the job's own layer, so that its metrics need none of its algorithm's code."""
        if not self.cache.sweep:
            return
        path = own_outputs.path_of(self.cache.sweep, self.weights_digest, "layer")
        if not own_outputs.is_whole(path):
            own_outputs.save(path, self.own_head.arrays)

    def load(self) -> Features:
        """Give the features, once the data and the weights have proved to be the job's."""
        self._check_record()
        self._check_sizes()
        order = listing_order(self.dataset)
        recorded_order = self.record.job.flags.get(LISTING_ORDER)
        if recorded_order and recorded_order != order:
            raise self._other_order()
        features = super().load()
        # A network that has diverged answers at random, and its heads are marked as such.
        if not features.have_diverged() and not features.have_collapsed():
            self._check_features(features, order_is_unknown=bool(order) and not recorded_order)
        self._keep_own_head()
        return features
