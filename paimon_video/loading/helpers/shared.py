"""Memory that a trainer and its helpers all see.

Each piece is an anonymous file, so it needs no room in /dev/shm and no name, and the kernel frees
it when the last process lets go, however that process ends. The file is sparse and vast: regions
lie far apart in it, and whoever learns a picture's size first just maps that much.
"""

import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paimon_video.decode.target import Shape

_REGION_BYTES = 1 << 40
_FILE_BYTES = 1 << 62
_CLOSE_ON_EXEC = 1

# The buffers of this process by number, which is all that a message says of one.
BUFFERS: MutableMapping[int, "SharedBuffer"] = weakref.WeakValueDictionary()


@functools.cache
def _libc() -> Any:
    """Python's own mmap would keep a descriptor for each batch that the user keeps."""
    libc = ctypes.CDLL(None, use_errno=True)
    number, size = ctypes.c_int, ctypes.c_size_t
    libc.mmap.argtypes = [ctypes.c_void_p, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [ctypes.c_void_p, size]
    return libc


class _Mapping:
    def __init__(self, handle: int, region: int, size: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.size = size
        self.address = _libc().mmap(
            None, size, access, mmap.MAP_SHARED, handle, region * _REGION_BYTES
        )
        if self.address == -1:
            reason = os.strerror(ctypes.get_errno())
            raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {reason}")
        weakref.finalize(self, _libc().munmap, self.address, size).atexit = False


class SharedFile:
    """One anonymous file. What is mapped of it stays valid after `close`."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.mappings: dict[int, _Mapping] = {}
        self.close = weakref.finalize(self, os.close, handle)
        self.close.atexit = False

    @classmethod
    def create(cls) -> "SharedFile":
        # Conda's Python is built without os.memfd_create.
        handle = _libc().memfd_create(b"paimon-video", _CLOSE_ON_EXEC)
        if handle < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        file = cls(handle)
        os.ftruncate(file.handle, _FILE_BYTES)
        return file

    def array(
        self, region: int, offset: int, shape: Shape, dtype: str, owner: object = None
    ) -> NDArray[Any]:
        """Return a part of a region. The array, and every view of it, keeps `owner` alive."""
        kind = np.dtype(dtype)
        end = offset + math.prod(shape) * kind.itemsize
        mapping = self.mappings.get(region)
        if mapping is None or mapping.size < end:
            # Address space is free, and a region that grows bit by bit is then seldom mapped anew.
            size = 2 * end if offset else end
            mapping = self.mappings[region] = _Mapping(self.handle, region, max(size, 1))
        return np.asarray(_View(mapping.address + offset, shape, kind, (mapping, owner)))


class _View:
    def __init__(self, address: int, shape: Shape, dtype: np.dtype[Any], keeps: object) -> None:
        self._keeps = keeps
        data = address, False
        self.__array_interface__ = {
            "data": data,
            "shape": shape,
            "typestr": dtype.str,
            "version": 3,
        }


class SharedBuffer:
    """One use of a shared file. The use lasts while any array or tensor of it does."""

    def __init__(self, number: int, file: SharedFile) -> None:
        self.number, self.file = number, file
        BUFFERS[number] = self

    def array(self, region: int, shape: Shape, dtype: str, offset: int = 0) -> NDArray[Any]:
        return self.file.array(region, offset, shape, dtype, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _buffer, (self.number,)


def _buffer(number: int) -> SharedBuffer:
    return BUFFERS[number]
