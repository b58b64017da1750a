"""The head for a target whose unlabelled inputs are at hand."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dare_domainbed.heads.ensemble import EnsembleProbe
from dare_domainbed.heads.feature_map import RANKS, FeatureMap
from dare_domainbed.heads.layer import Layer, LayerConfig, places_among
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning import adapting
from dare_domainbed.heads.tuning.blending import Blend
from dare_domainbed.heads.tuning.rescaling import rescaled_domains
from dare_domainbed.heads.tuning.strategies import StrategyGains, adapting_layer
from dare_domainbed.heads.validation import as_labels, check_features

# Adapting holds a covariance and its root.
MAX_FEATURES = 16_384


class AdaptiveProbe(EnsembleProbe):
    """An `EnsembleProbe` until `adapt`, which moves it to a domain of unlabelled rows.

    `fit` finds out how far that is safe, by letting each training domain play the target.

    Parameters
    ----------
    class_weight, tol, max_iter, device : as for `EnsembleProbe`. Adapting runs on the CPU.
    check_labels : as for `DAREClassifier`.

    Attributes
    ----------
    way_ : "none", "centre", "rescale" or "self-train".
    rehearsal_ : strategy -> kind of target -> the points of accuracy that it gained.
    coef_, intercept_, normalizer_, members_, classes_, n_iter_, converged_
    """

    # Pickles of heads with no feature map have these three in the place of `_unadapted`.
    unadapted_: Any
    class_means_: Any
    class_shares_: Any

    def _fit_on(self, data: TrainingSet) -> None:
        if (width := data.domains.n_features) > MAX_FEATURES:
            raise ValueError(f"X has {width:,} features; AdaptiveProbe takes {MAX_FEATURES:,}.")
        super()._fit_on(data)
        blend, rescaled = self._blend(data), None
        if RANKS in (feature_map := blend.feature_map).views:
            columns = rescaled_domains(
                blend.mapped[:, : len(feature_map.shift)].numpy(), blend.data
            )
            rescaled = Blend(feature_map, blend.data, columns, None, self.tol, self.max_iter)
        found = StrategyGains.of(blend, rescaled)
        self.way_, self.rehearsal_ = found.strategy(), found.means()
        self._unadapted = adapting_layer(blend, rescaled)
        self._candidates += len(found.strategies)

    @property
    def choice_(self) -> str:
        return f"{super().choice_}; adaptation: {self.way_}"

    def _adapting_layer(self) -> Layer:
        """Give the layer of the training domains, with what it needs to adapt."""
        settings = {"way": self.way_}
        if isinstance(self.normalizer_, FeatureMap):
            return replace(self._unadapted, config=LayerConfig(None, "strategies", settings))
        state = {"class_means": self.class_means_, "class_shares": self.class_shares_}
        weight, bias = self.unadapted_
        return Layer(weight, bias, LayerConfig(self.normalizer_, "self_training", settings), state)

    def to_layer(self) -> Layer:
        known = self._adapting_layer()
        return replace(super().to_layer(), config=known.config, state=known.state)

    def suggest(self, X: Any, n: int) -> np.ndarray:
        """Give the numbers of the `n` rows of `X` that are most worth labelling, the best first.

        They are no random sample, so the accuracy on them says little of the other rows.
        """
        check_is_fitted(self)
        return adapting.suggested(self._adapting_layer(), check_features(self, X), n)

    def adapt(self, X: Any, labelled: tuple[Any, Any] | None = None) -> "AdaptiveProbe":
        """Give a copy of this head for the domain of the unlabelled rows `X`.

        `labelled` is `(X_known, y_known)`: a few rows of that domain, which may be among `X`.
        The copy scores each row by itself. Adapting it again starts from the training domains.
        """
        check_is_fitted(self)
        if labelled is not None:
            known = check_features(self, labelled[0], min_rows=0)
            labelled = known, places_among(self.classes_, as_labels(labelled[1]), len(known))
        layer = adapting.adapted(self._adapting_layer(), check_features(self, X), labelled)
        adapted = copy.deepcopy(self)
        adapted.normalizer_ = layer.feature_map or self.normalizer_
        adapted._set_layer(layer.weight, layer.bias)
        return adapted
