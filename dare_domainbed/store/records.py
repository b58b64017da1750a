"""What a line of results.jsonl holds, and how it is written."""

import json
import os
from pathlib import Path

import msgspec

from dare_domainbed.data.columns import Columns
from dare_domainbed.store.inputs import FIT, INPUTS, FitSummary, RecordedInputs
from dare_domainbed.store.job import VARIANT_OF, Hparams, Job

FORMAT = 1
FEATURES_FILE = "features file"  # The `backbone` of heads that have no network.
RESULTS = "results.jsonl"
DONE = "done"
CHECKPOINT = "model.pkl"
# It records a digest of its code as a user's algorithm does, but needs no plugin.
_OUR_ALGORITHM = "LP-FT"
Part = tuple[int, str]  # An env, and its "in" or "out" split.


class Provenance(msgspec.Struct, frozen=True):
    """What a head of the shared route was fitted on. A record holds it under `source`."""

    format: int = FORMAT
    head: str | None = None
    revision: str = ""
    backbone: str = ""
    """The source's name on the leaderboard, if the hparams do not tell it."""
    checkpoint: str = ""
    sha256: str | None = None
    origin: str | None = None
    """A hash of all that decides the features. `sha256` and `data` are two parts of it."""
    data: str | None = None
    fine_tuned: bool = True
    backbone_draws: int | None = None
    augmented_passes: int = 0
    diverged: bool = False
    class_balanced: bool = False
    """Whether the fit weighed the classes equally."""
    weights: str = "last"
    """Which of a job's weights: "last", "selected" or "averaged". With no network, "none"."""
    step: int | None = None
    """The selected step. The record itself stands at the last, where leave-one-out can pair it."""
    columns: Columns = Columns()
    """How a features file was read."""

    def find_checkpoint(self, head_folder: Path) -> Path | None:
        """Look for the checkpoint where it was, and then beside the head: a sweep may move."""
        recorded = Path(self.checkpoint)
        beside = head_folder.parent / recorded.parent.name / recorded.name
        for path in (recorded, beside):
            if os.path.isfile(path):
                return path
        return None


class LegacyFacts(msgspec.Struct, frozen=True):
    """How a result of an earlier release differs from one of today. `store.legacy` finds these.

    All are false for today's results, and for those of DomainBed alone.
    """

    fitted_by_old_rules: bool = False
    """Whether it is a head from before heads recorded their fit. A new fit takes its label."""
    saw_recent_inputs: bool = False
    """Whether its head was fitted on a store of the last batches, and not on every row."""
    knew_no_prior: bool = False
    """Whether it is a DARE head from before DARE could take a prior."""
    digests_one_file: bool = False
    """Whether its digest of a user's network covers only the file that defines the function."""
    inputs_had_changed: bool = False
    """Whether it was fitted on data or weights that had changed since its backbone trained."""
    ignored_class_balanced: bool = False
    """Whether it did not weigh the classes equally, though its backbone did."""


class Record(msgspec.Struct, gc=False):
    """One line of results.jsonl: a job's accuracies at one step."""

    job: Job
    step: int
    accuracies: dict[str, float]
    """By DomainBed's keys, such as `env0_in_acc`. Those that no rule needs may be absent."""
    n_envs: int
    hparams: Hparams | None = None
    epoch: float | None = None
    data_dir: str | None = None
    source: Provenance | None = None
    uses_test_inputs: bool = False
    loss_diverged: bool = False
    inputs: RecordedInputs = RecordedInputs()
    fit: FitSummary = FitSummary()
    legacy: LegacyFacts = LegacyFacts()

    @property
    def is_stock_head(self) -> bool:
        """Whether the job fitted one of our heads itself."""
        return self.hparams is not None and "head_store_size" in self.hparams

    @property
    def trained_by(self) -> str:
        """The algorithm that trained the network, also under a head or for a variant."""
        if not self.source or VARIANT_OF in self.job.overrides:
            return self.job.parent
        backbone, plus, _ = self.job.algorithm.partition("+")
        return backbone.removesuffix("-avg") if plus else "ERM"

    def accuracy(self, env: int, split: str) -> float:
        return self.accuracies[accuracy_key(env, split)]

    def as_line(self, folder: Path) -> str:
        """Give the line of results.jsonl for a head whose folder is `folder`."""
        content = {
            "args": {**self.job.as_args(), "data_dir": self.data_dir, "output_dir": str(folder)},
            **self.accuracies,
            "step": self.step,
            "epoch": self.epoch,
            "hparams": self.hparams,
            "source": {**msgspec.to_builtins(self.source), "choice": self.fit.choice},
            "uses_test_inputs": self.uses_test_inputs,
            "head_converged": self.fit.converged,
            INPUTS: self.inputs,
            FIT: self.fit,
        }
        return json.dumps(content, sort_keys=True, default=msgspec.to_builtins) + "\n"


def accuracy_key(env: int, split: str) -> str:
    return f"env{env}_{split}_acc"


def has_users_algorithm(record: Record) -> bool:
    """Say whether a job, or the backbone of a head, was trained by an algorithm from a plugin."""
    if not record.inputs.code or record.inputs.code_is_the_checkouts:
        return False
    algorithm = record.job.parent.partition("+")[0]
    return algorithm.removesuffix("-avg") != _OUR_ALGORITHM
