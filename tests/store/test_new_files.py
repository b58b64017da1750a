"""Writing new files, also on a file system with no hard links; and the place of the cache."""

import errno
import os
import pwd
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path, cache_folder


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(params=["hard links", "no hard links"])
def output(request, tmp_path, monkeypatch):
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    return tmp_path / "out.csv"


def test_of_writers_at_once_one_wins_and_the_others_are_refused(output):
    together = threading.Barrier(6)

    def write(name):
        try:
            with atomic_path(output, overwrite=False) as temporary:
                temporary.write_text(name)
                together.wait(10)
        except UserError as error:
            return str(error)
        return name

    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(write, "abcdef"))
    assert [said for said in outcomes if f"{output} exists" not in said] == [output.read_text()]
    assert list(output.parent.iterdir()) == [output]


def test_a_link_that_leads_nowhere_is_a_taken_name(output):
    output.symlink_to(output.with_name("elsewhere"))
    with pytest.raises(UserError, match="exists"), atomic_path(output, overwrite=False):
        pass
    assert list(output.parent.iterdir()) == [output]


def test_a_move_that_fails_leaves_the_name_free(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(Path, "replace", failing(errno.EIO))
    refused = pytest.raises(OSError, match="out cannot be written")
    with refused, atomic_path(tmp_path / "out", overwrite=False):
        pass
    assert not list(tmp_path.iterdir())


def test_a_user_with_no_home_has_a_cache_only_by_naming_one(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "DARE_DOMAINBED_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(OSError, match="home that is not known"):
        cache_folder()
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert cache_folder() == Path("/scratch/dare-domainbed")
