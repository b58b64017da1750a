"""Taking one run through its unfinished stages. The same code serves Slurm and the local pool."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO

from dare_domainbed.cluster.ledger import Attempt, Finish, Ledger, Run, Stage, Submission
from dare_domainbed.files import set_aside
from dare_domainbed.locks import locked, this_node

Stopping = Callable[[], bool]
_POLL_SECONDS = 0.2
# A watcher kills the command's whole process group once our end of its stdin closes. That
# happens however this process ends, kill -9 included, so no child can outlive it.
_TETHER = (
    'exec 3<&0 </dev/null; (trap "" HUP INT TERM USR2; read _ <&3; kill -s KILL 0) & exec "$@"'
)


def _call(
    stage: Stage, cwd: str, env: Mapping[str, str], log: IO[bytes], lock: int, stopping: Stopping
) -> int:
    # The child inherits the lock, so that it is held for as long as anything could still write.
    with subprocess.Popen(
        ["/bin/sh", "-c", _TETHER, "sh", *stage.argv],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        cwd=cwd,
        env=env,
        pass_fds=[lock],
        start_new_session=True,
    ) as child:
        while child.poll() is None and not stopping():
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    return child.returncode


def _run_stages(
    ledger: Ledger, run: Run, cwd: str, env: Mapping[str, str], lock: int, stopping: Stopping
) -> str:
    """Give the reason why the run did not finish, or nothing."""
    finished = list(map(ledger.is_finished_now, run.stages))
    for stage, done in zip(run.stages, finished, strict=True):
        # Saves must not outlast an attempt that starts afresh, and overwrites what they count on.
        if stage.saves and (done or not stage.resumes):
            shutil.rmtree(ledger.sweep / stage.saves, ignore_errors=True)
    if all(finished):
        return ""
    with ledger.run_file(run.name, "log").open("ab", buffering=0) as log:
        for stage in run.stages[finished.index(False) :]:
            if stopping():
                return "it was stopped"
            records = None if stage.resumes else stage.appends_to
            for file in filter(None, [*stage.overwrites, records]):
                set_aside(ledger.sweep / file)
            log.write(f"--- {time.ctime()} on {os.uname().nodename}\n".encode())
            status = _call(stage, cwd, env, log, lock, stopping)
            if status < 0:
                # A signal for the whole task may reach the child before it reaches us.
                time.sleep(0 if stopping() else 1)
                return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
            if status or not ledger.is_finished(stage):
                return f"it exited with status {status}" + ("" if status else " but left no result")
    return ""


def execute(
    ledger: Ledger,
    submission: Submission,
    run: Run,
    stopping: Stopping,
    environment: Mapping[str, str] | None = None,
) -> bool:
    """Say whether the run is finished afterwards. It is safe to repeat, also at the same time."""
    env = {**os.environ, **submission.context.environment, **(environment or {})}
    token, cwd = submission.token, submission.context.cwd
    if ledger.has_moved(submission):  # Its results would land where nobody looks.
        return False
    with locked(ledger.run_file(run.name, "lock"), stopping, children_write=True) as lock:
        if not lock:
            return False
        lost = lock.lost.is_set
        ledger.save_attempt(run.name, Attempt(token, "running"))
        try:
            reason = _run_stages(
                ledger, run, cwd, env, lock.descriptor, lambda: stopping() or lost()
            )
        except OSError as error:
            reason = f"it could not start: {error}"
        if lost():  # The run is another's now, or its folder has gone.
            return False
        if reason and not stopping():
            ledger.save_attempt(run.name, Attempt(token, "failed", reason))
        else:
            ended = None if reason else Finish(this_node(), time.time())
            ledger.save_attempt(run.name, Attempt(token, "stopped", finish=ended))
        return not reason
