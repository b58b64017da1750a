"""The diagnosis of features in memory, wherever they came from."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.diagnosis.arms import HeldOutCase, Scores, run_arms
from dare_domainbed.diagnosis.geometry import measure_geometry
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource, GivenFeatures
from dare_domainbed.probing.held_out import held_out_domains
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.boards.board import apart_from_the_average

_NOTES = (
    "The network behind these features must never have been trained on a held-out domain. "
    "--test_domains says which to hold out.",
    "Trials share one backbone, so the intervals leave out its variation.",
)


def run_cases(cases: Sequence[HeldOutCase], n_hparams: int) -> Iterator[Scores]:
    """Run the arms and the geometry on cases that differ only in the domain that they hold out."""
    geometry = None
    try:
        for case in cases:
            scores = run_arms(case, n_hparams)
            geometry = geometry or measure_geometry(case)
            scores.geometry = geometry[case.test_env]
            yield scores
    except UserError:
        raise
    except ValueError as error:
        largest = np.maximum(case.features.X.max(0), -case.features.X.min(0))
        raise UserError(
            f"The heads cannot be fitted. The largest feature is column {largest.argmax()}, which "
            f"reaches {largest.max():.3g}. {error}"
        ) from error


def encoded_source(source: FeatureSource, holdout: Holdout) -> FeatureSource:
    """Encode a table's text and empty cells once, so that every arm has the same features."""
    features = source.features
    if features.categories is None:
        return source
    encoding = Encoding.fitted(features.take(holdout.training_rows()))
    return GivenFeatures(encoding.encode(features), source.seen_domains)


def study_features(
    source: FeatureSource,
    title: str,
    n_trials: int,
    n_hparams: int,
    test_domains: Sequence[str | int],
    device: torch.device,
) -> Study:
    """Hold out each of `test_domains` in turn, or else all that the source has not seen."""
    names = source.features.domain_names
    held_out = held_out_domains(source, test_domains, title)
    columns = [apart_from_the_average(names[env], "domain") for env in held_out]
    study = Study(title, columns, notes=list(_NOTES))
    with progress_bar(total=n_trials * len(held_out), desc="Diagnosing", leave=False) as progress:
        for trial in range(n_trials):
            splits = split_domains(source.features.domain, trial)
            cases = []
            for env in held_out:
                encoded = encoded_source(source, Holdout(splits, [env]))
                cases.append(HeldOutCase(encoded, splits, env, trial, device))
            for column, scores in enumerate(run_cases(cases, n_hparams)):
                study.scores[column, trial] = scores
                progress.update()
    return study
