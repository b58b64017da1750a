"""`status` beside a launch that has not yet started its runs."""

import threading

import pytest

from dare_domainbed import status
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.preparing import announced, is_being_launched
from dare_domainbed.errors import UserError


def test_a_watch_waits_for_a_launch_that_is_making_its_checks(tmp_path):
    refusals = []

    def watch():
        with pytest.raises(UserError) as refusal:
            status(tmp_path, watch=True)
        refusals.append(str(refusal.value))

    watcher = threading.Thread(target=watch)
    with announced(Ledger(tmp_path)):
        with pytest.raises(UserError, match="still making its checks"):
            status(tmp_path)
        watcher.start()
        watcher.join(0.5)
        assert watcher.is_alive()
    watcher.join()
    assert "No sweep has been launched" in refusals[0]


def test_a_launch_that_was_killed_is_not_under_way(tmp_path):
    ledger = Ledger(tmp_path)
    with announced(ledger):
        [lock] = ledger.folder.glob("*.lock")
        assert is_being_launched(ledger)
    lock.touch()
    assert not is_being_launched(ledger)
