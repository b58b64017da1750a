"""The diagnosis of anyone's features."""

from collections.abc import Collection
from pathlib import Path

from dare_domainbed.backbone.extraction import best_device
from dare_domainbed.diagnosis.arms import Case
from dare_domainbed.diagnosis.npz_files import read_features
from dare_domainbed.diagnosis.study import Study, measure
from dare_domainbed.errors import unknown_name
from dare_domainbed.progress import progress_bar
from dare_domainbed.splits import split_domains

_NOTES = (
    "The network behind these features must never have been trained on a held-out domain. "
    "--test_domains says which to hold out.",
    "Trials share one backbone, so the intervals leave out its variation.",
)


def study_features(
    path: Path, n_trials: int, n_hparams: int, test_domains: Collection[str] | None = None
) -> tuple[Study, list[str]]:
    """Hold out each of `test_domains` in turn, or else every domain. Give warnings too."""
    rows, names, warnings = read_features(path)
    for name in sorted(set(test_domains or ()) - set(names)):
        raise unknown_name("domain", name, names)
    held_out = [env for env, name in enumerate(names) if name in (test_domains or names)]
    study = Study(path.stem, [names[env] for env in held_out], notes=list(_NOTES))
    n_classes = int(rows.y.max()) + 1
    with progress_bar(total=n_trials * len(held_out), desc="Diagnosing", leave=False) as progress:
        for trial in range(n_trials):
            splits = split_domains(rows.domain, trial)
            cases = [Case(rows, splits, env, trial, n_classes, best_device()) for env in held_out]
            for column, measures in enumerate(measure(cases, n_hparams)):
                study.measures[column, trial] = measures
                progress.update()
    return study, warnings
