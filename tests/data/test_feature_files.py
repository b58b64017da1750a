"""Every form of a features file gives the same rows, or a message that names the cause."""

import io
import struct

import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import torch

from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import save_stored
from dare_domainbed.errors import UserError
from support import data
from support.commands import cli, refusal

X, Y, DOMAIN = data.domains((20, 20, 20), width=3)
X = X.astype(np.float32)
CLASSES, DOMAINS = np.array(["ant", "bee", "wasp"]), np.array(["day", "dusk", "night"])
EXPECTED = Features(X, Y, DOMAIN).checksum()


def as_csv(delimiter=",", rows=slice(None), first="", labels=CLASSES[Y]):
    cells = [["label", "domain", "a", "b", "c"]]
    cells += [
        [str(y), e, *map(repr, x.tolist())]
        for x, y, e in zip(X[rows], labels[rows], DOMAINS[DOMAIN][rows], strict=True)
    ]
    numbers = [[first], *([str(n)] for n in range(len(X)))] if first else [[]] * len(cells)
    return "".join(delimiter.join(n + row) + "\n" for n, row in zip(numbers, cells, strict=False))


def per_domain(folder):
    folder.mkdir()
    (folder / "README.txt").write_text("notes")
    for env, name in enumerate(DOMAINS):
        rows = env == DOMAIN
        scipy.io.savemat(
            folder / f"{name}.mat", {"fts": X[rows].astype(float), "labels": Y[rows, None] + 1.0}
        )


def tensors():
    return {"X": torch.tensor(X), "y": torch.tensor(Y), "domain": torch.tensor(DOMAIN)}


def with_a_matlab_string(path, **arrays):
    """MATLAB writes a string as an opaque object, which SciPy cannot write."""

    def element(code, body):
        return struct.pack("<II", code, len(body)) + body + bytes(-len(body) % 8)

    plain, inner = io.BytesIO(), io.BytesIO()
    scipy.io.savemat(plain, arrays)
    scipy.io.savemat(inner, {"a": np.arange(6, dtype="u4")})
    names = b"".join(element(1, text) for text in (b"note", b"MCOS", b"string"))
    opaque = element(14, element(6, struct.pack("<II", 17, 0)) + names + inner.getvalue()[128:])
    path.write_bytes(plain.getvalue()[:128] + 2 * opaque + plain.getvalue()[128:])


FORMS = {
    "string.mat": lambda p: with_a_matlab_string(p, X=X, y=Y, domain=DOMAIN),
    "plain.npz": lambda p: np.savez(p, X=X, y=Y, domain=DOMAIN),
    "words.npz": lambda p: np.savez(p, X=X, y=CLASSES[Y], domain=DOMAINS[DOMAIN].astype("S")),
    "wide.npz": lambda p: np.savez(p, X=X.astype(float), y=Y[None] * 1.0, domain=DOMAIN[:, None]),
    "plain.safetensors": lambda p: safetensors.numpy.save_file(
        {"X": X, "y": Y, "domain": DOMAIN}, p
    ),
    "ours.safetensors": lambda p: save_stored(p, Features(X, Y, DOMAIN, CLASSES, DOMAINS), {}),
    "plain.pt": lambda p: torch.save(tensors(), p),
    "lists.pt": lambda p: torch.save({**tensors(), "y": CLASSES[Y].tolist()}, p),
    "plain.mat": lambda p: scipy.io.savemat(p, {"X": X, "y": Y, "domain": DOMAINS[DOMAIN]}),
    "cells.mat": lambda p: scipy.io.savemat(
        p,
        {
            "X": scipy.sparse.csr_array(X.astype(float)),
            "y": CLASSES[Y].astype(object),
            "domain": DOMAIN,
        },
    ),
    "plain.csv": lambda p: p.write_text(as_csv()),
    "excel.csv": lambda p: p.write_bytes(
        as_csv(";").replace(".", ",").replace("\n", ";;\r\n").encode("utf-8-sig")
    ),
    "title.csv": lambda p: p.write_text(
        "My features\n\n" + as_csv(", ").replace("label", "Label") + ",,\n"
    ),
    "numbers.csv": lambda p: p.write_text(as_csv("\t", labels=np.array([2.0, 9.0, 10.0])[Y])),
    "folder": per_domain,
}


@pytest.mark.filterwarnings("ignore:The default value for `spmatrix`")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    FORMS[name](tmp_path / name)
    assert read_features(tmp_path / name).features.checksum() == EXPECTED


@pytest.mark.parametrize("header", [" ", "Unnamed: 0", "ID"])
def test_a_column_of_row_numbers_is_no_feature(tmp_path, header):
    (tmp_path / "f.csv").write_text(as_csv(first=header))
    with pytest.warns(UserWarning, match="names the rows"):
        assert read_features(tmp_path / "f.csv").features.checksum() == EXPECTED


def test_a_folder_of_tables_is_joined_by_the_names_of_their_columns(tmp_path):
    for env, order in enumerate([[1, 2, 0], [0, 1, 2], [2, 1, 0]]):
        rows = np.c_[Y, X[:, order]][env == DOMAIN]
        header = ",".join(["label", *("abc"[at] for at in order)])
        np.savetxt(
            tmp_path / f"{env}.csv", rows, ["%d", *["%.17g"] * 3], ",", header=header, comments=""
        )
    np.testing.assert_array_equal(read_features(tmp_path).features.X, X[:, [1, 2, 0]])


def test_our_files_keep_their_names_and_say_what_their_network_saw(tmp_path):
    names = np.array([f"é/{n}.jpg" for n in range(len(X))])
    save_stored(
        tmp_path / "f.safetensors", Features(X, Y, DOMAIN, CLASSES, DOMAINS, names), {}, {0, 2}
    )
    found = read_features(tmp_path / "f.safetensors")
    assert (found.features.class_names, found.features.domain_names) == (
        list(CLASSES),
        list(DOMAINS),
    )
    assert (found.features.row_names.tolist(), found.seen_domains) == (names.tolist(), [0, 2])


def test_a_stored_file_that_does_not_say_what_its_network_saw_needs_its_test_envs(tmp_path):
    arrays = {"X": X, "y": Y, "domain": DOMAIN}
    metadata = {"origin": "{}", "sha256": EXPECTED}
    safetensors.numpy.save_file(arrays, path := tmp_path / "f.safetensors", metadata)
    fit = ("fit-heads", "--features", path, "--output_dir", tmp_path / "out", "--n_hparams", 1)
    assert "never saw in --test_envs" in refusal(*fit)
    assert "never saw in --test_domains" in refusal("diagnose", "--features", path)
    cli(*fit, "--test_envs", 0, "--single_test_envs")


class _RunsCode:
    def __reduce__(self):
        return print, ("it ran",)


def _with_a_npy_file(folder):
    per_domain(folder)
    np.save(folder / "dawn.npy", X)


def _from_r(delimiter):
    header, *lines = as_csv(delimiter).splitlines()
    return "\n".join([header, *(f'"{n}"{delimiter}{line}' for n, line in enumerate(lines))])


def _two_widths(folder):
    per_domain(folder)
    np.savez(folder / "other.npz", X=X[:, :2], y=Y)


@pytest.mark.parametrize(
    ("name", "write", "said"),
    [
        ("f.npz", lambda p: np.savez(p, fts=X, features=X, y=Y, domain=DOMAIN), "either may be X"),
        ("f.mat", lambda p: scipy.io.savemat(p, {"data": X, "y": Y}), "It has: data, y"),
        ("f.mat", lambda p: p.write_text("not MATLAB's"), "cannot be read"),
        ("f.pt", lambda p: torch.save({"X": _RunsCode()}, p), "could run code"),
        ("f.pt", lambda p: torch.save(torch.ones(3), p), "holds a Tensor"),
        (
            "f.csv",
            lambda p: p.write_text(as_csv().replace("label", "class")),
            "has: 'class', 'domain'",
        ),
        (
            "f.csv",
            lambda p: p.write_text(as_csv() + "ant,day,1,two,3\n"),
            "line 62: 'two' in the column b",
        ),
        ("f.csv", lambda p: p.write_text(as_csv() + "ant,day,1,2\n"), "line 62: it has 4 cells"),
        (
            "f.csv",
            lambda p: p.write_text(as_csv() + 'ant,day,"1,234",2,3\n'),
            "decimals or thousands",
        ),
        ("f.csv", lambda p: p.write_bytes(as_csv().encode("utf-16")), "is not UTF-8"),
        ("f.csv", lambda p: p.write_text(as_csv() + "Ant.,day,1,2,3\n"), "how they are written"),
        ("f", lambda p: p.mkdir(), "It has: nothing"),
        ("f", _two_widths, "night.mat 3, other.npz 2"),
        ("f.npy", lambda p: np.save(p, X), "is a .npy file.*np.savez"),
        ("f", _with_a_npy_file, "dawn.npy is a .npy file"),
        ("f.parquet", lambda p: p.write_bytes(b"PAR1"), "parquet.*to_csv"),
        ("f.data", lambda p: p.write_bytes(b"\x89HDF\r\n"), "HDF5.*np.savez"),
        ("f.npz", lambda p: np.savez(p, data=X, labels=Y, domain=DOMAIN), r"lacks X\. It has"),
        ("f.mat", lambda p: with_a_matlab_string(p, X=X, y=Y), "lacks domain.*cellstr"),
        ("f.csv", lambda p: p.write_text(as_csv().partition("\n")[2]), "no header.*Begin the"),
        ("f.csv", lambda p: p.write_text(_from_r(" ")), "spaces between.*write.csv"),
        ("f.csv", lambda p: p.write_text(_from_r("\t")), "6 cells.*write.csv"),
        ("f.npz", lambda p: np.savez(p, X=X + np.array([0, 1e9, 0]), y=Y, domain=DOMAIN), "blur"),
        ("f.npz", lambda p: np.savez(p, X=X, y=Y - 1, domain=DOMAIN), "-1 would count"),
        ("f.npz", lambda p: None, "does not exist"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, write, said):
    write(tmp_path / name)
    with pytest.raises(UserError, match=said):
        read_features(tmp_path / name)


def test_a_folder_of_splits_is_not_taken_for_domains(tmp_path):
    for name in ("train", "test"):
        np.savez(tmp_path / name, X=X, y=Y, domain=DOMAIN)
    with pytest.raises(UserError, match="holds several domains"):
        read_features(tmp_path)


@pytest.mark.parametrize("name", ["image_id", "row_number", "label id"])
def test_a_column_of_identifiers_is_no_feature(tmp_path, name):
    (tmp_path / "f.csv").write_text(as_csv(first=name))
    with pytest.warns(UserWarning, match="is no feature"):
        assert read_features(tmp_path / "f.csv").features.checksum() == EXPECTED
