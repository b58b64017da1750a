"""Which step of its training jobs a sweep fits heads on, and the file that records the choice."""

from pathlib import Path

import msgspec

from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, write_text
from dare_domainbed.host import checkout
from dare_domainbed.notices import warn
from dare_domainbed.store.results import read_folder

FORMAT = 1


class StepChoice(msgspec.Struct, frozen=True):
    """What a sweep's first launch chose. Later launches go on with it, so that no work is lost."""

    backbone_step: str
    """The step that heads are fitted on if the spec names none: "selected" or "last"."""
    keeps_selected: bool
    """Whether the job behind every row keeps its selected step, also one with no heads yet.

    A job's saves state what it keeps, so this must not change while jobs are under way.
    """
    format: int = FORMAT


def _path(sweep: Path) -> Path:
    return sweep / STATE_FOLDER / "backbone_step.json"


def _recorded_choice(sweep: Path) -> StepChoice | None:
    """Read the choice of the sweep's first launch, if it has recorded one."""
    path = _path(sweep)
    if not path.is_file():
        return None
    try:
        content = msgspec.json.decode(path.read_bytes())
        check_version(path, content["format"], FORMAT)
        choice = msgspec.convert(content, StepChoice)
    except (msgspec.DecodeError, KeyError, TypeError):
        choice = None
    if choice is None or choice.backbone_step not in ("selected", "last"):
        raise UserError(
            f"{path} is damaged. It holds no results: move it away, and state backbone_step in "
            "the spec."
        )
    return choice


def record_choice(sweep: Path, choice: StepChoice) -> None:
    """Record the choice, unless an earlier launch has. The caller holds the ledger's lock."""
    if not _path(sweep).exists():
        write_text(_path(sweep), msgspec.json.encode(choice).decode() + "\n")


def _is_training_job(folder: Path) -> bool:
    """Say whether DomainBed's training script has begun a job in this folder."""
    if (folder / "out.txt").exists():  # The script writes it before any record.
        return True
    return any(not result.last.source for result in read_folder(folder).jobs)


def _has_training_jobs(sweep: Path) -> bool:
    """Say whether any training job has started in this folder, or has been queued for it."""
    if not sweep.is_dir():
        return False
    if any(_is_training_job(folder) for folder in sweep.iterdir()):
        return True
    for submission in Ledger(sweep).submissions():
        for task in submission.tasks:
            if any(run.stages[0].appends_to for run in task):
                return True
    return False


def _can_keep_checkpoints() -> bool:
    """Say whether the checkout's script offers each checkpoint. A fork's may not."""
    script = (checkout.root() / "domainbed" / "scripts" / "train.py").read_bytes()
    return b"--save_model_every_checkpoint" in script and b"model_step" in script


def check_checkout(stated: str | None, average_weights: bool) -> None:
    """Refuse heads on weights that the checkout cannot keep, or say that they get the last step."""
    if _can_keep_checkpoints():
        return
    lack = "This DomainBed's train.py has no --save_model_every_checkpoint to write model_stepN.pkl"
    if stated == "selected" or average_weights:
        key = "average_weights" if average_weights else "backbone_step"
        raise UserError(f"{lack}, so its jobs keep only their last step. Remove {key}.")
    if stated is None:
        warn(f'{lack}, so heads are fitted on the last step. State backbone_step = "last".')


def step_choice(sweep: Path | None, stated: str | None) -> StepChoice:
    """Give the sweep's recorded choice, or else the one that a launch would record now.

    `stated` is the spec's `backbone_step`. Jobs that were started with no record keep only their
    last step, so their sweep goes on with that.
    """
    is_new = True
    if sweep is not None:
        recorded = _recorded_choice(sweep)
        if recorded is None and _has_training_jobs(sweep):
            is_new = False
            recorded = _recorded_choice(sweep)  # Another first launch may have just begun them.
        if recorded is not None:
            return recorded
    if is_new and _can_keep_checkpoints():
        return StepChoice(stated or "selected", keeps_selected=True)
    return StepChoice(stated or "last", keeps_selected=False)
