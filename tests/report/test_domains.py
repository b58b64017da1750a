"""A score is only ever printed under the name of its own domain."""

import pytest

from dare_domainbed import leaderboard
from support.commands import cli
from support.fake_sweeps import write_row

pytestmark = pytest.mark.domainbed
PACS = ["art_painting", "cartoon", "photo", "sketch"]


def write(sweep, algorithm, domains, dataset):
    inputs = {"domains": list(domains)}
    write_row(sweep, algorithm, 0.5, len(domains), dataset=dataset, dare_inputs=inputs)


def columns_by_row(sweep):
    found = {}
    for row in leaderboard(sweep, selection="train_domain"):
        if row["test_env"] != "Avg":
            found.setdefault(row["algorithm"], []).append(row["test_env"])
    return found


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["site1", "site2", "site3"], ["site11", "site21", "site31"]),
        (["A", "B", "C"], ["Austin", "Boston", "Chicago"]),
        (["a", "b", "c"], ["A", "B", "C"]),
        (["A", "C", "P", "S"], ["animals", "cars", "plants", "ships"]),
        (["day", "night"], ["night", "day"]),
    ],
)
def test_names_that_are_only_alike_get_a_table_each(tmp_path, first, second):
    write(tmp_path, "ERM", first, "data")
    write(tmp_path, "CORAL", second, "data")
    assert columns_by_row(tmp_path) == {"ERM": first, "CORAL": second}


def test_domainbeds_folders_line_up_with_its_initials(tmp_path):
    write_row(tmp_path, "ERM", 0.5)
    write(tmp_path, "CORAL", PACS, "PACS")
    assert columns_by_row(tmp_path) == {"ERM": list("ACPS"), "CORAL": list("ACPS")}


@pytest.mark.parametrize(("domains", "shown"), [(PACS, True), (PACS[::-1], False)])
def test_published_rows_stand_only_under_domainbeds_own_domains(tmp_path, domains, shown):
    write(tmp_path, "ERM", domains, "PACS")
    printed = cli("collect", "--input_dir", tmp_path, "--published")
    assert ("ERM (published)" in printed.out) == shown
    assert ("published no matching rows" in printed.err) != shown
