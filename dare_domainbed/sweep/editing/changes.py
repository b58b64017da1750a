"""What a launch changes in its sweep before it starts runs. A dry run finds the same."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.store.same_code import SameCode
from dare_domainbed.sweep.editing import setting_aside, stale
from dare_domainbed.sweep.editing.earlier_specs import all_stale_jobs, heads_of_other_variants
from dare_domainbed.sweep.editing.redo import plan_redo, redo_of_heads
from dare_domainbed.sweep.editing.setting_aside import LedgerWithout, Redo
from dare_domainbed.sweep.editing.stale import StaleJob, SweepContents
from dare_domainbed.sweep.plan import Plan
from dare_domainbed.sweep.spec import Spec


@dataclass(frozen=True)
class Changes:
    """The answers of `--keep` and `--redo`, and what they leave unanswered."""

    contents: SweepContents
    kept: Sequence[SameCode]
    redos: list[Redo]
    """Any that was interrupted, the one that is asked for, and that of heads' changed variants."""
    ledger: LedgerWithout
    """The sweep as it will be after those."""
    stale_jobs: list[StaleJob]
    """Those that neither flag has answered for."""
    edited_heads: dict[str, Counter[str]]
    """The rows of each head that was edited. Heads are cheap, and so are fitted again unasked."""

    def refuse_stale_jobs(self) -> None:
        if self.stale_jobs:
            raise UserError(stale.refusal(self.contents, self.stale_jobs))

    def sentences(self, is_dry_run: bool = False) -> list[str]:
        """Say what happens to stored results and live runs, or what would."""
        are = "would be" if is_dry_run else "are"
        said = []
        for name in dict.fromkeys(statement.name for statement in self.kept):
            said.append(f"The results of {name} {are} kept, as those of its current code.")
        for redo in self.redos:
            said += _sentences_of(redo, self.contents.sweep, is_dry_run)
        for head, rows in self.edited_heads.items():
            said.append(
                f"The code of {head} has changed, so these rows are stale and {are} fitted again: "
                f"{stale.counted(rows)}. The old ones stay, under their revision. --redo {head} "
                "sets them aside."
            )
        return said


def _sentences_of(redo: Redo, sweep: Path, is_dry_run: bool) -> list[str]:
    """Say what one `--redo` does, or would do."""
    are, will = ("would be", "would") if is_dry_run else ("are", "will")
    place = sweep / redo.destination
    if is_dry_run:  # The folder is named for the time of the launch.
        place = place.parent
    said = []
    if redo.n_live_runs:
        said.append(f"{redo.n_live_runs:,} live run(s) {are} cancelled.")
    if redo.rows:
        rows = stale.counted(Counter(redo.rows))
        said.append(f"The earlier results of {rows} {are} set aside in {place}.")
    if redo.runs_after_training:
        said.append(
            f"{len(redo.runs_after_training):,} run(s) {will} finish training their backbone, and "
            "then stop. Launch again once they have, for their heads."
        )
    return said


def _edited_heads(
    planned: Plan, contents: SweepContents, gone: set[str]
) -> dict[str, Counter[str]]:
    """Count the stored jobs that stay, of each head whose code has changed."""
    edited = {}
    for head in planned.own_heads:
        revision = contents.edited_revision(head)
        if not revision:
            continue
        results = contents.heads_of_revision(head, revision)
        rows = Counter(result.job.algorithm for result in results if result.folder.name not in gone)
        if rows:
            edited[head] = rows
    return edited


def find_changes(
    spec: Spec, planned: Plan, kept: Sequence[SameCode], redone: Sequence[str]
) -> Changes:
    """Compare the sweep with today's code. The `kept` statements must be assumed by then."""
    contents = SweepContents(spec.output_dir, planned.head_folders())
    redos = []
    interrupted = setting_aside.interrupted(contents.sweep)
    if interrupted:
        redos.append(interrupted)
    if redone:
        redos.append(plan_redo(redone, spec, planned, contents))
    gone = {path for redo in redos for path in redo.paths}
    outdated = [
        head for head in heads_of_other_variants(spec, contents) if head.folder.name not in gone
    ]
    if outdated:  # They are cheap to fit again, and the bare name belongs to today's variant.
        redos.append(redo_of_heads(outdated))
        gone.update(redos[-1].paths)
    stale_jobs = []
    for job in all_stale_jobs(spec, planned, contents):
        if str(job.folder.relative_to(contents.sweep)) not in gone:
            stale_jobs.append(job)
    ledger = LedgerWithout(contents.sweep, gone)
    return Changes(
        contents, kept, redos, ledger, stale_jobs, _edited_heads(planned, contents, gone)
    )
