import shutil

import pytest

from dare_domainbed.store.results import read_finished


@pytest.fixture
def one_job(digits_sweep, tmp_path):
    """A copy of the ERM job that holds out env 0, for a test to change."""
    results = (read_finished(path.parent) for path in digits_sweep.glob("*/done"))
    job = next(result for result in results if result.job.test_envs == (0,))
    return shutil.copytree(job.folder, tmp_path / "erm" / "job")
