"""Questions to Slurm. A failed call raises: it must never read as an empty queue."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dare_domainbed.cluster.ledger import Submission
from dare_domainbed.errors import UserError

_TIMEOUT_SECONDS = 180
_DEFAULT_ARRAY_SIZE = 1001


class SlurmUnreachable(UserError):
    """Slurm gave no answer, so nothing is known of its queue."""


@dataclass(frozen=True)
class QueuedTask:
    """One line of squeue."""

    job: str
    """The id of the whole array."""
    state: str
    reason: str


def call(*command: str) -> str:
    # Variables such as SQUEUE_PARTITION would hide jobs from us.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", env=env, timeout=_TIMEOUT_SECONDS
        )
    except FileNotFoundError as error:
        raise SlurmUnreachable(f"Slurm's {command[0]} is not on this machine's PATH.") from error
    except subprocess.TimeoutExpired as error:
        raise SlurmUnreachable(f"Slurm's {command[0]} did not answer.") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise SlurmUnreachable(f"Slurm does not answer ({command[0]}: {said}).")
    return done.stdout


def queue(submissions: Sequence[Submission]) -> dict[tuple[str, int], QueuedTask]:
    """Give the live tasks by (token, index), in one call.

    Jobs are known by the token in their name, since ids are reused and are learnt too late.
    """
    tokens = {submission.token for submission in submissions}
    users = ",".join({str(submission.user) for submission in submissions})
    if not tokens:
        return {}
    listing = call("squeue", "--all", "-h", "-r", f"--user={users}", "-o", "%i|%T|%j|%r")
    tasks = {}
    for line in listing.splitlines():
        found = re.fullmatch(r"(\d+)(?:_(\d+))?\|(\w+)\|[^|]*-(\w+)\|(.*)", line.strip())
        if found and found[4] in tokens:
            tasks[found[4], int(found[2] or 0)] = QueuedTask(found[1], found[3], found[5])
    return tasks


def largest_array() -> int:
    config = call("scontrol", "show", "config")
    limits = re.findall(r"\b(?:MaxArraySize|MaxJobCount|max_array_tasks)\s*=\s*(\d+)", config)
    return max(min(map(int, limits), default=_DEFAULT_ARRAY_SIZE), 1)


def cancel(jobs: Collection[str]) -> None:
    if jobs:
        call("scancel", "--quiet", *sorted(jobs))
