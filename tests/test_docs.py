"""The manual's examples run, and its tables name what exists."""

import os
import re

import numpy as np
import pytest

from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.heads import registry
from dare_domainbed.pipeline.sweep.spec_file import SpecFile
from support import data
from support.commands import REPOSITORY, leaderboard, python


def page(name):
    return (REPOSITORY / name).read_text()


def python_blocks(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def test_the_readmes_example_runs_as_pasted(capsys):
    [block] = python_blocks("README.md")
    exec(block, {})
    assert float(capsys.readouterr().out) > 0.8


def test_the_methods_examples_fit_a_head():
    X, y, domains = data.domains()
    names = {"X": X, "y": y, "domains": domains, "X_new": X, "X_unlabelled": X}
    for block in python_blocks("docs/method.md"):
        exec(block, names)
    assert np.mean(names["head"].predict(X) == y) > 0.5


@pytest.mark.domainbed
def test_the_example_head_works_on_both_routes(tmp_path, digits_sweep):
    (tmp_path / "my_heads.py").write_text(python_blocks("docs/adding-a-head.md")[0])
    os.environ["DARE_DOMAINBED_HEADS"] = "my_heads"
    train = ["-m", "domainbed.scripts.train", "--dataset", "DebugDigits", "--steps", 30]
    python(*train, "--algorithm", "NearestMean", "--output_dir", "stock/job", cwd=tmp_path)
    fit = ["-m", "dare_domainbed", "fit-heads", "--input_dir", digits_sweep, "--n_hparams", 2]
    python(*fit, "--algorithms", "NearestMean", "--output_dir", "shared", cwd=tmp_path)
    for route in ("stock", "shared"):
        assert leaderboard(tmp_path / route)["NearestMean", "0"] > 30


def test_every_key_and_hparam_is_documented():
    hparams = [key for head_spec in registry.head_specs().values() for key in head_spec.space]
    for name, keys in [
        ("docs/sweeps.md", SpecFile.__struct_fields__),
        ("docs/slurm.md", SlurmOptions.__struct_fields__),
        ("docs/method.md", hparams),
    ]:
        assert [key for key in keys if not re.search(rf"[`\[.]{key}[`\].]", page(name))] == []


def test_every_link_leads_somewhere():
    for file in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
            linked = file.parent / target if target else file
            assert linked.exists(), (file, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (file, anchor)
