"""The head for a target whose unlabelled inputs are at hand."""

import copy
from typing import Any

from sklearn.utils.validation import check_is_fitted

from dare_domainbed.heads.ensemble import LOPSIDED, EnsembleProbe
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.blending import N_CANDIDATES, Blend
from dare_domainbed.heads.tuning.self_training import NONE, STRATEGIES, adapted_layer
from dare_domainbed.heads.tuning.strategies import StrategyGains, source_of
from dare_domainbed.heads.validation import check_features

# Adapting holds a covariance and its root.
MAX_FEATURES = 16_384


class AdaptiveProbe(EnsembleProbe):
    """An `EnsembleProbe` until `adapt`, which moves it to a domain of unlabelled rows.

    `fit` finds out how far that is safe, by letting each training domain play the target.

    Parameters
    ----------
    class_weight, tol, max_iter, device : as for `EnsembleProbe`. Adapting runs on the CPU.

    Attributes
    ----------
    way_ : "none", "centre" or "self-train".
    rehearsal_ : strategy -> kind of target -> the points of accuracy that it gained.
    coef_, intercept_, normalizer_, members_, classes_, n_iter_, converged_
    """

    _candidates = N_CANDIDATES + len(STRATEGIES)

    def _fit_on(self, data: TrainingSet) -> None:
        if (width := data.domains.n_features) > MAX_FEATURES:
            raise ValueError(f"X has {width:,} features; AdaptiveProbe takes {MAX_FEATURES:,}.")
        super()._fit_on(data)
        blend = Blend.of(data, self.tol, self.max_iter)
        found, source = StrategyGains.of(blend, data), source_of(blend.layer, blend.data)
        self.way_ = NONE if data.class_shares().max() > LOPSIDED else found.strategy()
        self.rehearsal_ = found.gains
        self.unadapted_ = self._layer()
        self.class_means_ = source.class_means.numpy() * blend.unit
        self.class_shares_ = source.class_shares.numpy()

    @property
    def choice_(self) -> str:
        return f"{super().choice_}; adaptation: {self.way_}"

    def to_layer(self) -> Layer:
        state = {"class_means": self.class_means_, "class_shares": self.class_shares_}
        config = LayerConfig(self.normalizer_, "self_training", {"way": self.way_})
        return Layer(*self._layer(), config, state)

    def adapt(self, X: Any) -> "AdaptiveProbe":
        """Give a copy of this head for the domain of the unlabelled rows `X`.

        The copy scores each row by itself. Adapting it again starts from the training domains.
        """
        check_is_fitted(self)
        X, adapted = normalized(check_features(self, X), self.normalizer_), copy.deepcopy(self)
        known = *self.unadapted_, self.class_means_, self.class_shares_
        adapted._set_layer(*adapted_layer(X, *known, self.way_))
        return adapted
