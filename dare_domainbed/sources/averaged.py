"""The mean of a job's checkpoints, less the early ones."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import Origin
from dare_domainbed.errors import UserError
from dare_domainbed.files import file_digest
from dare_domainbed.host import job_data
from dare_domainbed.host.backbones.switches import unsaved_state_error
from dare_domainbed.host.backbones.trained import Trained, read_checkpoint
from dare_domainbed.networks.averaging import RunningMean, estimate_batch_norm
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.store.results import JobResult

# Batch norm's statistics are estimated from at most this many batches, of about this size.
_MOST_BATCHES = 50
_BATCH_SIZE = 64


class AveragedSource(CheckpointSource):
    """`path` is the job's last checkpoint, which names it. The weights come from `files`."""

    weights = "averaged"

    @property
    def row_prefix(self) -> str:
        return f"{self.record.job.algorithm}-avg+"

    @cached_property
    def origin(self) -> Origin:
        return {**super().origin, "averaged": [file_digest(file) for file in self.files]}

    def read(self) -> Any:
        """Give the last checkpoint, with the mean in place of its weights."""
        last = super().read()
        mean = RunningMean()
        for file in self.files:
            try:
                saved = read_checkpoint(file, self.record.job)
                if saved["model_hparams"] != last["model_hparams"]:
                    raise UserError(f"{file} has other hparams than {self.path}.")
            except UserError as error:
                raise UserError(
                    f"Only networks that shared a start can be averaged. {error}"
                ) from error
            mean.add(saved["model_dict"])
        return {**last, "model_dict": mean.mean()}

    def _last_step(self) -> CheckpointSource:
        """Give the job's last network. It has a record to be checked against, as no mean has."""
        last_alone = JobResult(self.path.parent, [self.record])
        return CheckpointSource(last_alone, self.data_dir, self.cache, device=self.device)

    @cached_property
    def trained(self) -> Trained:
        """The mean of that network which the job's `predict` used at its last step."""
        networks = self.possible.networks
        last = self._last_step()
        if not self.possible.in_doubt:
            last.check_code()
            return networks[0]
        place = [network is last.trained for network in last.possible.networks].index(True)
        if len(networks) != len(last.possible.networks):
            outcome = "Its mean cannot be matched with the network of its last step."
            raise unsaved_state_error(self.record.job.algorithm, self.possible.in_doubt, outcome)
        return networks[place]

    def _training_batches(self) -> Iterator[torch.Tensor]:
        """Draw from the training domains' in splits, equally from each, as training did."""
        splits = [self.splits[env, "in"] for env in sorted(self.seen_domains)]
        rows_per_domain = max(_BATCH_SIZE // len(splits), 2)
        n_rows = sum(len(env) for env in self.dataset)
        random = np.random.RandomState(0)
        for _ in range(min(_MOST_BATCHES, n_rows // _BATCH_SIZE + 1)):
            images = []
            for split in splits:
                for row in random.choice(len(split), rows_per_domain):
                    image, _ = split[int(row)]
                    images.append(image)
            yield torch.stack(images)

    @cached_property
    def featurizer(self) -> Any:
        estimate_batch_norm(self.trained.featurizer, self._training_batches(), self.device)
        return self.trained.featurizer

    def load(self) -> Features:
        if not self.record.inputs.identifies_data and job_data.is_of_files(self.dataset):
            self._last_step().load()  # Only its accuracy can show that the data is the same.
        return super().load()

    def _check_features(self, features: Features, order_is_unknown: bool) -> None:
        """The job never scored the mean, so there is nothing to compare it with."""

    def _keep_own_head(self) -> None:
        """The mean has no row of its own on the leaderboard."""
