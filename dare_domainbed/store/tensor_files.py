"""Writing safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from dare_domainbed.files import atomic_path


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    dense = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with atomic_path(path) as temporary:
        try:
            safetensors.numpy.save_file(dense, temporary, metadata)
        except safetensors.SafetensorError as error:  # This is how it reports a full disk.
            raise OSError(str(error)) from error
