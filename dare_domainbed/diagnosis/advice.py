"""Which head to try, going by a study."""

from dataclasses import dataclass

from dare_domainbed.diagnosis.arms import ADAPTING_HEADS, BLIND_HEADS, ENSEMBLE
from dare_domainbed.diagnosis.shares import NEGLIGIBLE
from dare_domainbed.diagnosis.study import Study


@dataclass(frozen=True)
class Advice:
    """A head for an unseen domain, and one for a domain whose inputs are at hand, if that pays."""

    head: str
    adapting_head: str | None

    def sentence(self) -> str:
        adapting = (
            f"If the target's unlabelled inputs are at hand, try {self.adapting_head}."
            if self.adapting_head
            else "Adapting to the target's unlabelled inputs gains under a point more."
        )
        return (
            f"Try {self.head}. {adapting} This advice has seen the held-out domains' labels, so a "
            "paper on these domains should report every head."
        )


def advice(study: Study, base: str) -> Advice:
    """Prefer the head that chooses for itself, unless another is clearly ahead."""
    means = {arm: study.arm(arm)[-1].mean for arm in (base, *BLIND_HEADS, *ADAPTING_HEADS)}
    scores = {arm: mean for arm, mean in means.items() if mean is not None}
    head = max(
        (arm for arm in scores if arm not in ADAPTING_HEADS),
        key=lambda arm: scores[arm] + NEGLIGIBLE * (arm == ENSEMBLE),
    )
    ahead = [arm for arm in ADAPTING_HEADS if scores.get(arm, 0) >= scores[head] + NEGLIGIBLE]
    return Advice(head, max(ahead, key=scores.__getitem__, default=None))
