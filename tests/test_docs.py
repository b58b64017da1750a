"""The manual's examples run, and its tables name what exists."""

import re

import numpy as np

from dare_domainbed import __all__
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.heads import registry
from dare_domainbed.sweep.spec_file import SpecFile
from support import data
from support.commands import REPOSITORY


def page(name):
    return (REPOSITORY / name).read_text()


def python_blocks(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def test_the_readmes_example_runs_as_pasted(capsys):
    [block] = python_blocks("README.md")
    exec(block, {})
    assert float(capsys.readouterr().out) > 0.8


def test_the_python_pages_example_fits_a_head():
    X, y, domains = data.domains()
    names = {"X": X, "y": y, "domains": domains, "X_new": X, "X_unlabelled": X}
    for block in python_blocks("docs/python.md"):
        exec(block, names)
    assert np.mean(names["head"].predict(X) == y) > 0.5


def test_every_public_name_is_documented():
    for name in ("docs/python.md", "docs/stability.md"):
        assert [one for one in __all__ if not re.search(rf"\b{one}\b", page(name))] == []


def test_every_key_and_hparam_is_documented():
    hparams = [key for head_spec in registry.head_specs().values() for key in head_spec.space]
    for name, keys in [
        ("docs/sweeps.md", SpecFile.__struct_fields__),
        ("docs/slurm.md", SlurmOptions.__struct_fields__),
        ("docs/method.md", hparams),
    ]:
        assert [key for key in keys if not re.search(rf"[`\[.]{key}[`\].]", page(name))] == []


def test_every_link_leads_somewhere():
    for file in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
            linked = file.parent / target if target else file
            assert linked.exists(), (file, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (file, anchor)
