"""What to expect of a model on a new domain, beside a plain probe and the majority class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd

from dare_domainbed.data.features import Features
from dare_domainbed.notices import abridged

AVERAGE = "Avg"
# Who is scored, and what stands before the names of their columns in the DataFrame.
PREFIXES = {"model": "", "unadapted": "unadapted_", "probe": "probe_", "majority": "majority_"}
# A gain of fewer standard errors may be chance.
_STANDARD_ERRORS = 2

HeldOutGuesses = dict[int, np.ndarray]  # For each held-out domain, a class for each of its rows.


class Score(msgspec.Struct, frozen=True):
    """In percent. The balanced accuracy is the mean recall of the classes that occur."""

    accuracy: float
    balanced_accuracy: float

    @classmethod
    def of(cls, labels: np.ndarray, guesses: np.ndarray) -> "Score":
        is_right = labels == guesses
        counts = np.bincount(labels)
        recalls = np.bincount(labels, is_right)[counts > 0] / counts[counts > 0]
        return cls(100 * float(is_right.mean()), 100 * float(recalls.mean()))


class DomainScores(msgspec.Struct, frozen=True):
    """One domain's scores, by the keys of `PREFIXES`. A fit that failed has none."""

    domain: str
    rows: int
    scores: dict[str, Score]


class FitReport(msgspec.Struct, frozen=True):
    """How a model was fitted, and how it scored on each domain that was held out."""

    head: str
    choice: str
    n_rows: int
    n_domains: int
    n_folds: int
    domains: list[DomainScores]
    verdicts: list[str]
    """Sentences that say why the model may not be worth using."""


@dataclass(frozen=True)
class _Paired:
    """The held-out rows that the model was scored on, and the majority class's guess for each."""

    labels: np.ndarray
    of_model: np.ndarray
    of_majority: np.ndarray

    def gain_is_clear(self, weights: np.ndarray) -> bool:
        """Say whether the model is right on more of the weighted rows than chance explains."""
        gains = (self.of_model == self.labels) * 1.0 - (self.of_majority == self.labels)
        shares = weights / weights.sum()
        gain = shares @ gains
        return bool(gain > _STANDARD_ERRORS * np.linalg.norm(shares * (gains - gain)))


def _mean_gain(domains: Sequence[DomainScores], measure: str) -> float:
    """Give the model's lead over the majority class, with the domains weighed equally."""
    gains = []
    for domain in domains:
        if "model" in domain.scores:
            model, majority = domain.scores["model"], domain.scores["majority"]
            gains.append(getattr(model, measure) - getattr(majority, measure))
    return float(np.mean(gains))


def _verdicts(
    features: Features, guesses: Mapping[str, HeldOutGuesses], domains: Sequence[DomainScores]
) -> list[str]:
    """Say if the model is no better than the majority class, or never finds a class."""
    envs = list(guesses["model"])
    if not envs:
        return []
    paired = _Paired(
        np.concatenate([features.y[features.domain == env] for env in envs]),
        np.concatenate([guesses["model"][env] for env in envs]),
        np.concatenate([guesses["majority"][env] for env in envs]),
    )
    class_sizes = np.bincount(paired.labels)
    is_more_accurate = paired.gain_is_clear(np.ones(len(paired.labels)))
    is_more_balanced = paired.gain_is_clear(1 / class_sizes[paired.labels])
    verdicts = []
    if not is_more_accurate or _mean_gain(domains, "accuracy") <= 0:
        verdict = "The model is no better than always guessing the majority class"
        if is_more_balanced and _mean_gain(domains, "balanced_accuracy") > 0:
            verdict += " in accuracy, though its balanced accuracy is higher"
        elif _mean_gain(domains, "accuracy") > 0:
            verdict += ": its lead is within chance"
        verdicts.append(f"{verdict}.")
    never_found = np.setdiff1d(paired.labels, paired.labels[paired.labels == paired.of_model])
    if len(never_found):
        names = [f"{features.class_names[k]} ({class_sizes[k]:,} rows)" for k in never_found]
        verdicts.append(f"The model never finds the class(es) {abridged(names, 10)}.")
    return verdicts


def score_domains(
    features: Features, guesses: Mapping[str, HeldOutGuesses]
) -> tuple[list[DomainScores], list[str]]:
    """Give each held-out domain's scores, and what they say against the model in words."""
    domains = []
    for env in sorted(guesses["majority"]):
        labels = features.y[features.domain == env]
        scores = {}
        for name, of_domains in guesses.items():
            if env in of_domains:
                scores[name] = Score.of(labels, of_domains[env])
        domains.append(DomainScores(features.domain_names[env], len(labels), scores))
    return domains, _verdicts(features, guesses, domains)


def as_frame(domains: Sequence[DomainScores], scored: Sequence[str]) -> pd.DataFrame:
    """Give a row for each domain and one for their mean, with two columns for each of `scored`."""
    columns: dict[str, list] = {
        "domain": [domain.domain for domain in domains],
        "rows": [domain.rows for domain in domains],
    }
    for name in scored:
        for measure in Score.__struct_fields__:
            scores = [domain.scores.get(name, Score(np.nan, np.nan)) for domain in domains]
            columns[PREFIXES[name] + measure] = [getattr(score, measure) for score in scores]
    if domains:
        for name, cells in columns.items():
            if name == "domain":
                cells.append(AVERAGE)
            else:
                cells.append(sum(cells) if name == "rows" else np.mean(cells))
    return pd.DataFrame(columns)


def report_frame(report: FitReport | None) -> pd.DataFrame:
    """Give a model's report as a DataFrame, which is empty if no domain was held out."""
    domains = report.domains if report else []
    scored = ["model", "majority"]
    for name in ("probe", "unadapted"):
        if any(name in domain.scores for domain in domains):
            scored.insert(1, name)
    frame = as_frame(domains, scored)
    frame.attrs["verdicts"] = report.verdicts if report else []
    return frame
