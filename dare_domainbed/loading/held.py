"""Decoded images, in memory that a process shares with the workers that it forks.

The memory is an anonymous map. It has no name and is not in /dev/shm, so a small /dev/shm does
not limit it, and the system frees it when its last process ends, however that happens. Only the
pages that have been written take any room.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dare_domainbed.loading.pixels import Decoded, ImageSide

# What comes before an image's pixels: their height and width, and the fields of its two sides.
_HEADER = struct.Struct("qq qdd qdd")
# An image's entry in the index is one of these two, or else where its pixels begin.
_ABSENT = 0
_BEING_WRITTEN = -1


def shared_array(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Give zeros that forked processes share. They are freed with the last view of them."""
    count = int(np.prod(shape))
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1))
    return np.frombuffer(memory, dtype, count).reshape(shape)


class HeldImages:
    """Holds images by their numbers, first come first served, until the limit is reached."""

    def __init__(self, n_images: int, capacity: int) -> None:
        self._bytes = shared_array((capacity,), np.uint8)
        self._index = shared_array((n_images,), np.int64)
        self._used = shared_array((), np.int64)
        self._limit = shared_array((), np.int64)
        self.set_limit(capacity)
        # A pipe with one byte in it is a lock, and unlike a semaphore it needs no /dev/shm.
        self._lock_out, self._lock_in = os.pipe()
        os.write(self._lock_in, b".")

    @property
    def used(self) -> int:
        """The bytes that are taken."""
        return int(self._used)

    def set_limit(self, n_bytes: int) -> None:
        """Take no further image that would pass this size. What is held stays."""
        self._limit[...] = min(n_bytes, len(self._bytes))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        token = os.read(self._lock_out, 1)
        try:
            yield
        finally:
            os.write(self._lock_in, token)

    def get(self, number: int) -> Decoded | None:
        """Give a held image, as a view that must not be changed."""
        with self._locked():  # This also orders our reads after the writer's writes.
            start = int(self._index[number])
        if start in (_ABSENT, _BEING_WRITTEN):
            return None
        height, width, *sides = _HEADER.unpack_from(self._bytes.data, start - _HEADER.size)
        pixels = self._bytes[start : start + height * width * 3].reshape(height, width, 3)
        return Decoded(pixels, ImageSide(*sides[:3]), ImageSide(*sides[3:]))

    def offer(self, number: int, image: Decoded) -> None:
        """Hold an image, if there is room and no other worker has just done so."""
        with self._locked():
            start = self.used + _HEADER.size
            end = start + image.pixels.size
            if self._index[number] != _ABSENT or end > self._limit:
                return
            self._index[number] = _BEING_WRITTEN
            self._used[...] = end
        height, width, _ = image.pixels.shape
        header = _HEADER.pack(height, width, *image.down, *image.across)
        self._bytes.data[start - _HEADER.size : start] = header
        self._bytes[start:end] = image.pixels.reshape(-1)
        with self._locked():
            self._index[number] = start

    def close(self) -> None:
        """Close the lock. The memory goes with this object."""
        os.close(self._lock_out)
        os.close(self._lock_in)
