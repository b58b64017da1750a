"""The head for someone who does not know which classifier suits their features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from threadpoolctl import ThreadpoolController

from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.contract import FitInfo
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.blending import Blend
from dare_domainbed.heads.tuning.cross_validation import tuning_sample
from dare_domainbed.heads.tuning.members import KERNEL_LDA, members_for
from dare_domainbed.heads.tuning.views import fit_feature_map


@dataclass(repr=False, eq=False, kw_only=True)
class EnsembleProbe(LinearClassifier):
    """A weighted sum of linear and kernel classifiers, which tunes itself on its training rows.

    It takes embeddings, or tables in any units. Each training domain in turn is held out. That
    decides what each member weighs, and how sure the probabilities are. Nothing of the target is
    used.

    Parameters
    ----------
    class_weight, tol, max_iter, device : as for `DAREClassifier`. They hold for each member.
    check_labels : as for `DAREClassifier`.

    Attributes
    ----------
    coef_, intercept_ : the one layer that the members add up to.
    normalizer_ : the feature map that rows go through before that layer.
    members_ : each member's name and settings -> its weight.
    classes_, n_iter_, converged_
    """

    class_weight: Any = None
    tol: float = 2e-4
    max_iter: int = 2000
    device: Any = None
    check_labels: bool = True

    _candidates = 0
    _choice = ""

    @property
    def fit_info_(self) -> FitInfo:
        return FitInfo(self.converged_, self._candidates, self.choice_)

    @classmethod
    def _fit_batch(cls, heads: Sequence["EnsembleProbe"], data: TrainingSet) -> None:
        # Between products, NumPy's threads would spin against torch's.
        with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
            for head in heads:
                head._fit_on(data)

    def _blend(self, data: TrainingSet) -> Blend:
        """Heads that are fitted together share it."""
        if (key := ("blend", self.tol, self.max_iter)) not in data.shared:
            sample, whole = tuning_sample(data), None
            feature_map, columns = fit_feature_map(sample)
            if len(columns) < sum(data.domains.sizes):
                every = feature_map.array(data.domains.X, with_radial=False)
                whole = data.with_domains(data.domains.with_rows(every))
            data.shared[key] = Blend(feature_map, sample, columns, whole, self.tol, self.max_iter)
        return data.shared[key]

    def _fit_on(self, data: TrainingSet) -> None:
        blend = self._blend(data)
        self.classes_, self.normalizer_ = data.classes.copy(), blend.feature_map
        self._set_layer(*(part.copy() for part in blend.layer))
        self.members_ = {str(member): weight for member, weight in blend.weights.items()}
        self.n_iter_ = max((head.n_iter_ for head in blend.heads), default=1)
        self.converged_ = all(head.converged_ for head in blend.heads)
        self._candidates = len(members_for(blend.feature_map))
        radial = sum(w for member, w in blend.weights.items() if member.method == KERNEL_LDA)
        self._choice = f"mostly {'kernel' if radial > 0.5 else 'linear'} members"

    @property
    def choice_(self) -> str:
        """What the head chose for itself, in words."""
        return self._choice or ("normalized rows" if self.normalizer_ else "plain rows")
