"""The head for a target whose unlabelled inputs are at hand."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dare_domainbed.heads.ensemble import EnsembleProbe
from dare_domainbed.heads.feature_map import RANKS
from dare_domainbed.heads.layer import Layer, LayerConfig, places_among
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning import adapting, legacy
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

    def _fit_on(self, data: TrainingSet) -> None:
        """Fit the ensemble, and choose the strategy by which it will adapt."""
        width = data.domains.n_features
        if width > MAX_FEATURES:
            raise ValueError(f"X has {width:,} features; AdaptiveProbe takes {MAX_FEATURES:,}.")
        super()._fit_on(data)
        blend = self._blend(data)
        rescaled = self._rescaled_blend(blend)
        gains = StrategyGains.of(blend, rescaled)
        self.way_ = gains.strategy()
        self.rehearsal_ = gains.means()
        self._unadapted = adapting_layer(blend, rescaled)
        self._candidates += len(gains.strategies)

    def _rescaled_blend(self, blend: Blend) -> Blend | None:
        """Give a table's second blend, for which each training domain is rescaled by itself."""
        feature_map = blend.feature_map
        if RANKS not in feature_map.views:
            return None
        columns = blend.mapped[:, : len(feature_map.shift)].numpy()
        rescaled = rescaled_domains(columns, blend.data)
        return Blend(feature_map, blend.data, rescaled, None, self.tol, self.max_iter)

    @property
    def choice_(self) -> str:
        return f"{super().choice_}; adaptation: {self.way_}"

    def _adapting_layer(self) -> Layer:
        """Give the layer of the training domains, with what it needs to adapt."""
        if legacy.has_no_feature_map(self):
            return legacy.adapting_layer_of(self)
        return replace(self._unadapted, config=LayerConfig(None, "strategies", {"way": self.way_}))

    def to_layer(self) -> Layer:
        """Give this head as data alone, with what it needs to adapt."""
        unadapted = self._adapting_layer()
        return replace(super().to_layer(), config=unadapted.config, state=unadapted.state)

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
            rows = check_features(self, labelled[0], min_rows=0)
            codes = places_among(self.classes_, as_labels(labelled[1]), len(rows))
            labelled = rows, codes
        layer = adapting.adapted(self._adapting_layer(), check_features(self, X), labelled)
        adapted = copy.deepcopy(self)
        adapted.normalizer_ = layer.feature_map or self.normalizer_
        adapted._set_layer(layer.weight, layer.bias)
        return adapted
