"""One eval-mode pass of a network over the domains of a dataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import ImageFile
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dare_domainbed.allocation import usable_cpus
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import seed_hash
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.progress import progress_bar

# On a CPU, small batches keep the activations in cache.
_CPU_BATCH = 8
_GPU_BATCH = 64
_MOST_WORKERS = 8

# A batch's inputs, and something for each of its rows, such as a label. A row that could not be
# read has no input, so there may be none at all.
Batch = tuple[Tensor | None, Any]


def batch_size(device: torch.device) -> int:
    return _CPU_BATCH if device.type == "cpu" else _GPU_BATCH


def default_workers(device: torch.device) -> int:
    """Give the number of processes that read images. On a CPU, the network wants every core."""
    return min(usable_cpus(), _MOST_WORKERS) if device.type == "cuda" else 0


class _Rows(Dataset):
    """Each row has its own seed, so that augmentation does not depend on workers or order."""

    def __init__(self, envs: Mapping[int, Any], seed: int) -> None:
        self.envs, self.seed = envs, seed
        self.domain = np.repeat(list(envs), [len(env) for env in envs.values()])
        self.index = np.concatenate([np.arange(len(env)) for env in envs.values()])

    def __len__(self) -> int:
        return len(self.domain)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        env, index = int(self.domain[row]), int(self.index[row])
        torch.default_generator.manual_seed(seed_hash(self.seed, env, index))
        image, label = self.envs[env][index]
        return image, int(label)


def _pad_truncated_images(as_the_parent_does: bool, worker: int) -> None:
    """A worker that is spawned, not forked, never imports the module of DomainBed that sets it."""
    ImageFile.LOAD_TRUNCATED_IMAGES = as_the_parent_does


def torch_batches(
    rows: Dataset,
    workers: int | None,
    device: torch.device,
    collate: Callable[[Any], Batch] | None = None,
) -> Iterator[Batch]:
    """Read any dataset in order, with one plain error for an image that cannot be read."""
    loader = DataLoader(
        rows,
        batch_size(device),
        num_workers=default_workers(device) if workers is None else workers,
        collate_fn=collate,
        pin_memory=device.type == "cuda",
        worker_init_fn=partial(_pad_truncated_images, ImageFile.LOAD_TRUNCATED_IMAGES),
    )
    try:
        yield from loader
    except (OSError, UserError) as error:
        cause = str(error).strip().splitlines()[-1]  # A worker sends its whole traceback.
        raise UserError(
            f"An image cannot be read: {cause}. `dare-domainbed doctor --read_images` lists every "
            "such file."
        ) from error


def as_rows(output: Any) -> np.ndarray:
    """Copy a network's output into an array with a row for each input.

    The output may be a view of much more, as a ViT's class token is of all its tokens.
    """
    shape = getattr(output, "shape", ())
    if not isinstance(output, torch.Tensor) or len(shape) < 2 or output.shape[2:].numel() > 1:
        found = f"the shape {tuple(shape)}" if shape else f"a {type(output).__name__}"
        raise UserError(
            f"The backbone must give a row of features for each input, but gives {found}."
        )
    return output.flatten(1).to(CPU, torch.float32, copy=True).numpy()


@torch.no_grad()
def forward_batches(
    forward: Callable[[Tensor], np.ndarray], batches: Iterable[Batch], n_rows: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Give each batch with features in the place of its inputs. All extraction is this loop."""
    with progress_bar(total=n_rows, desc="Features", unit="image", leave=False) as progress:
        for inputs, of_each_row in batches:
            features = np.empty((0, 0), np.float32) if inputs is None else forward(inputs)
            yield features, of_each_row
            progress.update(len(of_each_row))


def extract(
    network: torch.nn.Module,
    envs: Mapping[int, Any],
    seed: int = 0,
    workers: int | None = None,
    device: torch.device = CPU,
    batches: Iterable[Batch] | None = None,
) -> Features:
    """Give the features in the order of `envs` and of their rows.

    `batches` are those rows with their labels, if the fast loader is to read them.
    """

    def forward(inputs: Tensor) -> np.ndarray:
        return as_rows(network(inputs.to(device, non_blocking=True)))

    network.to(device).eval()
    rows = _Rows(envs, seed)
    if batches is None:
        batches = torch_batches(rows, workers, device)
    X = np.empty((0, 0), np.float32)
    y = np.empty(len(rows), np.int64)
    start = 0
    with torch.random.fork_rng([]):
        for features, labels in forward_batches(forward, batches, len(rows)):
            if not start:
                X = np.empty((len(rows), features.shape[1]), np.float32)
            end = start + len(features)
            X[start:end] = features
            y[start:end] = labels.numpy()
            start = end
    return Features(X, y, rows.domain.astype(np.int64))
