"""All of a job's images: one pool of workers, what they hold, and batches for the device."""

import multiprocessing
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate

import cv2
import numpy as np
import torch
from torch import Tensor

from dare_domainbed.errors import UserError
from dare_domainbed.loading.budget import default_pool_size, image_budget
from dare_domainbed.loading.decoding import decode
from dare_domainbed.loading.draws import draw_augmentation
from dare_domainbed.loading.held import HeldImages
from dare_domainbed.loading.inputs import ImageFiles, Wanted
from dare_domainbed.loading.pixels import Decoded, augmented
from dare_domainbed.loading.pool import PendingBatch, Pool, pool_memory
from dare_domainbed.loading.recipes import Output, UnknownData

_LEAST_BATCHES_AHEAD = 2
# In this time, the workers cannot fill the memory that a budget leaves spare.
_SECONDS_BETWEEN_BUDGETS = 0.5
# The address space that is set aside for each image, in outputs. Few need half as much.
_MOST_HELD_OUTPUTS = 16


def as_floats(pixels: np.ndarray, output: Output, device: torch.device) -> Tensor:
    """Send bytes to the device, and there make a fresh, contiguous batch of normalized floats.

    The arithmetic is that of `ToTensor` and `Normalize`, so the floats are equal to theirs.
    """
    # With a plain number as the divisor, CUDA would multiply by its inverse, and round otherwise.
    constants = [(255.0,) * len(output.mean), output.mean, output.std]
    white, mean, std = torch.tensor(constants, dtype=torch.float32, device=device)[..., None, None]
    channels_first = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2)
    floats = torch.empty(channels_first.shape, dtype=torch.float32, device=device)
    return floats.copy_(channels_first).div_(white).sub_(mean).div_(std)


class Feed:
    """Makes the batches of any number of loaders. Close it, or use it in a `with` block.

    The workers start with the first batch. Until then, `reserved` may be set to the bytes that
    the job will need later, as for a head's fit. With `hold` false, nothing is kept in memory.
    """

    def __init__(
        self, domains: Sequence[ImageFiles], n_workers: int | None = None, hold: bool = True
    ) -> None:
        if len({domain.recipe.output for domain in domains}) != 1:
            raise UnknownData("its domains are resized or normalized differently")
        if multiprocessing.current_process().daemon:  # A daemon may have no children.
            n_workers = 0
        self.domains = domains
        self.output = domains[0].recipe.output
        self.n_workers = default_pool_size() if n_workers is None else n_workers
        self.reserved = 0
        self._hold = hold
        self._first_numbers = [0, *accumulate(len(domain.samples) for domain in domains)]
        self._held: HeldImages | None = None
        self._pool: Pool | None = None
        self._budget_time = 0.0
        self._opened = ExitStack()

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers and free the held images. A further batch would start afresh."""
        self._opened.close()
        self._pool = None
        self._held = None

    @property
    def held_bytes(self) -> int:
        """The memory that held images take now."""
        return self._held.used if self._held else 0

    def _budget(self) -> int:
        self._budget_time = time.monotonic()
        reserved = self.reserved + pool_memory(self.n_workers)
        return image_budget(reserved, self.held_bytes, self.n_workers)

    def _start(self) -> Pool:
        """Map the shared memory, and then fork the workers, which inherit it."""
        shape = self.output.height, self.output.width, 3
        if self._hold:
            n_images = self._first_numbers[-1]
            capacity = min(self._budget(), n_images * _MOST_HELD_OUTPUTS * int(np.prod(shape)))
            try:
                self._held = HeldImages(n_images, capacity)
            except OSError as error:
                raise UserError(
                    f"The loader cannot map {capacity / 1e9:.1f} GB for its images: {error}. If "
                    "`ulimit -v` is set, set DARE_DOMAINBED_LOADER_GB to what fits."
                ) from error
            self._opened.callback(self._held.close)
        # A fork has none of OpenCV's threads, and would wait for them for ever.
        self._opened.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(0)
        pool = Pool(self._render, shape, self.n_workers)
        self._opened.callback(pool.close)
        return pool

    def _decoded(self, domain: int, row: int) -> Decoded:
        """Give an image from memory, or else from its file."""
        number = self._first_numbers[domain] + row
        image = self._held.get(number) if self._held else None
        if image is not None:
            return image
        files = self.domains[domain]
        path, _ = files.samples[row]
        try:
            image = decode(path, files.reader, files.recipe)
        except Exception as error:  # A damaged file can raise almost anything in a decoder.
            raise UserError(
                f"The image {path} cannot be read: {str(error).rstrip('.') or repr(error)}. "
                "`dare-domainbed doctor --read_images` lists every such file."
            ) from error
        if self._held:
            self._held.offer(number, image)
        return image

    def _render(self, inputs: Sequence[Wanted], out: np.ndarray) -> None:
        """Fill `out` with these inputs' bytes. This is what the workers run."""
        for index, (domain, row, seed) in enumerate(inputs):
            image = self._decoded(domain, row)
            recipe = self.domains[domain].recipe
            choices = draw_augmentation(recipe, image.down.length, image.across.length, seed)
            out[index] = augmented(image, choices, self.output)

    def _finish(self, pool: Pool, batch: PendingBatch) -> tuple[np.ndarray, Tensor]:
        """Wait for a batch, and give its bytes and labels."""
        if self._held and time.monotonic() - self._budget_time > _SECONDS_BETWEEN_BUDGETS:
            self._held.set_limit(self._budget())
        labels = [self.domains[domain].samples[row][1] for domain, row, _ in batch.items]
        return pool.result(batch), torch.tensor(labels, dtype=torch.int64)

    def byte_batches(self, plan: Iterable[list[Wanted]]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Give each planned batch as bytes, with its labels, while the workers make the next."""
        if self._pool is None:
            self._pool = self._start()
        pool = self._pool
        ahead: deque[PendingBatch] = deque()
        for inputs in plan:
            ahead.append(pool.submit(inputs))
            enough = max(_LEAST_BATCHES_AHEAD, pool.images_to_keep_busy // len(inputs))
            if len(ahead) > enough:
                yield self._finish(pool, ahead.popleft())
        while ahead:
            yield self._finish(pool, ahead.popleft())

    def batches(
        self, plan: Iterable[list[Wanted]], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Give each planned batch as floats on the device, with its labels on the CPU."""
        for pixels, labels in self.byte_batches(plan):
            yield as_floats(pixels, self.output, device), labels
