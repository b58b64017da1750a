"""The copy of the plugins that a launch stores."""

import sys
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.heads import registry
from dare_domainbed.isolation import isolated
from dare_domainbed.sweep.editing.code_copy import take_copy

FILES = {
    "project/settings/shared.txt": "3",
    "project/src/beside.py": "SIZE = 1",
    "project/src/lazy.py": "SIZE = 2",
    "project/src/unrelated.py": "",
    "project/src/method/table_4.txt": "4",
    "project/src/method/unused.py": "",
    "project/src/method/__init__.py": "from . import head",
    "project/src/method/head.py": """
from pathlib import Path
import beside
from dare_domainbed import register_head
HERE = Path(__file__).parent
SHARED = int((HERE.parent.parent / "settings" / "shared.txt").read_text())

def sizes():
    import lazy
    return [beside.SIZE, lazy.SIZE, SHARED, int((HERE / f"table_{2 + 2}.txt").read_text())]

register_head("Sizes", sizes, {})
""",
}


@isolated()
def seen_from(folders, sweep):
    plugins.declare(["method"], map(str, folders))
    copy = take_copy(sweep)
    spec = registry.head_spec("Sizes")
    return spec.revision, spec.estimator(), copy


def test_a_copy_has_the_helpers_and_files_of_a_package_as_they_were(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "lazy", raising=False)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source, sweep = tmp_path / "project/src", tmp_path / "project/src/runs"
    sweep.mkdir()
    revision, sizes, copy = seen_from([source], sweep)
    assert sizes == [1, 2, 3, 4]
    assert {Path(name).name for name in copy.files} == {
        *("__init__.py", "head.py", "unused.py", "beside.py", "lazy.py", "shared.txt")
    }
    assert [Path(name).name for name in copy.links] == ["table_4.txt"]
    folders = copy.write(sweep)
    assert seen_from([source], sweep)[2].place == copy.place

    (source / "beside.py").write_text("SIZE = 10")
    (source / "lazy.py").unlink()
    (tmp_path / "project/settings/shared.txt").write_text("30")
    del sys.modules["lazy"]
    assert seen_from(folders, tmp_path / "other")[:2] == (revision, sizes)
