"""Tables for a paper: layouts, labels, colours and bare tabulars."""

import json
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dare_domainbed.report.render.plot import styles
from support.commands import cli, refusal, table
from support.fake_sweeps import AWKWARD, record, write_job, write_row

pytestmark = pytest.mark.domainbed
LAYOUT = """
caption = "Main results"
decimals = 2

[rows]
order = ["ERM"]
hide = "IRM"
rename = { DARE = "Ours", ERM = "Plain" }
groups = { Heads = ["ERM-probe", "DARE"] }

[columns]
order = ["Avg"]
hide = ["P", "Trials", "Draws"]
rename = { A = "Art", Algorithm = "Method" }
groups = { Drawn = ["S", "C"] }
"""


@pytest.fixture
def sweep(tmp_path):
    for name, accuracy in {"ERM": 0.5, "ERM-probe": 0.625, "DARE": 0.75, "IRM": 0.875}.items():
        write_row(tmp_path / "sweep", name, accuracy)
    return tmp_path / "sweep"


def laid_out(sweep, text, *flags):
    (file := sweep.with_name("layout.toml")).write_text(text, encoding="utf-8")
    return ["collect", "--input_dir", sweep, "--selection", "oracle", "--layout", file, *flags]


def test_a_layout_renames_orders_groups_and_hides(sweep):
    assert cli(*laid_out(sweep, LAYOUT, "--format", "tabular")).out.splitlines() == [
        r"\begin{tabular}{lcccc}",
        r"\hline",
        r"\multicolumn{2}{c}{} & \multicolumn{2}{c}{Drawn} & \multicolumn{1}{c}{} \\",
        r"Method & Avg & S & C & Art \\",
        r"\hline",
        "Plain" + " & 50.00" * 4 + r" \\",
        r"\hline",
        r"\multicolumn{5}{l}{\emph{Heads}} \\",
        "ERM-probe" + " & 62.50" * 4 + r" \\",
        "Ours" + r" & \textbf{75.00}" * 4 + r" \\",
        r"\hline",
        r"\end{tabular}",
    ]
    printed = cli(*laid_out(sweep, LAYOUT, "--baseline", "ERM")).out
    assert printed.startswith("Main results\n")
    assert all(text in printed for text in ("Drawn: S", "column vs Plain ", "Avg still counts P,"))
    rows = table(*laid_out(sweep, LAYOUT))
    assert [row["algorithm"] for row in rows[::4]] == ["Plain", "ERM-probe", "Ours"]
    assert [row["test_env"] for row in rows[:4]] == ["Avg", "S", "C", "Art"]


def test_a_name_that_serves_in_two_groups_is_told_apart_in_the_notes(sweep):
    write_row(sweep, "CORAL", 0.5, hparams='{"mmd_gamma": 2}')
    text = "rows.rename = { CORAL = 'A', IRM = 'A' }\nrows.groups = { G = 'CORAL', H = 'IRM' }"
    assert "The runs of G: A have mmd_gamma=2." in cli(*laid_out(sweep, text)).out


def test_a_hidden_baseline_is_still_compared_with(sweep):
    printed = cli(*laid_out(sweep, LAYOUT, "--baseline", "IRM")).out
    assert "-12.50" in printed
    assert "has no runs" not in printed


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('rows.hide = ["dare"]', "Did you mean 'DARE'? Valid: DARE, ERM, ERM-probe, IRM."),
        ('columns.rename = { Art = "A" }', "Valid: A, Algorithm, Avg, C, Draws, P, S, Trials."),
        ('columns.groups = { G = ["VLCS/C"] }', "Unknown column"),
        ('rows.rename = { DARE = "ERM" }', "'ERM' would name two rows"),
        ('rows.groups = { A = ["ERM"], B = ["ERM"] }', "grouped twice"),
        ('rows.order = ["ERM", "ERM"]', "twice in an order"),
        ('rows.hide = ["ERM", "IRM", "DARE", "ERM-probe"]', "hides every cell"),
        ('columns.hide = ["Algorithm"]', "stays first"),
        ('rows.rename = { net.v2 = "x" }', "a dot needs quotes"),
        ('[rows]\ncaption = "Late"', "Unknown key in [rows]"),
        ("decimals = 99", "decimals"),
        ("format = 2", "newer"),
    ],
)
def test_a_mistake_in_a_layout_is_named(sweep, text, said):
    assert said in refusal(*laid_out(sweep, text))


def test_a_letter_that_two_datasets_share_is_renamed_for_one(sweep):
    write_row(sweep, "ERM", 0.5, dataset="VLCS")
    assert '"PACS/C" or "VLCS/C"' in refusal(*laid_out(sweep, 'columns.rename.C = "Cartoon"'))
    rows = table(*laid_out(sweep, 'columns.rename."PACS/C" = "Cartoon"'))
    found = {(row["dataset"], row["test_env"]) for row in rows if row["test_env"][0] == "C"}
    assert found == {("PACS", "Cartoon"), ("VLCS", "C")}


def test_a_domain_that_is_a_number_needs_no_quotes(tmp_path):
    write_row(tmp_path / "sweep", "ERM", 0.5, dataset="RotatedMNIST", n_envs=6)
    rows = table(*laid_out(tmp_path / "sweep", "[columns]\norder = 75\nhide = [0, 15, 30, 45]"))
    assert [row["test_env"] for row in rows] == ["75", "60", "Avg"]


@pytest.mark.latex
@pytest.mark.parametrize("booktabs", ["true", "false"])
def test_a_tabular_with_hostile_names_compiles_inside_a_paper(tmp_path, booktabs):
    for name in AWKWARD:
        write_row(tmp_path / "sweep", name, 0.5)
    latin = "".join(map(chr, [*range(0x20, 0x180), *range(0x391, 0x3CA), *range(0x2010, 0x2270)]))
    names = [json.dumps(name) for name in (*AWKWARD, latin, "*\\\\[2em]\n\\end{tabular}^^M")]
    text = f"booktabs = {booktabs}\ncaption = {names[2]}\nrows.rename.IB_ERM = {names[5]}\n"
    text += f"rows.groups.{names[2]} = {names[3]}\ncolumns.groups.{names[5]} = ['A', 'C']\n"
    text += f"columns.rename.P = {names[4]}\ncolumns.rename.Algorithm = {names[3]}\n"
    cli(*laid_out(tmp_path / "sweep", text, "--format", "tabular", "--output", tmp_path / "t.tex"))
    packages = r"\usepackage{booktabs}" if booktabs == "true" else ""
    body = r"\begin{table}\centering\input{t}\caption{Mine}\end{table}"
    paper = rf"\documentclass{{article}}{packages}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")


def test_the_signs_of_a_papers_table_are_typeset(sweep):
    printed = cli(*laid_out(sweep, 'rows.rename.DARE = "λ≥β† Δ"', "--format", "tabular")).out
    assert r"$\lambda$$\geq$$\beta$† $\Delta$ & " in printed


def labels(*folders, flags=()):
    rows = table("collect", "--input_dir", *folders, "--selection", "oracle", *flags)
    return {float(row["mean"]): row["algorithm"] for row in rows if row["mean"]}


def test_labels_are_short_and_stay_when_a_sweep_is_added_or_filtered_out(tmp_path):
    many = {"timm_backbone": "vit=/" + 30 * "deep/" + "w.pt", "lr": 0.01, "batch_size": 8}
    sweeps = [tmp_path / name for name in "abcd"]
    write_row(sweeps[0], "ERM", 0.0625, hparams='{"lr": 0.1}', dataset="VLCS")
    write_row(sweeps[1], "ERM", 0.25, hparams=json.dumps(many))
    write_row(sweeps[2], "ERM", 0.5, hparams=json.dumps({**many, "batch_size": 16}))
    write_row(sweeps[3], "ERM", 0.75)
    write_row(sweeps[0], "ERM", 0.375, hparams='{"lr": 0.1}')
    every = labels(*sweeps)
    assert (every[37.5], every[75]) == ("ERM", "ERM (lr=default)")
    assert len({every[mean] for mean in (25, 37.5, 50, 75)}) == 4
    assert max(map(len, every.values())) < 55
    for count in (1, 2, 3):
        assert labels(*sweeps[:count]).items() <= every.items()
    assert labels(*sweeps[::-1], flags=["--datasets", "VLCS"]) == {6.25: "ERM (lr=0.1)"}
    for baseline in (every[25], table("collect", "--input_dir", *sweeps)[0]["full_name"]):
        assert (
            "too few trials" in cli("collect", "--input_dir", *sweeps, "--baseline", baseline).out
        )


def test_a_row_whose_datasets_differ_in_a_setting_outlasts_a_sweep_that_varies_it(tmp_path):
    write_row(tmp_path / "a", "ERM", 0.25, hparams='{"lr": 0.1}', dataset="VLCS")
    write_row(tmp_path / "a", "ERM", 0.5, hparams='{"lr": 0.2}')
    write_row(tmp_path / "b", "ERM", 0.75, hparams='{"lr": 0.3}')
    found = labels(tmp_path / "a", tmp_path / "b")
    assert found == {25: "ERM", 50: "ERM", 37.5: "ERM", 75: "ERM (lr=0.3)"}


def test_a_layout_takes_a_long_name_and_warns_of_a_short_one_that_can_move(tmp_path):
    for lr in (0.25, 0.5):
        write_row(tmp_path / "sweep", "ERM", lr, hparams=json.dumps({"lr": lr}))
    short, long = (
        cli(*laid_out(tmp_path / "sweep", f'rows.rename."{name}" = "Slow"'))
        for name in ("ERM", "ERM (lr=0.25)")
    )
    assert "renames ERM, which here is ERM (lr=0.25)" in short.out + short.err
    assert "renames" not in long.out + long.err
    assert re.search(r"Slow +25\.0", long.out)


def test_a_bare_tabular_comes_with_what_its_caption_needs(sweep):
    said = cli(*laid_out(sweep, "", "--format", "tabular")).err
    assert "the tabular is: PACS, model selection: test-domain validation set" in said
    assert "mean over the trials" in said
    assert "Bold is the best" in said


@pytest.mark.parametrize(("name", "in_notes"), [("Ours", "Ours"), ("ERM", "Heads: ERM")])
def test_a_row_is_named_with_its_group_only_if_another_has_its_name(sweep, name, in_notes):
    text = f'rows.rename.DARE = "{name}"\nrows.groups.Heads = ["DARE"]'
    listing = cli(*laid_out(sweep, text, "--show_hparams")).out.partition("Selected runs")[2]
    assert re.search(rf"^{in_notes}  ", listing, re.MULTILINE)


def test_several_tabulars_say_which_is_which(sweep):
    write_row(sweep, "ERM", 0.5, dataset="VLCS")
    printed = cli(*laid_out(sweep, "", "--format", "tabular")).out
    assert re.findall(r"^% (\w+)", printed, re.MULTILINE) == ["PACS", "VLCS", "Averages"]


def test_the_backbone_is_a_column_where_rows_differ_in_it(sweep):
    assert "Backbone" not in cli("collect", "--input_dir", sweep).out
    write_row(sweep, "CORAL", 0.25, hparams='{"timm_backbone": "vit_tiny"}')
    printed = cli("collect", "--input_dir", sweep).out
    assert re.search(r"^Algorithm +Backbone +A ", printed, re.MULTILINE)
    assert re.search(r"^CORAL +vit_tiny +25.0", printed, re.MULTILINE)


@given(st.sets(st.text(max_size=4), max_size=40))
def test_no_two_rows_of_a_plot_look_alike(others):
    found = styles({"DARE", "ERM", *others})
    assert len(set(found.values())) == len(found)
    assert (found["DARE"], found["ERM"]) == (0, 2)


def test_a_row_keeps_its_colour_from_plot_to_plot(sweep):
    def colours(text):
        cli(*laid_out(sweep, text, "--plot", plot := sweep.with_name("plot.svg")))
        return set(re.findall(r"fill: (#(?!(..)\2\2)\w{6})", plot.read_text()))

    alone = colours('rows.hide = ["ERM", "ERM-probe", "DARE"]')
    beside = colours('rows.hide = ["ERM", "ERM-probe"]\nrows.order = "DARE"\nrows.rename.IRM = "I"')
    assert len(alone) == 1
    assert alone < beside


def test_a_rule_that_the_sweep_has_no_jobs_for_is_left_out_with_one_line(sweep):
    printed = cli("collect", "--input_dir", sweep).out
    assert [line for line in printed.splitlines() if "leave" in line] == [
        "The selection rule leave_one_out is left out, since no job holds out two domains."
    ]
    assert "X for" in cli("collect", "--input_dir", sweep, "--selection", "leave_one_out").out
    write_job(sweep, [record("ERM", [0, 1], 100, 0.5)])
    assert "leave-one-domain-out" in cli("collect", "--input_dir", sweep).out


def test_show_hparams_shows_what_was_searched(tmp_path):
    for draw in range(2):
        line = record("ERM", [0], 0, 0.5 + draw / 10, draw=draw)
        write_job(tmp_path, [{**line, "hparams": {"lr": draw, "constant": 7}}])
    command = ["collect", "--input_dir", tmp_path, "--show_hparams"]
    assert '{"lr": 1}' in cli(*command).out
    assert "constant" not in cli(*command).out
    assert "constant" in cli(*command, "--format", "json").out
