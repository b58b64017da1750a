"""LP-FT (Kumar et al., ICLR 2022): fit the last layer on frozen features, and then train it all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dare_domainbed.heads.registry import PREFIXES
from dare_domainbed.host.hparams import check_linear_head
from dare_domainbed.host.training import loaders
from dare_domainbed.store.job import Hparams

# The probe is fitted on eval-mode features, and moving statistics would soon make it useless.
SEARCH_SPACE = {"probe_l2": (1e-3, None), "freeze_bn": (True, None)}
VERSION = "2"  # Give it a new one if its numbers change.
# The logit of a class with no training row. A lower one would overflow under weight decay.
_LEAST_BIAS = -30.0


class ProbeFirst(nn.Module):
    """Mixed in ahead of the checkout's own ERM, whose classifier starts as `ERM-probe`."""

    featurizer: Any
    classifier: nn.Linear

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        check_linear_head("LP-FT", hparams)
        super().__init__(input_shape, num_classes, num_domains, hparams)
        # Another head's hparams could make the probe more than a layer.
        plain = {key: value for key, value in hparams.items() if not key.startswith(PREFIXES)}
        self._probe_hparams = {**plain, "head_l2": hparams["probe_l2"]}
        self._has_begun = False  # A save holds this, so a resumed job fits no second probe.

    @torch.no_grad()
    def _start_from_the_probe(self, domains: Sequence[Any]) -> None:
        """Fit the probe on these domains' features, and copy it into the classifier."""
        rows = loaders.features_of(self.featurizer, domains, self._probe_hparams)
        device = self.classifier.weight.device
        n_classes = self.classifier.out_features
        evaluation = loaders.fit_head("ERM-probe", rows, n_classes, self._probe_hparams, device)
        layer = evaluation.predictors[0].layer
        assert layer
        self.classifier.weight.copy_(torch.from_numpy(layer.weight))
        self.classifier.bias.copy_(torch.from_numpy(layer.bias.clip(_LEAST_BIAS)))

    def update(
        self, minibatches: list[tuple[Tensor, Tensor]], unlabeled: Any = None, *args: Any, **kw: Any
    ) -> Any:
        if not self._has_begun:
            self._start_from_the_probe(loaders.training_rows("LP-FT", minibatches, unlabeled))
            self._has_begun = True
        if self._probe_hparams.get("freeze_bn"):  # The small networks do not see to this.
            for module in self.featurizer.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return super().update(minibatches, unlabeled, *args, **kw)  # type: ignore[misc]
