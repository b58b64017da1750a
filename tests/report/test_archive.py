"""An archive gives the sweep's tables, holds nothing of its machine, and is read with care."""

import json
import os
import shutil
import tempfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dare_domainbed
from dare_domainbed.report.archives import zip_files
from dare_domainbed.report.archives.paths import PathRemover
from dare_domainbed.store import launches, same_code
from support.commands import REPOSITORY, cli, refusal, snapshot, table
from support.fake_sweeps import lines, record, write_job, write_row

pytestmark = pytest.mark.domainbed
GOLDEN = REPOSITORY / "tests/golden"


def members(file):
    with zipfile.ZipFile(file) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def rezip(file, contents):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in contents.items():
            opened.writestr(name, content)


def archived(tmp_path, *sweeps):
    cli("archive", *sweeps, "--output", tmp_path / "a.zip")
    return tmp_path / "a.zip"


def means(*places):
    rows = table("collect", "--input_dir", *places, "--selection", "train_domain")
    return {row["algorithm"]: round(float(row["mean"])) for row in rows if row["mean"]}


@pytest.fixture
def small(tmp_path):
    write_row(tmp_path / "sweep", "ERM", 0.5)
    return archived(tmp_path, tmp_path / "sweep")


@pytest.mark.parametrize(
    "names",
    [
        ["release1/erm", "release1/heads", "release1/stock"],
        ["release2/launched", "release2/tables"],
        ["release3/launched", "release3/frozen", "release3/stock"],
        ["release3/selected"],
        ["release3/tables"],
    ],
)
def test_each_releases_sweeps_give_the_same_tables_when_they_are_gone(tmp_path, names):
    sweeps = [shutil.copytree(GOLDEN / name, tmp_path / "alice" / name) for name in names]

    def tables(*places):
        board = table("collect", "--input_dir", *places)
        runs = dare_domainbed.runs(places).drop(columns="timm_backbone", errors="ignore")
        kept = ("selection", "dataset", "algorithm", "test_env", "mean", "stderr", "n_draws")
        return [[row[key] for key in kept] for row in board], runs.to_csv()

    before, files = tables(*sweeps), snapshot(tmp_path / "alice")
    file = archived(tmp_path, *sweeps)
    assert snapshot(tmp_path / "alice") == files
    shutil.rmtree(tmp_path / "alice")
    assert tables(file) == before

    found = members(file)
    assert (
        found["leaderboard.csv"].decode()
        == cli("collect", "--input_dir", file, "--format", "csv").out
    )
    assert json.loads(found["versions.json"])["torch"]
    assert not [name for name in found if name.endswith((".pkl", ".safetensors", "out.txt"))]
    for content in found.values():
        assert b"/tmp/" not in content
        assert b"alice" not in content


def test_rows_that_only_a_path_tells_apart_keep_their_order(tmp_path):
    for number in range(11):  # Numbers without leading zeros would sort otherwise.
        weights = json.dumps({"timm_backbone": f"hf:/home/al ice/w{number:02}/best"})
        write_row(tmp_path / "sweep", "ERM", 0.5 + number / 100, hparams=weights)
    found = means(archived(tmp_path, tmp_path / "sweep"))
    assert found["ERM"] == means(tmp_path / "sweep")["ERM"] == 50
    assert sorted(found.values()) == list(range(50, 61))
    assert sum(name.endswith("/best)") for name in found) == 10
    assert not any(b"al ice" in content for content in members(tmp_path / "a.zip").values())


def test_a_name_that_stood_for_two_folders_still_has_two_rows(tmp_path):
    for place, accuracy in (("one", 0.5), ("two", 0.7)):
        for domain in "abcd":
            image = tmp_path / place / domain / "cat" / f"{place}.png"
            image.parent.mkdir(parents=True)
            image.write_bytes(place.encode() * int(100 * accuracy))
        folder = str(tmp_path / place)
        write_row(tmp_path / "sweep", "ERM", accuracy, dataset="Mine", data_dir=folder)
    assert sorted(means(tmp_path / "sweep").values()) == [50, 70]
    found = means(archived(tmp_path, tmp_path / "sweep"))
    assert sorted(found.values()) == [50, 70]
    assert found["ERM"] == 50


@pytest.mark.parametrize("newest", ["a", "b"])
def test_the_newest_revision_keeps_the_bare_name(tmp_path, newest):
    for revision, accuracy in (("a", 0.5), ("b", 0.7)):
        source = {"head": "Mine", "revision": revision, "fine_tuned": False}
        folder = write_job(
            tmp_path / "sweep", [{**record("Mine", [0], 0, accuracy), "source": source}]
        )
        os.utime(folder / "results.jsonl", (0, 2000 if revision == newest else 1000))
    found = means(archived(tmp_path, tmp_path / "sweep"))
    assert found["Mine"] == {"a": 50, "b": 70}[newest]


def test_two_digests_that_were_kept_still_share_a_row(tmp_path):
    sweep = tmp_path / "sweep"
    for trial, (code, accuracy) in enumerate([("a" * 32, 0.5), ("b" * 32, 0.7)]):
        write_row(sweep, "Mine", accuracy, trial=trial, dare_inputs={"code": code})
    assert len(means(sweep)) == 2
    same_code.write(sweep, same_code.SameCode("Mine", "a" * 32, ("b" * 32,), kept=("b" * 32,)))
    assert "lacks the code of Mine" in cli("archive", sweep, "--output", tmp_path / "a.zip").err
    assert means(tmp_path / "a.zip") == {"Mine": 60}


def test_only_the_code_that_ran_is_taken_and_no_link_is_followed(tmp_path):
    sweep = tmp_path / "sweep"
    job = write_job(sweep, [record("Mine", [0], 0, 0.5)])
    for name in ("old/m.py", "new/m.py", "new/config.yaml", "new/labels.csv", "mine/private.py"):
        file = sweep / "_dare/code" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("cache = '/home/alice/cache'")
    (sweep / "_dare/code/new/linked").symlink_to(sweep / "_dare/code/mine")
    (sweep / "_dare/code/new/linked.py").symlink_to(sweep / "_dare/code/mine/private.py")
    for copy in ("old", "new"):
        facts = launches.Launch(None, {}, {}, code_copy=f"_dare/code/{copy}")
        launches.record(sweep, facts, [job.name])
    said = cli("archive", sweep, "--output", tmp_path / "a.zip").err
    assert "leaves out labels.csv" in said
    assert "new/m.py:1 has the path /home/alice/cache" in said
    found = members(tmp_path / "a.zip")
    code = {name.partition("/code/")[2]: text for name, text in found.items() if "/code/" in name}
    assert code.keys() == {"new/m.py", "new/config.yaml"}
    assert b"alice" in code["new/m.py"]
    assert b"alice" not in code["new/config.yaml"]


def test_a_head_that_is_older_than_its_backbone_is_still_said_to_be(tmp_path):
    checkpoint = write_job(tmp_path / "sweep", [record("ERM", [0], 0, 0.5)]) / "model.pkl"
    source = {"head": "DARE", "checkpoint": str(checkpoint), "sha256": "another"}
    write_job(tmp_path / "sweep", [{**record("DARE", [0], 0, 0.5), "source": source}])
    checkpoint.write_bytes(b"trained again")
    file = archived(tmp_path, tmp_path / "sweep")
    checkpoint.unlink()
    shown = cli("collect", "--input_dir", file, "--show_hparams")
    assert f"older than their backbone (`fit-heads` fits them anew), such as {file}/" in shown.err
    assert f"{file}/sweep/{checkpoint.parent.name}" in shown.out


def test_half_a_line_takes_no_path_along_and_loses_no_record(tmp_path):
    folder = write_job(tmp_path / "sweep", [])
    records = [record("ERM", [0], step, 0.5, data_dir="/home/alice/data") for step in (0, 10)]
    text = lines(records)
    (folder / "results.jsonl").write_text(text[: text.index("/data")] + text)
    file = archived(tmp_path, tmp_path / "sweep")
    assert not any(b"alice" in content for content in members(file).values())
    assert list(dare_domainbed.runs(file)["step"]) == [0, 10]
    assert "half-written" in cli("collect", "--input_dir", file).err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("In /home/al ice/x.csv, a cell is empty.", "In /removed-2, a cell is empty."),
        ("See /a/b.", "See /removed-1."),
        ('setup = ["source ~/env/activate"]', 'setup = ["source ~/removed-2"]'),
        ("--chdir=/a/b -I/a/b file:///a/b", "--chdir=/removed-1 -I/removed-1 file:///removed-1"),
        ("https://a.org/b/c, a/b, ../c, 1 / 2 and </b>", None),
    ],
)
def test_paths_are_found_in_prose(text, expected):
    remover = PathRemover(["/home/al ice/data"], [text], [])
    assert remover.from_prose(text) == (expected or text)


@given(st.sets(st.text("ab é/.", max_size=6).map("/a".__add__), max_size=15))
def test_stand_ins_differ_and_sort_as_their_paths_do(paths):
    remover = PathRemover(paths, [], paths)
    stand_ins = [remover.from_value(path) for path in sorted(paths)]
    assert stand_ins == sorted(set(stand_ins))


def test_the_users_name_is_never_kept(monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    paths = ["/scratch/Alice-weights", "/scratch/resnet"]
    remover = PathRemover(paths, [], paths)
    assert list(map(remover.from_value, paths)) == ["/removed-1", "/removed-2/resnet"]


def test_an_archive_stands_beside_a_folder_and_leaves_nothing_behind(tmp_path, small, monkeypatch):
    write_row(tmp_path / "mine", "ERM", 0.7, hparams='{"lr": 0.1}')
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert means(tmp_path / "mine", small, small) == {"ERM": 70, "ERM (lr=default)": 50}
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize("flag", ["--metric", "--select_by"])
def test_other_metrics_are_refused(small, flag):
    assert "accuracies alone" in refusal("collect", "--input_dir", small, flag, "macro_f1")


def test_no_file_is_replaced(tmp_path, small):
    before = small.read_bytes()
    assert "will not be overwritten" in refusal("archive", tmp_path / "sweep", "--output", small)
    assert "must end in .zip" in refusal("archive", tmp_path / "sweep", "--output", tmp_path / "a")
    assert small.read_bytes() == before


def test_no_damaged_byte_changes_a_number_or_gives_a_traceback(small):
    whole = small.read_bytes()
    expected = dare_domainbed.leaderboard(small)
    n_refused = 0
    for place in range(0, len(whole), 53):
        small.write_bytes(whole[:place] + bytes([whole[place] ^ 0x5A]) + whole[place + 1 :])
        try:
            assert dare_domainbed.leaderboard(small) == expected
        except ValueError as error:
            assert str(small) in str(error)  # noqa: PT017
            n_refused += 1
    assert n_refused > 30
    small.write_bytes(whole[: len(whole) // 2])
    assert "is damaged" in refusal("runs", "--input_dir", small)


def test_a_missing_or_changed_file_is_refused(small):
    found = members(small)
    records = next(name for name in found if name.endswith("results.jsonl"))
    newer = found["archive.json"].replace(b'"format": 1', b'"format": 2')
    for change, words in [
        ({records: None}, "it lacks"),
        ({records: found[records].replace(b"0.5", b"0.9")}, "checksum"),
        ({"archive.json": b"{"}, "is damaged"),
        ({"archive.json": None}, "did not write it"),
        ({"archive.json": newer}, "Upgrade"),
    ]:
        rezip(small, {name: text for name, text in (found | change).items() if text is not None})
        assert words in refusal("collect", "--input_dir", small)


def test_a_member_that_points_outside_is_refused(tmp_path, small):
    found = members(small)
    link = zipfile.ZipInfo("sweep/link")
    link.external_attr = 0o120777 << 16
    for name in ("sweep/../../outside", str(tmp_path / "outside"), "sweep\\..\\..\\outside", link):
        rezip(small, {**found, name: b"x"})
        assert "points outside" in refusal("collect", "--input_dir", small)
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize("limit", ["FILES", "ZIP_BYTES", "UNPACKED_BYTES", "FILE_BYTES"])
def test_one_that_is_too_large_is_neither_read_nor_written(tmp_path, small, monkeypatch, limit):
    monkeypatch.setattr(zip_files, f"MAX_{limit}", 5)
    assert "too large" in refusal("collect", "--input_dir", small)
    assert "too large" in refusal("archive", tmp_path / "sweep", "--output", tmp_path / "b.zip")
    assert not (tmp_path / "b.zip").exists()


PLUGIN = """from domainbed.algorithms import ERM

from dare_domainbed import register_algorithm

NOTES = "/home/alice/notes.txt"
open(__import__("os").environ["WITNESS"], "w").close()


class Mine(ERM):
    pass


register_algorithm("Mine", Mine, {})
"""
SPEC = """datasets = ["DebugDigits"]
algorithms = ["Mine"]
plugins = ["archived_method"]
output_dir = "{folder}/runs"  # It was in {folder}/old.
n_trials = 1
n_hparams = 1
test_envs = [0]
steps = 3
checkpoint_freq = 2
cluster = "local"
"""


@pytest.mark.slow
def test_a_launched_sweep_and_its_plugin_can_be_deleted(tmp_path, monkeypatch):
    project = tmp_path / "alice's project"
    project.mkdir()
    (project / "archived_method.py").write_text(PLUGIN)
    (project / "patients.csv").write_text("secret")
    (project / "spec.toml").write_text(SPEC.format(folder=project))
    monkeypatch.setenv("WITNESS", str(tmp_path / "ran"))
    cli("launch", project / "spec.toml")

    def tables(place):
        return [cli(command, "--input_dir", place).out for command in ("collect", "runs")]

    before = tables(project / "runs")
    with pytest.warns(
        UserWarning, match=r"archived_method.py:5 has the path /home/alice/notes.txt"
    ):
        written = dare_domainbed.archive(project / "runs", output=tmp_path / "a.zip")
    shutil.rmtree(project)
    (tmp_path / "ran").unlink()
    assert tables(written.path) == before
    assert not (tmp_path / "ran").exists()

    found = members(written.path)
    [code], [spec] = written.code, written.specs
    assert found.pop(code).decode() == PLUGIN
    assert 'algorithms = ["Mine"]' in found[spec].decode()
    assert spec in json.loads(found["launches.json"])["DebugDigits"]["Mine"]
    for name, content in found.items():
        for word in ("alice", "project", "secret", str(tmp_path)):
            assert word not in name + content.decode()


def test_a_sweep_in_the_middle_of_a_redo_is_refused(tmp_path):
    write_row(tmp_path / "sweep", "ERM", 0.5)
    (tmp_path / "sweep/_dare").mkdir()
    (tmp_path / "sweep/_dare/redo.json").write_text("{}")
    assert "half done" in refusal("archive", tmp_path / "sweep", "--output", tmp_path / "a.zip")
