"""The head for someone who does not know whether DARE suits their features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.contract import FitInfo
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.blending import N_CANDIDATES, Blend
from dare_domainbed.notices import warn

# Past this share of one class, accuracy in cross-validation hides what the other classes lose.
LOPSIDED = 0.8


@dataclass(repr=False, eq=False, kw_only=True)
class EnsembleProbe(LinearClassifier):
    """A weighted sum of probes and DARE heads, which tunes itself on its training rows.

    Each training domain in turn is held out. That decides whether rows are normalized, what each
    member weighs, and how sure the probabilities are. Nothing of the target is used.

    Parameters
    ----------
    class_weight, tol, max_iter, device : as for `DAREClassifier`. They hold for each member.

    Attributes
    ----------
    coef_, intercept_ : the one layer that the members add up to.
    normalizer_ : what rows go through before that layer, or None.
    members_ : each member's name and settings -> its weight.
    classes_, n_iter_, converged_
    """

    class_weight: Any = None
    tol: float = 2e-4
    max_iter: int = 2000
    device: Any = None

    _candidates = N_CANDIDATES

    @property
    def fit_info_(self) -> FitInfo:
        return FitInfo(self.converged_, self._candidates, self.choice_)

    @classmethod
    def _fit_batch(cls, heads: Sequence["EnsembleProbe"], data: TrainingSet) -> None:
        for head in heads:
            head._fit_on(data)

    def _fit_on(self, data: TrainingSet) -> None:
        if (share := data.class_shares().max()) > LOPSIDED:
            warn(
                f"One class has {share:.0%} of the rows. {type(self).__name__} tunes itself by "
                "accuracy, so it may neglect the others. Set class_weight (the hparam "
                "head_class_weight) to 'balanced' if they matter."
            )
        blend = Blend.of(data, self.tol, self.max_iter)
        self.classes_, self.normalizer_ = blend.data.classes.copy(), blend.data.normalizer
        self._set_layer(blend.layer.weight / blend.unit, blend.layer.bias.copy())
        self.members_ = dict(zip(map(_name, blend.heads), blend.weights.tolist(), strict=True))
        self.n_iter_ = max(head.n_iter_ for head in blend.heads)
        self.converged_ = all(head.converged_ for head in blend.heads)

    @property
    def choice_(self) -> str:
        """What the head chose for itself, in words."""
        return "normalized rows" if self.normalizer_ else "plain rows"


def _name(member: Any) -> str:
    shrinkage = f"shrinkage={member.shrinkage}, " if hasattr(member, "shrinkage") else ""
    return f"{type(member).__name__}({shrinkage}l2={member.l2})"
