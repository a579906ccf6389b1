"""The large arrays of a search lie in files, and are worked on part by part.

Such an array is an ordinary read-only NumPy array, mapped from its file. It reaches another process as a link to that
file, and takes up a process's memory only while it is in use. Where no file can be written, it stays in memory.
"""

import collections
import contextlib
import copyreg
import ctypes
import functools
import io
import itertools
import mmap
import os
import pickle
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from loopwright.common.errors import OutOfResources
from loopwright.search.workers.scratch import scratch_folder

LARGE_BYTES = 1 << 20
PART = 1 << 16
"""Elements. The temporaries of one part stay in cache."""
_PARTS_HELD = 16
_SPARE_BYTES = 256 << 20
"""Of the disk, which compilers and the store need too."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Folder:
    """This process's, for as long as it has a file."""

    def __init__(self) -> None:
        folder = scratch_folder()
        self.path = folder.name
        weakref.finalize(self, _unless_forked, os.getpid(), folder.cleanup)


_folders: weakref.WeakValueDictionary[int, _Folder] = weakref.WeakValueDictionary()


class _File:
    """It goes when this does. NumPy takes it for an array of bytes, once it is mapped."""

    def __init__(self) -> None:
        if (folder := _folders.get(os.getpid())) is None or not os.path.isdir(folder.path):
            folder = _folders[os.getpid()] = _Folder()
        self._folder, self.path = folder, os.path.join(folder.path, uuid.uuid4().hex)
        weakref.finalize(self, _unless_forked, os.getpid(), functools.partial(os.unlink, self.path))

    def mapped(self, dtype: np.dtype) -> np.ndarray:
        """Not by Python's `mmap`, which would hold a descriptor for each of hundreds of files."""
        self.nbytes = os.path.getsize(self.path)
        with open(self.path, "rb") as file:
            self._address = _libc.mmap(None, self.nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self._address == -1:
            raise OutOfResources(f"{self.path} cannot be mapped: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, self._address, self.nbytes).atexit = False
        self.__array_interface__ = {"shape": (self.nbytes,), "typestr": "|u1", "data": (self._address, True)}
        return np.asarray(self).view(dtype)

    def release(self) -> None:
        _libc.madvise(self._address, self.nbytes, mmap.MADV_DONTNEED)


def _unless_forked(owner: int, remove: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == owner:
            remove()


def _file_of(array: Any) -> _File | None:
    while array is not None and not isinstance(array, _File):
        array = getattr(array, "base", None)
    return array


def release(*arrays: Any) -> None:
    """Give back the memory that those in files have come to take up."""
    for file in filter(None, map(_file_of, arrays)):
        file.release()


def parts(count: int, *arrays: Any) -> Iterator[slice]:
    """At least one. Meanwhile, `arrays` are released now and then."""
    try:
        for number, start in enumerate(range(0, max(count, 1), PART), 1):
            yield slice(start, min(start + PART, count))
            if number % _PARTS_HELD == 0:
                release(*arrays)
    finally:
        release(*arrays)


def in_parts(flat: np.ndarray) -> Iterator[np.ndarray]:
    return (flat[part] for part in parts(flat.size, flat))


def by_parts(function: Callable[..., Any], *flats: np.ndarray | None) -> Any:
    """What an elementwise `function` gives for flat arrays of one length: an array, or a tuple of arrays and Nones."""
    count = next(flat.size for flat in flats if flat is not None)
    pieces = (function(*(None if flat is None else flat[part] for flat in flats)) for part in parts(count, *flats))
    return joined(count, pieces)


def joined(count: int, pieces: Iterable[Any]) -> Any:
    """The flat array of `count` elements that has these pieces, or a tuple of such arrays where each is a tuple."""
    first = next(pieces := iter(pieces))
    if not isinstance(first, tuple):
        return joined(count, ((piece,) for piece in itertools.chain([first], pieces)))[0]
    with contextlib.ExitStack() as stack:
        writers = [None if each is None else stack.enter_context(_Writer(count, each.dtype)) for each in first]
        for row in itertools.chain([first], pieces):
            for writer, piece in zip(writers, row, strict=True):
                if writer:
                    writer.add(piece)
        return tuple(writer and writer.finished() for writer in writers)


def spilled(flat: np.ndarray) -> np.ndarray:
    """`flat` itself, if it is small or in a file already."""
    return flat if flat.nbytes < LARGE_BYTES or _file_of(flat) else joined(flat.size, in_parts(flat))


def in_memory(flat: np.ndarray) -> np.ndarray:
    """A copy that can be written to."""
    copy = np.empty_like(flat)
    for part in parts(flat.size, flat):
        copy[part] = flat[part]
    return copy


def sample(flat: np.ndarray, step: int) -> np.ndarray:
    """A copy of ``flat[::step]``."""
    return np.concatenate([flat[part][-part.start % step :: step] for part in parts(flat.size, flat)])


class _Writer(contextlib.ExitStack):
    def __init__(self, count: int, dtype: np.dtype) -> None:
        super().__init__()
        self._count, self._dtype, self._done = count, dtype, 0
        self._file: _File | None = None
        if (nbytes := count * dtype.itemsize) >= LARGE_BYTES:
            with contextlib.suppress(OSError, OutOfResources):
                file = _File()
                if shutil.disk_usage(os.path.dirname(file.path)).free >= nbytes + _SPARE_BYTES:
                    self._stream, self._file = self.enter_context(io.FileIO(file.path, "x")), file
        self._memory = np.empty(0 if self._file else count, dtype)

    def add(self, piece: np.ndarray) -> None:
        piece = np.ascontiguousarray(piece, self._dtype)
        if self._file and not self._write(piece):
            self._memory = np.empty(self._count, self._dtype)
            self._memory[: self._done] = np.fromfile(self._file.path, self._dtype, self._done)
            self._file = None
        if not self._file:
            self._memory[self._done : self._done + piece.size] = piece
        self._done += piece.size

    def _write(self, piece: np.ndarray) -> bool:
        """False if the disk is full."""
        with contextlib.suppress(OSError):
            return self._stream.write(piece.view(np.uint8).data) == piece.nbytes
        return False

    def finished(self) -> np.ndarray:
        return self._file.mapped(self._dtype) if self._file else self._memory


def dumps(value: Any, pickler: type = pickle.Pickler) -> bytes:
    """The arrays in files go by name, so `value` must live until these bytes have been loaded."""
    _by_name(pickler)(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


@functools.cache
def _by_name(pickler: type) -> type:
    usual: Any = copyreg.dispatch_table if pickler is pickle.Pickler else vars(pickler)["dispatch_table"]
    return type("Pickler", (pickler,), {"dispatch_table": collections.ChainMap({np.ndarray: _reduced}, usual)})


def _reduced(array: np.ndarray) -> Any:
    file = _file_of(array)
    if file and array.nbytes == file.nbytes and array.ndim == 1 and array.flags.c_contiguous:
        return _linked, (file.path, array.dtype)
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _linked(path: str, dtype: np.dtype) -> np.ndarray:
    with contextlib.suppress(OSError, OutOfResources):  # The file system may have no hard links.
        os.link(path, (file := _File()).path)
        return file.mapped(dtype)
    try:
        return np.fromfile(path, dtype)
    except OSError as error:
        raise OutOfResources(f"a scratch file of the search is lost ({error}). Set TMPDIR to a safe folder.") from None
