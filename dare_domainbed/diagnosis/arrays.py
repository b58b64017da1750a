"""The diagnosis of anyone's features."""

from collections.abc import Collection

from dare_domainbed.data.splits import split_domains
from dare_domainbed.devices import chosen_device
from dare_domainbed.diagnosis.arms import Case
from dare_domainbed.diagnosis.study import Study, measure
from dare_domainbed.errors import unknown_name
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.boards.board import apart_from_the_average

_NOTES = (
    "The network behind these features must never have been trained on a held-out domain. "
    "--test_domains says which to hold out.",
    "Trials share one backbone, so the intervals leave out its variation.",
)


def study_features(
    source: FeatureSource,
    title: str,
    n_trials: int,
    n_hparams: int,
    test_domains: Collection[str] | None,
) -> Study:
    """Hold out each of `test_domains` in turn, or else all that the source has not seen."""
    names = source.features.domain_names
    for name in sorted(set(test_domains or ()) - set(names)):
        raise unknown_name("domain", name, names)
    unseen = [name for env, name in enumerate(names) if env not in source.seen_domains]
    held_out = [env for env, name in enumerate(names) if name in (test_domains or unseen or names)]
    columns = [apart_from_the_average(names[env], "domain") for env in held_out]
    study = Study(title, columns, notes=list(_NOTES))
    with progress_bar(total=n_trials * len(held_out), desc="Diagnosing", leave=False) as progress:
        for trial in range(n_trials):
            splits = split_domains(source.features.domain, trial)
            cases = [Case(source, splits, env, trial, chosen_device()) for env in held_out]
            for column, measures in enumerate(measure(cases, n_hparams)):
                study.measures[column, trial] = measures
                progress.update()
    return study
