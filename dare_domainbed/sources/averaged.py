"""The mean of a job's checkpoints, less the early ones."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.files import file_digest
from dare_domainbed.host import job_data
from dare_domainbed.host.backbones.trained import read_checkpoint
from dare_domainbed.networks.averaging import RunningMean, estimate_batch_norm
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.store.features import Origin
from dare_domainbed.store.results import JobResult

_BATCHES, _BATCH_SIZE = 50, 64


class AveragedSource(CheckpointSource):
    """`path` is the job's last checkpoint, which names it. The weights come from `files`."""

    weights = "averaged"

    @property
    def row_prefix(self) -> str:
        return f"{self.record.job.algorithm}-avg+"

    @cached_property
    def origin(self) -> Origin:
        return {**super().origin, "averaged": list(map(file_digest, self.files))}

    def read(self) -> Any:
        last, mean = super().read(), RunningMean()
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

    def _training_batches(self) -> Iterator[torch.Tensor]:
        """Draw from the training domains' in splits, equally from each, as training did."""
        sizes = list(map(len, self.dataset))
        splits = self.record.job.holdout(np.repeat(range(len(sizes)), sizes)).splits
        envs, starts = sorted(self.seen_domains), np.cumsum([0, *sizes])
        random, each = np.random.RandomState(0), max(_BATCH_SIZE // len(envs), 2)
        for _ in range(min(_BATCHES, sum(sizes) // _BATCH_SIZE + 1)):
            drawn = ((e, random.choice(splits[e].in_rows, each) - starts[e]) for e in envs)
            yield torch.stack(
                [self.dataset[env][int(row)][0] for env, rows in drawn for row in rows]
            )

    @cached_property
    def featurizer(self) -> Any:
        estimate_batch_norm(self.trained.featurizer, self._training_batches(), self.device)
        return self.trained.featurizer

    def load(self) -> Features:
        # The job never scored this network, so its last one must show that the data is the same.
        if not self.record.inputs.data and job_data.is_of_files(self.dataset):
            CheckpointSource(
                JobResult(self.path.parent, [self.record]),
                self.data_dir,
                self.cache,
                device=self.device,
            ).load()
        return super().load()

    def _surplus(self, features: Features) -> Iterator[tuple[int, list[int], int]]:
        return iter(())
