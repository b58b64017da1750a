"""Questions to Slurm. A failed call raises: it must never read as an empty queue."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dare_domainbed.cluster.ledger import Submission
from dare_domainbed.errors import UserError

_TIMEOUT_SECONDS = 180
_DEFAULT_ARRAY_SIZE = 1001


class SlurmUnreachable(UserError):
    """Slurm gave no answer, so nothing is known of its queue."""


class Array(NamedTuple):
    """A job's id means nothing without its cluster, which is empty for this machine's own."""

    cluster: str
    job: str


@dataclass(frozen=True)
class Site:
    """What a cluster's configuration says."""

    name: str
    largest_array: int


@dataclass(frozen=True)
class QueuedTask:
    """One line of squeue."""

    array: Array
    state: str
    reason: str


def call(program: str, *arguments: str, cluster: str = "") -> str:
    # Variables such as SQUEUE_PARTITION would hide jobs from us.
    hiding = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")
    env = {k: v for k, v in os.environ.items() if not k.startswith(hiding)}
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *arguments]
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


def site(cluster: str = "") -> Site:
    config = call("scontrol", "show", "config", cluster=cluster)
    limits = re.findall(r"\b(?:MaxArraySize|MaxJobCount|max_array_tasks)\s*=\s*(\d+)", config)
    name = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
    largest = max(min(map(int, limits), default=_DEFAULT_ARRAY_SIZE), 1)
    return Site(name[1] if name else "", largest)


def _lines(cluster: str, users: Collection[int], fields: str) -> list[str]:
    owners = f"--user={','.join(map(str, users))}"
    return call("squeue", "--all", "-h", "-r", owners, "-o", fields, cluster=cluster).splitlines()


def _clusters(submissions: Sequence[Submission]) -> set[str]:
    """Naming a cluster needs accounting, so this machine's own goes unnamed."""
    names = {name for one in submissions for name in one.slurm_cluster.split(",")}
    own = site().name if any(names) else ""
    return {"" if name == own else name for name in names}


def queue(
    submissions: Sequence[Submission], unfinished: Sequence[Submission]
) -> dict[tuple[str, int], QueuedTask]:
    """Give the live tasks by (token, index), in one call for each cluster of the `unfinished`.

    Jobs are known by the token in their name, since ids are reused and are learnt too late.
    """
    tokens = {submission.token for submission in submissions}
    users = {submission.user for submission in submissions}
    tasks = {}
    for cluster in _clusters(unfinished):
        try:
            lines = _lines(cluster, users, "%i|%T|%j|%r")
        except SlurmUnreachable as error:
            hint = (
                f" The jobs went to the cluster {cluster}. If the sweep has left it for good, "
                "remove its _dare/cluster/submissions."
            )
            raise SlurmUnreachable(f"{error}{hint if cluster else ''}") from error
        for line in lines:
            found = re.fullmatch(r"(\d+)(?:_(\d+))?\|(\w+)\|[^|]*-(\w+)\|(.*)", line.strip())
            if found and found[4] in tokens:
                task = QueuedTask(Array(cluster, found[1]), found[3], found[5])
                tasks[found[4], int(found[2] or 0)] = task
    return tasks


def scripts(cluster: str) -> Iterator[tuple[str, str]]:
    """Give the id and the batch script of each of this user's live jobs."""
    for line in _lines(cluster, [os.getuid()], "%F|%o"):
        job, _, script = line.strip().partition("|")
        yield job, script


def standing(job: str) -> Literal["running", "in grace time", "ending"]:
    """Slurm itself decides what becomes of a job that is ending."""
    facts = call("scontrol", "show", "job", job)
    if "JobState=RUNNING" not in facts:
        return "ending"
    return "in grace time" if re.search(r"\bPreemptTime=\d", facts) else "running"


def cancel(arrays: Collection[Array]) -> None:
    for cluster in {array.cluster for array in arrays}:
        jobs = sorted(array.job for array in arrays if array.cluster == cluster)
        call("scancel", "--quiet", *jobs, cluster=cluster)
