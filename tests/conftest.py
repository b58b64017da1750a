import os
import shutil

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.isolation import isolated
from dare_domainbed.store.results import read_finished
from support import card, data, stock
from support.slurm_cluster import PrivateSlurm, why_no_slurm

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# One thread each lets tests run side by side, and makes sums round alike in every process.
os.environ["OMP_NUM_THREADS"] = "1"
# No test may reach a real cluster, or look one up in DNS. The private cluster has its own file.
os.environ["SLURM_CONF"] = os.devnull
torch.set_num_threads(1)
threadpool_limits(1)


def _why_no_domainbed():
    try:
        checkout.require_upstream_layout()
    except UserError as error:
        return str(error)
    return None


def _why_no_pacs():
    if not (data.REAL / "pacs_resnet18.npz").is_file():
        return "DARE_TEST_DATA names no folder with PACS and its features (docs/development.md)."
    return None


def _why_no_latex():
    return None if shutil.which("pdflatex") else "pdflatex is not installed."


_NEEDS = {
    "domainbed": _why_no_domainbed,
    "slurm": why_no_slurm,
    "pacs": _why_no_pacs,
    "latex": _why_no_latex,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slurm") or "digits_sweep" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu"):  # A report's keywords would name the folder gpu too.
            item.user_properties.append(("on_a_card", True))


def pytest_runtest_setup(item):
    for need, why_not in _NEEDS.items():
        if item.get_closest_marker(need) and (reason := why_not()):
            (pytest.fail if os.environ.get("DARE_TEST_NO_SKIPS") else pytest.skip)(reason)


def pytest_terminal_summary(terminalreporter):
    ran = (one for kind in ("passed", "failed") for one in terminalreporter.getreports(kind))
    if any("on_a_card" in dict(report.user_properties) for report in ran):
        colour = {"yellow": not card.is_real(), "bold": True}
        terminalreporter.write_line(f"The gpu tests ran on {card.description()}.", **colour)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["DARE_DOMAINBED_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_environment():
    before = dict(os.environ)
    with isolated():
        yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The hparams of a small timm network with local weights."""
    return data.tiny_backbone(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="session")
def digits_sweep(tmp_path_factory):
    """A stock ERM sweep with two-env runs and a random draw. Tests must leave it as it is."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "digits_sweep"
    with FileLock(folder.with_suffix(".lock")):  # The first worker to need it makes it for all.
        if not folder.exists():
            stock.sweep(folder, draws=[1], pairs=True, steps=20)
    return folder


@pytest.fixture(scope="module")
def plain_cluster():
    with PrivateSlurm(accounting=False) as cluster:
        yield cluster


@pytest.fixture
def slurm(plain_cluster):
    """A cluster with no accounting, whose arrays hold at most 4 tasks."""
    with plain_cluster.in_use():
        yield plain_cluster


@pytest.fixture
def one_job(digits_sweep, tmp_path):
    """A copy of the ERM job that holds out env 0, for a test to change."""
    results = (read_finished(path.parent) for path in digits_sweep.glob("*/done"))
    job = next(result for result in results if result.job.test_envs == (0,))
    return shutil.copytree(job.folder, tmp_path / "erm" / "job")
