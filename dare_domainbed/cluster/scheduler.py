"""Questions to Slurm. A failed call raises: it must never read as an empty queue."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dare_domainbed.cluster.ledger import Submission
from dare_domainbed.errors import UserError

TIMEOUT_SECONDS = 180
_DEFAULT_ARRAY_SIZE = 1001
# Variables such as SQUEUE_PARTITION would hide jobs from us.
_HIDING_VARIABLES = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")
# What squeue is asked to print, and how a line of ours then reads. A job's name ends in its token.
_TASK_FIELDS = "%i|%T|%j|%r"
_TASK_LINE = re.compile(
    r"(?P<job>\d+)(?:_(?P<index>\d+))?\|(?P<state>\w+)\|[^|]*-(?P<token>\w+)\|(?P<reason>.*)"
)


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
    """Run one of Slurm's programs, and give what it prints."""
    env = {name: os.environ[name] for name in os.environ if not name.startswith(_HIDING_VARIABLES)}
    command = [program]
    if cluster:
        command.append(f"--clusters={cluster}")
    command += arguments
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", env=env, timeout=TIMEOUT_SECONDS
        )
    except FileNotFoundError as error:
        raise SlurmUnreachable(f"Slurm's {program} is not on this machine's PATH.") from error
    except subprocess.TimeoutExpired as error:
        raise SlurmUnreachable(f"Slurm's {program} did not answer.") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise SlurmUnreachable(f"Slurm does not answer ({program}: {said}).")
    return done.stdout


def site(cluster: str = "") -> Site:
    """Ask for a cluster's name, and for the most tasks that it takes in one array."""
    config = call("scontrol", "show", "config", cluster=cluster)
    limits = re.findall(r"\b(?:MaxArraySize|MaxJobCount|max_array_tasks)\s*=\s*(\d+)", config)
    name = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
    largest = max(min(map(int, limits), default=_DEFAULT_ARRAY_SIZE), 1)
    return Site(name[1] if name else "", largest)


def _squeue(cluster: str, users: Collection[int], fields: str) -> list[str]:
    """Give a line with these `fields` for each live task of these users."""
    owners = f"--user={','.join(map(str, users))}"
    return call("squeue", "--all", "-h", "-r", owners, "-o", fields, cluster=cluster).splitlines()


def _clusters(submissions: Sequence[Submission]) -> set[str]:
    """Give the clusters that the submissions went to, with "" for this machine's own."""
    names: set[str] = set()
    for submission in submissions:
        names.update(submission.slurm_cluster.split(","))
    # Naming a cluster needs accounting, which a site with only one may lack.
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
            lines = _squeue(cluster, users, _TASK_FIELDS)
        except SlurmUnreachable as error:
            if not cluster:
                raise
            raise SlurmUnreachable(
                f"{error} The jobs went to the cluster {cluster}. If the sweep has left it for "
                "good, remove its _dare/cluster/submissions."
            ) from error
        for line in lines:
            found = _TASK_LINE.fullmatch(line.strip())
            if found and found["token"] in tokens:
                task = QueuedTask(Array(cluster, found["job"]), found["state"], found["reason"])
                tasks[found["token"], int(found["index"] or 0)] = task
    return tasks


def scripts(cluster: str) -> Iterator[tuple[str, str]]:
    """Give the id and the batch script of each of this user's live jobs."""
    for line in _squeue(cluster, [os.getuid()], "%F|%o"):
        job, _, script = line.strip().partition("|")
        yield job, script


def standing(job: str) -> Literal["running", "in grace time", "ending"]:
    """Ask how a job stands. Slurm itself decides what becomes of one that is ending."""
    facts = call("scontrol", "show", "job", job)
    if "JobState=RUNNING" not in facts:
        return "ending"
    return "in grace time" if re.search(r"\bPreemptTime=\d", facts) else "running"


def cancel(arrays: Collection[Array]) -> None:
    """Cancel the arrays, in one call for each cluster."""
    for cluster in {array.cluster for array in arrays}:
        jobs = sorted(array.job for array in arrays if array.cluster == cluster)
        call("scancel", "--quiet", *jobs, cluster=cluster)
