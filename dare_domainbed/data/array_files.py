"""Files of named arrays: reading any library's, which can run no code, and writing ours."""

import json
import pickle
import zipfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path

MAX_BYTES = 64 << 30
# Every name in the file, with its array if it was wanted.
Arrays = Mapping[str, Any]
_SAVE = 'Load it in Python, and save np.savez("features.npz", X=X, y=y, domain=domain).'
_TO_CSV = "Save it with pandas' to_csv(index=False)."
# What is not read, by its first bytes.
_OTHER_FORMATS = {
    b"\x93NUMPY": f"is a .npy file, which holds one array, with no labels or domains. {_SAVE}",
    b"\x89HDF": f"is an HDF5 file, which is not read. {_SAVE}",
    b"PAR1": f"is a parquet file, which is not read. {_TO_CSV}",
}
_OTHER_SUFFIXES = {
    ".npy": b"\x93NUMPY",
    ".h5": b"\x89HDF",
    ".hdf5": b"\x89HDF",
    ".hdf": b"\x89HDF",
    ".parquet": b"PAR1",
    ".pq": b"PAR1",
}


def refuse_other_formats(path: Path) -> None:
    """Refuse a file in a well-known format that is not read, and say how to convert it."""
    start = _OTHER_SUFFIXES.get(path.suffix.lower(), b"")
    if path.is_file() and not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            start += file.read(8)
    for mark, problem in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise UserError(f"{path} {problem}")


def _check_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise UserError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GB.")


def _npz(path: Path, wanted: Collection[str]) -> Arrays:
    with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
        try:
            return {name: file[name] if name in wanted else None for name in file}
        except ValueError as error:
            raise UserError(
                f"{path} is damaged, or holds Python objects, which are not loaded because they "
                "could run code. Save numbers or text, as in np.asarray(names, dtype=str)."
            ) from error


def _of_torch(value: Any) -> np.ndarray:
    """Give a tensor or a list as an array."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    import torch  # Only here, since the leaderboard reads features too.

    value = value.detach().to_dense()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


def _pt(path: Path, wanted: Collection[str]) -> Arrays:
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors, which are not loaded "
            "because they could run code. Convert NumPy arrays with torch.from_numpy."
        ) from error
    if not isinstance(saved, dict):
        raise UserError(f"{path} holds a {type(saved).__name__}. Save a dict of X, y and domain.")
    arrays = {}
    for name, value in saved.items():
        arrays[str(name)] = _of_torch(value) if name in wanted else None
    return arrays


def _safetensors(path: Path, wanted: Collection[str]) -> Arrays:
    with safetensors.safe_open(path, "np") as file:
        dtypes = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    with safetensors.safe_open(path, "pt" if "BF16" in dtypes else "np") as file:
        metadata = file.metadata() or {}
        arrays: dict[str, Any] = dict.fromkeys(file.keys())
        for name in arrays.keys() & set(wanted):
            arrays[name] = _of_torch(file.get_tensor(name))
    # The format has no text, so names are JSON: in its metadata, or as bytes if they are many.
    row_names = arrays.get("row_names")
    if row_names is not None and row_names.dtype == np.uint8:
        arrays["row_names"] = np.array(json.loads(row_names.tobytes()))
    for name in metadata.keys() & {"class_names", "domain_names"}:
        arrays[name] = np.array(json.loads(metadata[name]))
    return arrays


def _of_matlab(value: Any) -> np.ndarray:
    """Give a sparse matrix, a cell array or padded text as a plain array."""
    array = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
    if array.dtype.hasobject:  # A cell array.
        array = np.array([np.asarray(cell).item() for cell in array.ravel()])
    return np.char.rstrip(array) if array.dtype.kind == "U" else array


def _mat(path: Path, wanted: Collection[str]) -> Arrays:
    from scipy import io

    try:
        loaded = io.loadmat(path, variable_names=list(wanted))
    except NotImplementedError as error:
        raise UserError(f"{path} is MATLAB's version 7.3. Save it with the option -v7.") from error
    arrays = {name: _of_matlab(value) for name, value in loaded.items() if name in wanted}
    names = ["MATLAB objects, which are not read (convert strings with cellstr)"]
    with suppress(TypeError):  # SciPy cannot list a file that holds one.
        names = [name for name, _, _ in io.whosmat(path)]
    return dict.fromkeys(names) | arrays


READERS: dict[str, Callable[[Path, Collection[str]], Arrays]] = {
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".pt": _pt,
    ".pth": _pt,
    ".mat": _mat,
}


def read_arrays(path: Path, wanted: Collection[str]) -> Arrays:
    """Give every name in a file of any known format, with its array if it is `wanted`."""
    try:
        _check_size(path)
        refuse_other_formats(path)
        return READERS.get(path.suffix.lower(), _npz)(path, wanted)
    except UserError:
        raise
    except Exception as error:  # A damaged file can raise almost anything in these libraries.
        known = ", ".join([*READERS, ".csv"])
        raise UserError(f"{path} cannot be read as features ({known}): {error}") from error


def save_arrays(
    path: Path,
    arrays: Mapping[str, np.ndarray],
    metadata: dict[str, str],
    *,
    overwrite: bool = True,
) -> None:
    """Write a safetensors file atomically. Without `overwrite`, a taken name is refused."""
    dense = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with atomic_path(path, overwrite=overwrite) as temporary:
        try:
            safetensors.numpy.save_file(dense, temporary, metadata)
        except safetensors.SafetensorError as error:  # This is how it reports a full disk.
            raise OSError(str(error)) from error
