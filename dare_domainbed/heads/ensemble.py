"""The head for someone who does not know which classifier suits their features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from threadpoolctl import ThreadpoolController

from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.contract import FitInfo
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning import legacy
from dare_domainbed.heads.tuning.blending import Blend
from dare_domainbed.heads.tuning.cross_validation import tuning_sample
from dare_domainbed.heads.tuning.grouping import GROUP_SIZE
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
    normalizer_ : the feature map that rows go through before that layer. It holds means of five
        rows or more, and no single row.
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

    @property
    def choice_(self) -> str:
        """What the head chose for itself, in words."""
        if legacy.has_no_feature_map(self):
            return legacy.choice_of(self)
        return self._choice

    @classmethod
    def _fit_batch(cls, heads: Sequence["EnsembleProbe"], data: TrainingSet) -> None:
        n_rows = sum(data.domains.sizes)
        if n_rows < GROUP_SIZE:
            raise ValueError(
                f"{cls.__name__} stores means of {GROUP_SIZE} rows, so that it holds no single "
                f"row, and X has only {n_rows}. Give it more rows, or use a plain probe."
            )
        # Between products, NumPy's threads would spin against torch's.
        with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
            for head in heads:
                head._fit_on(data)

    def _blend(self, data: TrainingSet) -> Blend:
        """Give the cross-validated blend of the members. Heads of one batch share it."""
        key = "blend", self.tol, self.max_iter
        if key not in data.shared:
            sample = tuning_sample(data)
            feature_map, columns = fit_feature_map(sample)
            whole = None
            if len(columns) < sum(data.domains.sizes):
                columns_of_all = feature_map.array(data.domains.X, with_radial=False)
                whole = data.with_domains(data.domains.with_rows(columns_of_all))
            data.shared[key] = Blend(feature_map, sample, columns, whole, self.tol, self.max_iter)
        return data.shared[key]

    def _fit_on(self, data: TrainingSet) -> None:
        """Set this head's fitted attributes from the blend."""
        blend = self._blend(data)
        self.classes_ = data.classes.copy()
        self.normalizer_ = blend.feature_map
        weight, bias = blend.layer
        self._set_layer(weight.copy(), bias.copy())
        self.members_ = {str(member): share for member, share in blend.weights.items()}
        self.n_iter_ = max((head.n_iter_ for head in blend.heads), default=1)
        self.converged_ = all(head.converged_ for head in blend.heads)
        self._candidates = len(members_for(blend.feature_map))
        kernel_share = 0.0
        for member, share in blend.weights.items():
            if member.method == KERNEL_LDA:
                kernel_share += share
        self._choice = "mostly kernel members" if kernel_share > 0.5 else "mostly linear members"
