"""The diagnosis of a finished sweep's own backbones."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.backbone.extraction import best_device
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, Case, run_arms
from dare_domainbed.diagnosis.study import CONTROL, Study, measure
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.features import Features
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.findings import enforce
from dare_domainbed.host import declarations
from dare_domainbed.host.checkpoints import CHECKPOINT
from dare_domainbed.host.data_checks import check_dataset
from dare_domainbed.host.job_data import is_dealt_at_random
from dare_domainbed.host.weight_cache import has_pretrained_backbone
from dare_domainbed.pipeline import sources
from dare_domainbed.pipeline.backbones import Backbone, splits_of
from dare_domainbed.pipeline.plan import CHEATING_FOLDER
from dare_domainbed.progress import progress_bar
from dare_domainbed.report import provenance, variants
from dare_domainbed.report.collect import environment_names
from dare_domainbed.report.records import RESULTS, Run, read_run
from dare_domainbed.report.sweeps import read_sweeps

_OF_THE_HEAD = ("head", "dare_", "revision", "augmented_passes")


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Path]
    data_dir: Path | None = None
    datasets: Collection[str] | None = None
    n_hparams: int = 20
    n_trials: int | None = None
    control: bool = True


def _is_pretrained(run: Run) -> bool:
    source = run.last.get("source")
    return isinstance(source, dict) and source.get("fine_tuned") is False


def _backbone_settings(run: Run) -> variants.Settings:
    return {k: v for k, v in variants.settings(run).items() if not k.startswith(_OF_THE_HEAD)}


def _validation(run: Run) -> tuple[float, int]:
    """Rank a backbone by the training domains at its last step, which is what model.pkl holds."""
    envs = set(range(run.n_envs)) - set(run.args["test_envs"])
    return float(np.mean([run.last[f"env{e}_out_acc"] for e in envs])), run.args["hparams_seed"]


def _cheating_runs(sweeps: Collection[Path]) -> list[Run]:
    records = (path for sweep in sweeps for path in (sweep / CHEATING_FOLDER).glob(f"*/{RESULTS}"))
    runs = (read_run(path.parent) for path in sorted(records))
    return [run for run in runs if run.finished and (run.folder / CHECKPOINT).is_file()]


class _Diagnoser:
    def __init__(
        self, request: Request, study: Study, cheating: Sequence[Run], warnings: list[str]
    ):
        self.request, self.study, self.warnings = request, study, warnings
        self.cheating = {run.args["trial_seed"]: run for run in cheating}
        # Features are kept only in a sweep that is ours: a stock one is left as it is.
        ours = (d for d in request.inputs if os.access(d / STATE_FOLDER, os.W_OK))
        self.store = next(ours, None)
        self.control = request.control
        self._shared: dict[str, tuple[Backbone, Features]] = {}

    def _features(self, backbone: Backbone) -> Features:
        return backbone.features(self.store, 0, self.request.inputs)

    def _remembered(self, role: str, backbone: Backbone) -> tuple[Backbone, Features]:
        if role not in self._shared or self._shared[role][0].name != backbone.name:
            self._shared[role] = backbone, self._features(backbone)
        return self._shared[role]

    def _case(self, run: Run, backbone: Backbone, rows: Features) -> Case:
        [env], splits = run.args["test_envs"], splits_of(run.args, rows.domain)
        return Case(
            rows, splits, env, run.args["trial_seed"], backbone.dataset.num_classes, best_device()
        )

    def _cheating_full(self, case: Case, honest: Backbone) -> dict[str, float]:
        if case.trial not in self.cheating:
            self.study.notes.append(
                f"A trial has no finished {CHEATING_FULL} job. `launch` runs those for a spec with "
                "cheating = true."
            )
            return {}
        run = self.cheating[case.trial]
        backbone, rows = self._remembered("cheating", Backbone.of_run(run, honest.data_dir))
        if backbone.origin["data"] != honest.origin["data"]:
            self.study.notes.append(f"No {CHEATING_FULL}: its job dealt the images out otherwise.")
            return {}
        return {CHEATING_FULL: case.score(backbone.trained.head, rows)}

    def _control(self, run: Run, honest: Backbone) -> dict[str, float]:
        dataset = run.args["dataset"]
        if not has_pretrained_backbone(dataset, honest.hparams) or is_dealt_at_random(dataset):
            self.study.notes.append("There is no control, since no pretrained backbone fits here.")
        elif self.control:
            try:
                backbone, rows = self._remembered(
                    "control", Backbone.pretrained(run.args, honest.data_dir)
                )
            except UserError as error:
                self.warnings.append(f"The pretrained control is left out. {error}")
                self.control = False
                return {}
            measures = run_arms(
                self._case(run, backbone, rows), self.request.n_hparams, curve=False
            )
            return {arm + CONTROL: value for arm, value in measures.arms.items()}
        return {}

    def add(self, run: Run) -> None:
        data_dir = sources.data_dir_of(run, self.request.data_dir)
        if _is_pretrained(run):
            backbone, rows = self._remembered("control", Backbone.pretrained(run.args, data_dir))
        else:
            backbone = Backbone.of_run(run, data_dir)
            rows = self._features(backbone)
        if mismatch := backbone.mismatch(rows):
            self.warnings.append(mismatch)
        case = self._case(run, backbone, rows)
        [measures] = measure([case], self.request.n_hparams)
        self.study.measures[case.test_env, case.trial] = measures
        if backbone.checkpoint:
            measures.arms[ERM] = case.score(backbone.trained.head)
            measures.arms.update(
                self._cheating_full(case, backbone), **self._control(run, backbone)
            )


def _experiments(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group the runs by dataset, and within it by any setting in which their backbones differ."""
    by_dataset = defaultdict(list)
    for run in runs:
        by_dataset[run.args["dataset"]].append((run, _backbone_settings(run)))
    groups = defaultdict(list)
    for dataset, members in sorted(by_dataset.items()):
        telling = sorted(
            variants.differing(one for _, one in members) - {"route", "backbone_draws"}
        )
        for run, one in members:
            detail = ", ".join(f"{key}={one.get(key, 'default')}" for key in telling)
            groups[f"{dataset} ({detail})" if detail else dataset].append(run)
    return groups


def diagnose(request: Request) -> tuple[list[Study], list[str]]:
    sweeps = read_sweeps(request.inputs)
    single = [run for run in sweeps.runs if len(run.args["test_envs"]) == 1]
    runs = sources.with_checkpoints(filter(sources.is_erm, single), sweeps)
    runs += filter(_is_pretrained, single)
    warnings = sources.warnings_of(sweeps)
    if not runs:
        wanted = "There is no finished ERM job with a checkpoint and one test env to diagnose."
        raise UserError(" ".join([wanted, *warnings]))
    present = {run.args["dataset"] for run in runs}
    for name in sorted(set(request.datasets or ()) - present):
        raise unknown_name("dataset in these runs:", name, present)
    runs = [run for run in runs if run.args["dataset"] in (request.datasets or present)]
    trials = sorted({run.args["trial_seed"] for run in runs})[: request.n_trials]
    sources.declare_recorded_folders(runs)
    for dataset, where in {
        (r.args["dataset"], sources.data_dir_of(r, request.data_dir)) for r in runs
    }:
        enforce(check_dataset(dataset, where).findings)
    known, cheating = provenance.of_runs(runs, []), _cheating_runs({r.folder.parent for r in runs})
    warnings += provenance.mixture_warnings(runs, known)

    studies = []
    for title, group in _experiments(runs).items():
        dataset, settings = group[0].args["dataset"], _backbone_settings(group[0])
        study = Study(
            title, environment_names(dataset, group, declarations.environments, known, warnings)
        )
        alike = [
            r
            for r in cheating
            if r.args["dataset"] == dataset and _backbone_settings(r) == settings
        ]
        diagnoser = _Diagnoser(request, study, alike, warnings)
        best = {
            (run.args["trial_seed"], run.args["test_envs"][0]): run
            for run in sorted(group, key=_validation)
            if run.args["trial_seed"] in trials
        }
        for key in progress_bar(sorted(best), f"Diagnosing {dataset}", leave=False):
            diagnoser.add(best[key])
        if absent := [
            name for env, name in enumerate(study.envs) if all(e != env for _, e in best)
        ]:
            study.notes.append(f"X: no finished job holds out {', '.join(absent)} alone.")
        studies += [study] if best else []
    return studies, warnings
