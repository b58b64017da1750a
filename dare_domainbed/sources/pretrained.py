"""A pretrained network that is never fine-tuned."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.files import json_digest
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.host.job_data import DatasetRecipe
from dare_domainbed.host.weights import pretrained_featurizer
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Hparams


class PretrainedSource(NetworkSource):
    """It has seen no domain, so one deal of the data serves every trial and held-out set."""

    seen_domains = ()

    def __init__(
        self, dataset: str, overrides: Hparams, data_dir: Path | None, cache: FeatureCache
    ) -> None:
        hparams = {**default_hparams("ERM", dataset), **overrides}
        super().__init__(DatasetRecipe(dataset, hparams, data_dir), cache)
        self.description = hparams.get("timm_backbone") or "DomainBed's pretrained network"

    @property
    def name(self) -> str:
        shown = {key: self.hparams.get(key) for key in ("timm_backbone", "timm_input_size")}
        return json_digest([self.data.name, shown])

    @cached_property
    def featurizer(self) -> Any:
        return pretrained_featurizer(self.dataset.input_shape, self.hparams)

    @cached_property
    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.featurizer.state_dict().values():
            digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
