"""A bounded pool of workers on this machine, one GPU each where there are GPUs."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

from dare_domainbed.allocation import usable_cpus
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Submission
from dare_domainbed.cluster.worker import execute
from dare_domainbed.locks import is_held, locked
from dare_domainbed.progress import progress_bar


def gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def worker_environments(workers: int | None, on_cpu: bool = False) -> list[dict[str, str]]:
    cards = [] if on_cpu else gpus()
    count = min(workers or len(cards), len(cards)) if cards else workers or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(usable_cpus() // count, 1))
    devices = [{"CUDA_VISIBLE_DEVICES": card} for card in cards] or [{}] * count
    return [{"OMP_NUM_THREADS": threads, **device} for device in devices[:count]]


def _lock_path(ledger: Ledger, token: str) -> Path:
    return ledger.submission_folder(token) / "pool.lock"


def _cancel_path(ledger: Ledger, token: str) -> Path:
    return ledger.submission_folder(token) / "cancelled"


def is_alive(ledger: Ledger, token: str) -> bool:
    return is_held(_lock_path(ledger, token))


def cancel(ledger: Ledger, token: str) -> None:
    """Ask through a file: a process id could be another machine's, or a reused one."""
    _cancel_path(ledger, token).touch()


@contextmanager
def hold(ledger: Ledger, runs: Sequence[Run], context: Context) -> Iterator[Submission]:
    """Count `runs` as alive until the block, or this process, ends."""
    submission = ledger.new_submission("local", [[run] for run in runs], context)
    with locked(_lock_path(ledger, submission.token)):
        yield submission


def run_pool(ledger: Ledger, submission: Submission, workers: int | None, on_cpu: bool) -> None:
    environments = worker_environments(workers, on_cpu)
    interrupted, waiting = threading.Event(), iter(submission.tasks)
    progress = progress_bar(total=len(submission.tasks), desc="Runs", unit="run")

    def stopping() -> bool:
        return interrupted.is_set() or _cancel_path(ledger, submission.token).exists()

    def work(environment: dict[str, str]) -> None:
        while not stopping() and (task := next(waiting, None)):
            execute(ledger, submission, task[0], stopping, environment)
            progress.update()

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress, ThreadPoolExecutor(len(environments)) as pool:
        try:
            for worker in as_completed([pool.submit(work, one) for one in environments]):
                worker.result()
        finally:
            interrupted.set()
            signal.signal(signal.SIGTERM, previous)
