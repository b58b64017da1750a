"""`--output` and `--plot` replace earlier reports, and nothing else."""

import os
import threading

import pytest

from dare_domainbed import leaderboard
from dare_domainbed.errors import UserError
from dare_domainbed.report.destination import Destination
from dare_domainbed.report.render.formats import FORMATS
from support.commands import cli, refusal
from support.fake_sweeps import write_row

pytestmark = pytest.mark.domainbed
USERS_FILES = {
    "t.csv": "dataset,algorithm,mean\nPACS,Mine,99\n",
    "wider.csv": "selection,dataset,algorithm,test_env,mean,stderr,n_trials,n_draws,note,mine\n",
    "t.json": '{\n "format": 1,\n "rows": [\n  {\n   "dataset": "mine"\n  }\n ]\n}\n',
    "t.tex": "\\begin{tabular}{lc}\n\\hline\nAlgorithm & Avg \\\\\n\\hline\n\\end{tabular}\n",
    "t.md": "### PACS, model selection: my own\n",
    "t.html": "<!DOCTYPE html>\n",
    "train.py": "print(1)\n",
    "done": "",
}


@pytest.fixture
def sweep(tmp_path):
    write_row(tmp_path / "sweep", "ERM", 0.5)
    return tmp_path / "sweep"


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_kept_also_behind_a_link(sweep, tmp_path, name):
    (file := tmp_path / name).write_text(USERS_FILES[name])
    (link := tmp_path / f"link-{name}").symlink_to(file)
    for path in (file, link):
        assert f"{path} exists" in refusal("collect", "--input_dir", sweep, "--output", path)
        assert path.read_text() == USERS_FILES[name]


@pytest.mark.parametrize("command", [["collect", "--input_dir", "absent"], ["demo"]])
@pytest.mark.parametrize("suffix", ["pdf", "png", "svg"])
def test_a_users_figure_is_refused_before_any_work(tmp_path, command, suffix):
    (file := tmp_path / f"paper.{suffix}").write_text("mine")
    assert "no report of ours" in refusal(*command, "--plot", file)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("style", FORMATS)
def test_a_report_is_replaced_and_is_just_what_is_printed(sweep, tmp_path, style):
    command, file = ["collect", "--input_dir", sweep, "--format", style], tmp_path / "report"
    command += ["--selection", "oracle"]
    cli(*command, "--output", file)
    write_row(sweep, "CORAL", 0.6)
    cli(*command, "--output", file)
    assert "CORAL" in file.read_text()
    assert file.read_text() == cli(*command).out


def test_a_figure_is_replaced(sweep, tmp_path):
    leaderboard(sweep, selection="oracle", plot=(file := tmp_path / "plot.svg"))
    write_row(sweep, "CORAL", 0.6)
    leaderboard(sweep, selection="oracle", plot=file)
    assert "CORAL" in file.read_text()


def test_a_report_that_its_user_added_to_is_kept(sweep, tmp_path):
    leaderboard(sweep, output=(file := tmp_path / "results.md"))
    file.write_text(edited := file.read_text() + "\nWhat we conclude.\n")
    with pytest.raises(UserError, match="has been edited"):
        leaderboard(sweep, output=file)
    assert file.read_text() == edited


@pytest.mark.parametrize("name", ["r.csv", "r.json"])
def test_data_reports_need_no_cache(sweep, tmp_path, name):
    (tmp_path / "file").touch()
    os.environ["DARE_DOMAINBED_CACHE"] = str(tmp_path / "file" / "cache")
    write_row(sweep, "ERM", 0.6, hparams='{"resnet18": true}')
    (layout := tmp_path / "layout.toml").write_text("rows.groups = { Plain = ['ERM'] }")
    leaderboard(sweep, output=tmp_path / name, baseline="ERM", show_hparams=True, layout=layout)
    leaderboard(sweep, output=tmp_path / name)
    assert "p_value" not in (tmp_path / name).read_text()


def test_of_two_writers_of_one_new_file_the_second_is_refused(sweep, tmp_path):
    file = tmp_path / "r.txt"
    first, second = Destination("csv", file, None), Destination("json", file, None)
    document = leaderboard(sweep).document
    first.write(document)
    with pytest.raises(UserError, match="will not be overwritten"):
        second.write(document)
    assert file.read_text().startswith("selection,")


def test_a_file_that_took_a_reports_place_during_the_work_is_kept(sweep, tmp_path):
    document = leaderboard(sweep, output=(file := tmp_path / "r.md")).document
    destination = Destination(None, file, None)
    file.write_text("mine")
    with pytest.raises(UserError, match="will not be overwritten"):
        destination.write(document)
    assert file.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.md", "sweep"]


def test_the_report_and_the_figure_need_a_file_each(sweep, tmp_path):
    file = tmp_path / "r.svg"
    assert "both name" in refusal("collect", "--input_dir", sweep, "--output", file, "--plot", file)


def test_an_empty_file_and_a_pipe_take_a_report(sweep, tmp_path):
    (empty := tmp_path / "empty.csv").touch()
    leaderboard(sweep, output=empty)
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    leaderboard(sweep, output=pipe)
    reader.join()
    assert read == [empty.read_text()] != [""]
