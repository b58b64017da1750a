"""Taking one run through its unfinished stages. The same code serves Slurm and the local pool."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from dare_domainbed.cluster import legacy
from dare_domainbed.cluster.ledger import Attempt, Finish, Ledger, Run, Stage, Submission
from dare_domainbed.files import set_aside
from dare_domainbed.locks import Lock, locked, this_node

Stopping = Callable[[], bool]
_POLL_SECONDS = 0.2
_WITHDRAWAL_SECONDS = 2
_STOPPED = "it was stopped"
# A signal for the whole task may reach the child this long before it reaches us.
_SIGNAL_LAG_SECONDS = 1
# A watcher kills the command's whole process group once our end of its stdin closes. That
# happens however this process ends, kill -9 included, so no child can outlive it.
_TETHER = (
    'exec 3<&0 </dev/null; (trap "" HUP INT TERM USR2; read _ <&3; kill -s KILL 0) & exec "$@"'
)


@dataclass
class _Withdrawal:
    """Watches whether a run has been taken out of its submission, as `--redo` does."""

    ledger: Ledger
    token: str
    name: str
    _next_look: float = 0.0
    _has_come: bool = False

    def allows(self, stage: Stage) -> bool:
        return self.ledger.may_start(self.token, self.name, stage)

    def has_come(self) -> bool:
        """Say whether the run must stop now. A shared file system is asked only now and then."""
        if not self._has_come and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _WITHDRAWAL_SECONDS
            self._has_come = self.ledger.is_withdrawn(self.token, self.name)
        return self._has_come


@dataclass(frozen=True)
class _Commands:
    """Starts the commands of one run, while that run's lock is held."""

    cwd: str
    environment: Mapping[str, str]
    lock: Lock
    stopping: Stopping
    withdrawal: _Withdrawal

    def must_stop(self) -> bool:
        return self.stopping() or self.lock.lost.is_set() or self.withdrawal.has_come()

    def call(self, stage: Stage, log: IO[bytes]) -> int:
        """Run the stage's command until it ends or must stop, and give its exit status."""
        with subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *legacy.upgrade_command(stage.argv)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=self.cwd,
            env=self.environment,
            # The child inherits the lock, so that it is held while anything could still write.
            pass_fds=[self.lock.descriptor],
            start_new_session=True,
        ) as child:
            while child.poll() is None and not self.must_stop():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
        return child.returncode


def _run_stage(ledger: Ledger, stage: Stage, commands: _Commands, log: IO[bytes]) -> str:
    """Run one stage. Give the reason why it did not finish, or nothing."""
    if commands.must_stop() or not commands.withdrawal.allows(stage):
        return _STOPPED
    for file in stage.overwrites:
        set_aside(ledger.sweep / file)
    if stage.appends_to and not stage.resumes:
        set_aside(ledger.sweep / stage.appends_to)
    log.write(f"--- {time.ctime()} on {os.uname().nodename}\n".encode())
    status = commands.call(stage, log)
    if status < 0:
        if not commands.must_stop():
            time.sleep(_SIGNAL_LAG_SECONDS)
        return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    if status > 0:
        return f"it exited with status {status}"
    if not ledger.is_finished(stage):
        return "it exited with status 0 but left no result"
    return ""


def _run_stages(ledger: Ledger, run: Run, commands: _Commands) -> str:
    """Run the first unfinished stage and all later ones. Give the reason if one did not finish."""
    finished = [ledger.is_finished_now(stage) for stage in run.stages]
    for stage, done in zip(run.stages, finished, strict=True):
        # Saves must not outlast an attempt that starts afresh, and overwrites what they count on.
        if stage.saves and (done or not stage.resumes):
            shutil.rmtree(ledger.sweep / stage.saves, ignore_errors=True)
    if all(finished):
        return ""
    with ledger.run_file(run.name, "log").open("ab", buffering=0) as log:
        for stage in run.stages[finished.index(False) :]:
            reason = _run_stage(ledger, stage, commands, log)
            if reason:
                return reason
    return ""


def execute(
    ledger: Ledger,
    submission: Submission,
    run: Run,
    stopping: Stopping,
    environment: Mapping[str, str] | None = None,
) -> bool:
    """Do a run, and say whether it needs no more. It is safe to repeat, also at the same time."""
    if ledger.has_moved(submission):  # Its results would land where nobody looks.
        return False
    if ledger.is_withdrawn(submission.token, run.name):  # Its lock may be its successor's by now.
        return True
    submitted = legacy.upgrade_environment(submission.context.environment)
    variables = {**os.environ, **submitted, **(environment or {})}
    token = submission.token
    with locked(ledger.run_file(run.name, "lock"), stopping, children_write=True) as lock:
        if not lock:
            return False
        if not ledger.may_start(token, run.name, run.stages[0]):
            return True
        started = time.monotonic()
        ledger.save_attempt(run.name, Attempt(token, "running"))
        withdrawal = _Withdrawal(ledger, token, run.name)
        commands = _Commands(submission.context.cwd, variables, lock, stopping, withdrawal)
        try:
            reason = _run_stages(ledger, run, commands)
        except OSError as error:
            reason = f"it could not start: {error}"
        if lock.lost.is_set():  # The run is another's now, or its folder has gone.
            return False
        if not reason:
            finish = Finish(this_node(), time.time(), time.monotonic() - started)
            outcome = Attempt(token, "stopped", finish=finish)
        elif stopping() or reason == _STOPPED or ledger.is_withdrawn(token, run.name):
            outcome = Attempt(token, "stopped")
        else:
            outcome = Attempt(token, "failed", reason)
        ledger.save_attempt(run.name, outcome)
        if reason == _STOPPED and not withdrawal.allows(run.stages[-1]):
            ledger.withdraw(token, run.name)  # It was left only to finish its training.
        return not reason or ledger.is_withdrawn(token, run.name)
