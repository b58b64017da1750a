"""What the surroundings can do to a command."""

import os
import resource
import signal
import subprocess

import numpy as np
import pytest

from dare_domainbed.data.array_files import save_arrays
from support.commands import python, start
from support.fake_sweeps import write_row

COLLECT = ["-m", "dare_domainbed", "collect", "--selection", "oracle", "--input_dir"]


@pytest.mark.domainbed
def test_an_ascii_locale_gets_utf_8(tmp_path):
    write_row(tmp_path, "Zoë", 0.5)
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zoë" in python(*COLLECT, tmp_path, "--format", "csv", env=plain, encoding="utf-8").out


@pytest.mark.domainbed
def test_a_full_disk_behind_stdout_is_one_error(tmp_path):
    write_row(tmp_path, "ERM", 0.5)
    os.environ.pop("PYTHONUNBUFFERED", None)
    with (
        open("/dev/full", "w") as full,
        start(*COLLECT, tmp_path, stdout=full, stderr=subprocess.PIPE) as child,
    ):
        assert (child.stderr.read().count(b"\n"), child.wait()) == (1, 2)


def test_a_file_that_does_not_fit_is_named_and_leaves_nothing(tmp_path):
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="large cannot be written"):
            save_arrays(tmp_path / "large", {"X": np.ones(1000)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())
