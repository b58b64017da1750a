"""The manual's examples run, its reference is current, and its tables name what exists."""

import importlib
import re
import shlex

import numpy as np
import pytest

import reference
from dare_domainbed import __all__
from dare_domainbed.cli.main import COMMANDS
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.heads import registry
from dare_domainbed.sweep.spec_file import SpecFile
from support import data
from support.commands import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])


def page(name):
    return (REPOSITORY / name).read_text(encoding="utf-8")


def python_blocks(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def table_rows(name, first_cell):
    """Give the cells of each row of a page's tables whose first cell is this."""
    lines = re.findall(rf"^\| {re.escape(first_cell)} +\|(.*)\|$", page(name), re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def test_the_readmes_example_runs_as_pasted(capsys):
    [block] = python_blocks("README.md")
    exec(block, {})
    assert float(capsys.readouterr().out) > 0.8


def test_the_readmes_figures_are_those_of_the_results():
    for head in ("ERM", "ERM-probe", "DARE", "Ensemble-probe", "Adaptive-probe"):
        [[_, mean, gain]] = table_rows("README.md", f"`{head}`")
        ranked = table_rows("docs/results.md", head)
        first, *others = table_rows("docs/results.md", f"{head} (unranked)") + ranked
        assert mean == first[4].strip("*")
        assert gain == ("" if head == "ERM" else others[0][0])
    heads = table_rows("docs/results.md", "file")[0]
    means = dict(zip(heads, table_rows("docs/results.md", "Mean")[0], strict=True))
    stated = [means[head] for head in ("Ensemble-probe", "tuned probe", "DARE")]
    assert re.search(r"averages {}, .*\s.* {}, .* {}\.".format(*stated), page("README.md"))
    [[_, ours, logistic, *_]] = table_rows("docs/results.md", "Avg")
    assert re.search(rf"averages {ours}%, .*\s.* regression {logistic}%", page("README.md"))


def test_the_python_pages_example_fits_a_head():
    X, y, domains = data.domains()
    names = {"X": X, "y": y, "domains": domains, "X_new": X, "X_unlabelled": X}
    for block in python_blocks("docs/reference/python.md"):
        exec(block, names)
    assert np.mean(names["head"].predict(X) == y) > 0.5


def test_the_reference_is_current():
    for path, text in reference.pages().items():
        assert page(path) == text, "Run `python -m reference` in the folder tests."


def test_every_command_in_the_manual_has_flags_that_exist():
    parsers = {command: reference.parser_of(command) for command in COMMANDS}
    lines = []
    for file in PAGES:
        joined = page(file).replace("\\\n", "")
        lines += re.findall(r"^ *dare-domainbed (.*)", joined, re.MULTILINE)
    assert len(lines) > 50
    for line in lines:
        command, *words = shlex.split(line, comments=True)
        parsers[command].parse_args(words)


def test_every_public_name_is_promised():
    promises = page("docs/stability.md")
    assert [name for name in __all__ if f"`{name}`" not in promises] == []


def test_every_key_and_hparam_is_documented():
    hparams = [key for head_spec in registry.head_specs().values() for key in head_spec.space]
    for name, keys in [
        ("docs/reference/spec.md", SpecFile.__struct_fields__),
        ("docs/reference/spec.md", SlurmOptions.__struct_fields__),
        ("docs/method.md", hparams),
    ]:
        assert [key for key in keys if not re.search(rf"[`\[.]{key}[`\].]", page(name))] == []


@pytest.mark.parametrize(
    ("what", "module"),
    [
        ("Spec", "sweep.spec_file"),
        ("Layout", "report.views.layout"),
        ("Features", "data.stored_features"),
        ("A head's record", "store.records"),
        ("A head's layer", "store.head_folders"),
        ("A model from `fit` or `export`", "model.model_file"),
        ("A training job's own layer or logits", "store.own_outputs"),
        ("A save to resume from", "host.training.resume.files"),
        ("A running mean of weights", "host.training.checkpoints"),
        ("The step that heads stand on", "sweep.backbone_step"),
        ("Which digests are of one code", "store.same_code"),
        ("A `--redo` that is under way", "sweep.editing.setting_aside"),
        ("Sweep state", "cluster.ledger"),
        ("Sweep state", "store.launches"),
        ("An archive", "report.archives.manifest"),
    ],
)
def test_each_formats_version_is_the_codes(what, module):
    [[*_, newest]] = table_rows("docs/reference/formats.md", what)
    assert int(newest) == importlib.import_module(f"dare_domainbed.{module}").FORMAT


def test_the_readme_links_every_page():
    unlisted = []
    for file in [*REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("docs/reference/*.md")]:
        if f"({file.relative_to(REPOSITORY)})" not in page("README.md"):
            unlisted.append(file.name)
    assert unlisted == []


def test_every_link_leads_somewhere():
    broken = []
    for file in PAGES:
        links = re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)[)"]', page(file))
        for target, anchor in links:
            linked = file.parent / target if target else file
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{file.name}: {target}#{anchor}")
    assert broken == []


def anchors(file):
    headings = re.findall(r"^#+ (.*)", page(file), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
