"""The start-up file, in fresh processes."""

import os
import shutil
import sysconfig
import venv

import pytest

from dare_domainbed.host import checkout
from support.commands import REPOSITORY, python

LISTED = "from domainbed import algorithms; print(algorithms.ALGORITHMS.count('DARE'))"


def test_other_processes_import_one_small_module():
    loaded = python("-c", "import sys; print(*sys.modules)").out.split()
    assert [name for name in loaded if "dare" in name] == ["_dare_domainbed_hook"]
    assert not {"torch", "numpy"} & set(loaded)


def test_reading_a_sweep_does_not_wait_for_torch():
    program = (
        "import sys, dare_domainbed.cli.collect, dare_domainbed.cli.status; print(*sys.modules)"
    )
    assert "torch" not in python("-c", program).out.split()


@pytest.mark.slow
def test_without_domainbed_a_command_says_where_to_get_it(tmp_path):
    os.environ.pop("PYTHONPATH", None)
    os.environ["DOMAINBED_DIR"] = str(tmp_path / "none")
    report = python(
        "-m", "dare_domainbed", "launch", REPOSITORY / "sweeps/pacs.toml", status=2, cwd=tmp_path
    )
    assert report.err.count("\n") == 1
    assert checkout.URL in report.err


@pytest.mark.domainbed
@pytest.mark.slow
def test_the_order_of_imports_does_not_matter_and_a_reload_registers_once():
    first = "import dare_domainbed.host.patches.algorithms, dare_domainbed.cli.launch"
    first += ", importlib"
    again = f"importlib.reload(algorithms); {LISTED}"
    assert python("-c", f"{first}; {LISTED}; {again}").out.split() == ["1", "1"]


@pytest.mark.domainbed
@pytest.mark.slow
def test_wilds_does_not_check_for_updates_but_others_still_may(tmp_path):
    """The package that would call out is replaced by one that only prints."""
    (tmp_path / "outdated.py").write_text("def check_outdated(name, _): print(name)")
    program = "import domainbed.datasets, ogb, outdated; outdated.check_outdated('mine', 1)"
    assert python("-c", program, cwd=tmp_path).out.split() == ["mine"]
    os.environ["DARE_DOMAINBED_AUTOLOAD"] = "0"
    assert python("-c", "import ogb", cwd=tmp_path).out.split() == ["ogb"]


@pytest.fixture
def fork(tmp_path):
    """A copy of the real checkout's code, for a test to change."""
    skipped = shutil.ignore_patterns("misc", "results", "test", "__pycache__")
    shutil.copytree(checkout.root() / "domainbed", tmp_path / "domainbed", ignore=skipped)
    return tmp_path / "domainbed"


@pytest.mark.domainbed
@pytest.mark.slow
def test_a_fork_keeps_its_own_dare_and_may_give_erm_optional_arguments(fork):
    with (fork / "algorithms.py").open("a") as file:
        file.write("\nclass DARE(ERM):\n    theirs = True\n")
        file.write(
            "ERM.__init__ = lambda s, input_shape, num_classes, num_domains, hparams, x=0: 0"
        )
    program = (
        "from domainbed import algorithms as a, hparams_registry as h; "
        "print(a.DARE.theirs, 'head_l2' in h.default_hparams('DARE', 'PACS'), a.ERMProbe.head_name)"
    )
    assert python("-c", program, cwd=fork.parent).out.split() == ["True", "False", "ERM-probe"]


@pytest.mark.domainbed
@pytest.mark.slow
def test_a_fork_with_another_interface_runs_as_before_and_says_why_ours_is_missing(fork):
    with (fork / "algorithms.py").open("a") as file:
        file.write("\nERM.update = lambda self, x, y: None\n")
    program = "from domainbed.algorithms import get_algorithm_class as get; "
    program += "print(get('ERM')); get('DARE')"
    report = python("-c", program, cwd=fork.parent, status=1)
    assert "ERM" in report.out
    assert "does not keep upstream's interface (its ERM.update takes x, y)" in report.err


@pytest.mark.domainbed
@pytest.mark.slow
def test_a_fork_may_decorate_accuracy_and_keep_anything_in_samples(fork):
    with (fork / "lib" / "misc.py").open("a") as file:
        file.write("\naccuracy = torch.no_grad()(accuracy)\n")
    with (fork / "datasets.py").open("a") as file:
        file.write("\nTensorDataset.samples = [('relative.png', 0, 'site')]\n")
    words = ["--algorithm", "DARE", "--dataset", "DebugDigits", "--steps", 1, "--output_dir", "job"]
    python("-m", "domainbed.scripts.train", *words, cwd=fork.parent)
    assert (fork.parent / "job" / "done").exists()


@pytest.mark.domainbed
@pytest.mark.slow
def test_a_fork_that_lacks_what_a_patch_needs_still_imports(fork):
    with (fork / "command_launchers.py").open("a") as file:
        file.write("\nLAUNCHERS = REGISTRY\ndel REGISTRY\n")
    program = "from domainbed.command_launchers import LAUNCHERS; print(*LAUNCHERS)"
    assert python("-c", program, cwd=fork.parent).out.split() == ["local", "dummy", "multi_gpu"]


@pytest.mark.domainbed
@pytest.mark.slow
def test_a_patch_that_fails_stops_the_import_and_says_how_to_go_on():
    program = "import sys; sys.modules['dare_domainbed.host.patches.command_launchers'] = None; "
    report = python("-c", program + "import domainbed.command_launchers", status=1)
    assert "could not extend domainbed.command_launchers" in report.err
    assert "DARE_DOMAINBED_AUTOLOAD=0" in report.err


@pytest.mark.domainbed
@pytest.mark.slow
def test_a_wheel_registers_itself_until_it_is_switched_off_or_removed(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=REPOSITORY)
    venv.create(tmp_path / "env", symlinks=True)
    inside = {"executable": str(tmp_path / "env" / "bin" / "python"), "cwd": tmp_path}
    pip = ["-m", "pip", "--python", inside["executable"]]
    python(*pip, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    # Lend it the dependencies. Start-up files in a folder that is added this way do not run.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "lent.pth").write_text(f"{sysconfig.get_path('purelib')}\n{checkout.root()}\n")
    os.environ.pop("PYTHONPATH", None)
    where = "import dare_domainbed; print(dare_domainbed.__file__)"
    count, file = python("-c", f"{LISTED}; {where}", **inside).out.splitlines()
    assert (count, file.startswith(str(packages))) == ("1", True)
    switched_off = {**os.environ, "DARE_DOMAINBED_AUTOLOAD": "0"}
    assert python("-c", LISTED, env=switched_off, **inside).out == "0\n"
    python(*pip, "uninstall", "-y", "dare-domainbed")
    assert [path.name for path in packages.glob("*dare*")] == []
