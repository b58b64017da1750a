"""Faults of shared file systems. One machine cannot have them, so they are simulated."""

import errno
import fcntl
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dare_domainbed import locks
from dare_domainbed.cluster import status, worker
from dare_domainbed.cluster.control import LocalOptions
from dare_domainbed.cluster.ledger import Context, Ledger
from dare_domainbed.data.features import Features
from dare_domainbed.store.features import FeatureCache
from support import cheap_runs as cheap
from support.cheap_runs import UNTIL_GO, assert_whole, starts, states
from support.commands import wait_for


@pytest.fixture(params=["on one node", errno.ENOLCK, 524])
def nodes(request, monkeypatch):
    """Each thread is a node of its own, and flock keeps none of them out."""

    def flock(*_):
        if isinstance(request.param, int):
            raise OSError(request.param, "no locks")

    monkeypatch.setattr(locks.fcntl, "flock", flock)
    monkeypatch.setattr(locks, "this_node", lambda: f"{threading.get_ident()}.")
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def executor(sweep, runs):
    ledger = Ledger(sweep)
    submission = ledger.new_submission("slurm", [runs], Context(str(sweep), {}))
    return lambda: worker.execute(ledger, submission, runs[0], lambda: False)


def test_nodes_take_turns_at_a_run_that_outlasts_the_lease(tmp_path, nodes):
    execute = executor(tmp_path, cheap.runs(1, "sleep 1.5"))
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda _: execute(), range(4)))
    assert len(starts(tmp_path, "run0")) == 1


@pytest.mark.parametrize("children_write", [False, True])
def test_a_child_that_is_left_over_keeps_the_lock_only_if_it_writes(tmp_path, children_write):
    with locks.locked(tmp_path / "lock", children_write=children_write) as lock:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock.descriptor])
    with child:
        assert locks.is_held(tmp_path / "lock") == children_write


@pytest.mark.parametrize(
    ("number", "is_free"),
    [
        *((number, False) for number in (errno.EAGAIN, errno.EACCES)),
        *((number, True) for number in (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EIO, 524)),
    ],
)
def test_only_two_errors_of_flock_mean_that_another_holds_it(
    tmp_path, monkeypatch, number, is_free
):
    def flock(*_):
        raise OSError(number, "refused")

    monkeypatch.setattr(locks.fcntl, "flock", flock)
    with locks.locked(tmp_path / "a.lock", tries(1)) as lock:
        assert bool(lock) == is_free
    assert locks.is_held(tmp_path / "a.lock") != is_free


@pytest.mark.parametrize(("age", "held"), [(100, True), (1000, False)])
def test_a_holder_that_crashed_and_left_no_time_is_not_alive_for_ever(tmp_path, age, held):
    (tmp_path / "a.lock").touch()
    (tmp_path / "a.lock.holder").mkdir()
    (holder := tmp_path / "a.lock.holder" / "elsewhere-0").touch()
    os.utime(holder, (time.time() - age,) * 2)
    assert locks.is_held(tmp_path / "a.lock") == held


def test_nodes_extract_features_once(tmp_path, nodes):
    calls = []

    def extract():
        calls.append(time.sleep(0.1))
        return Features(np.eye(2, dtype=np.float32), np.arange(2), np.zeros(2, int))

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: FeatureCache(tmp_path).get("name", {}, extract, ()), range(3)))
    assert len(calls) == 1


@pytest.mark.parametrize(("age", "taken"), [(100, False), (1000, True)])
def test_a_node_that_died_long_ago_is_not_waited_for(tmp_path, age, taken):
    (tmp_path / "a.lock.holder").mkdir()
    (tmp_path / "a.lock.holder" / "elsewhere").write_text(str(time.time() - age))
    with locks.locked(tmp_path / "a.lock", stopping=iter([False, True]).__next__) as lock:
        assert bool(lock) == taken


@pytest.fixture
def beegfs(monkeypatch):
    """It renames no folder over another, even an empty one."""
    rename = Path.rename

    def strict(source, target):
        if os.path.isdir(target):
            raise FileExistsError(errno.EEXIST, "File exists")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", strict)


def tries(n):
    return iter([False] * n + [True]).__next__


@pytest.mark.parametrize("left", ["by this node", "by another, long ago", "empty"])
def test_the_lock_of_a_killed_holder_is_taken_at_once_on_beegfs(tmp_path, beegfs, capsys, left):
    (folder := tmp_path / "a.lock.holder").mkdir()
    if left == "by this node":
        (folder / f"{locks.this_node()}-0").write_text(str(time.time()))
    elif left != "empty":
        (folder / "elsewhere-0").write_text(str(time.time() - 1000))
    with locks.locked(tmp_path / "a.lock", tries(1)) as lock:
        assert lock
        assert locks.is_held(tmp_path / "a.lock")
    assert not capsys.readouterr().err


def test_nodes_take_turns_on_beegfs_after_one_was_killed(tmp_path, nodes, beegfs):
    (tmp_path / "a.lock.holder").mkdir()
    (tmp_path / "a.lock.holder" / "elsewhere-0").write_text(str(time.time()))
    (count := tmp_path / "count").write_text("0")

    def add_one(_):
        with locks.locked(tmp_path / "a.lock", tries(100)):
            before = int(count.read_text())
            time.sleep(0.02)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(8)))
    assert count.read_text() == "8"


@pytest.mark.parametrize("in_the_way", ["flock", "elsewhere-0", ".nfs0001"])
def test_a_waiter_says_once_that_it_waits(tmp_path, capsys, in_the_way):
    (tmp_path / "a.lock.holder").mkdir()
    with (tmp_path / "a.lock").open("ab") as file:
        if in_the_way == "flock":
            fcntl.flock(file, fcntl.LOCK_EX)
        else:
            (tmp_path / "a.lock.holder" / in_the_way).write_text(str(time.time()))
        with locks.locked(tmp_path / "a.lock", tries(2)) as lock:
            assert not lock
    assert capsys.readouterr().err.count("Waiting for another process") == 1


def test_a_node_that_stands_still_loses_the_run_and_then_stops_its_child(
    tmp_path, nodes, monkeypatch
):
    execute, thawed, beat = (
        executor(tmp_path, cheap.runs(1, UNTIL_GO)),
        threading.Event(),
        locks._beat,
    )
    with ThreadPoolExecutor() as pool:
        try:
            monkeypatch.setattr(locks, "_beat", lambda *args: thawed.wait() and beat(*args))
            first = pool.submit(execute)
            [child] = wait_for(lambda: starts(tmp_path, "run0"))
            monkeypatch.setattr(locks, "_beat", beat)
            began, second = time.monotonic(), pool.submit(execute)
            wait_for(lambda: len(starts(tmp_path, "run0")) == 2)
            assert time.monotonic() - began > locks.LEASE_SECONDS
            thawed.set()
            assert not first.result(10)
            assert not cheap.is_running(child)
        finally:
            thawed.set()
            (tmp_path / "go").touch()
        assert second.result()


def test_a_pool_on_another_node_counts_as_alive(tmp_path, nodes):
    runs = cheap.runs(2, UNTIL_GO)
    with ThreadPoolExecutor() as pool:

        def look():
            try:
                wait_for(lambda: starts(tmp_path, "run0"))
                return cheap.launch(tmp_path, runs, LocalOptions()).n_alive
            finally:
                (tmp_path / "go").touch()

        looking = pool.submit(look)
        cheap.launch(tmp_path, runs, LocalOptions())
    assert looking.result() == 2
    assert_whole(tmp_path, runs)


def test_a_marker_that_nfs_remembers_as_absent_is_looked_for_afresh(tmp_path, monkeypatch):
    runs, opened, exists, real_open = cheap.runs(1), set(), os.path.exists, os.open
    cheap.launch(tmp_path, runs, LocalOptions())

    def remembered(path):
        stale = str(path).endswith("/done") and os.path.dirname(path) not in opened
        return exists(path) and not stale

    monkeypatch.setattr(os, "open", lambda p, *a, **k: opened.add(str(p)) or real_open(p, *a, **k))
    monkeypatch.setattr(os.path, "exists", remembered)
    assert states(tmp_path) == {"done": 1}
    opened.clear()
    assert executor(tmp_path, runs)()
    assert len(starts(tmp_path, "run0")) == 1


def test_a_run_that_finished_on_another_node_gets_time_to_show(tmp_path, monkeypatch):
    runs = cheap.runs(1)
    cheap.launch(tmp_path, runs, LocalOptions())
    (tmp_path / "run0" / "done").unlink()
    assert states(tmp_path) == {"stopped": 1}
    monkeypatch.setattr(status, "this_node", lambda: "the login node")
    assert cheap.launch(tmp_path, runs, LocalOptions()).n_started == 0
    monkeypatch.setattr(status, "_SECONDS_TO_SHOW", 0)
    assert states(tmp_path) == {"stopped": 1}


def test_a_pool_whose_sweep_moves_stops_and_writes_nothing_where_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)
    before = tmp_path / "before"
    with ThreadPoolExecutor() as pool:
        pool.submit(
            lambda: wait_for(lambda: starts(before, "run0")) and before.rename(tmp_path / "b")
        )
        cheap.launch(before, cheap.runs(2, "sleep 20"), LocalOptions())
    assert os.listdir(tmp_path) == ["b"]
    assert not (tmp_path / "b/run0/done").exists()
