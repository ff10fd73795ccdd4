"""Pickles read-only handles as the way to open them again: plain files, ZIP, HDF5 and LMDB.

The classes run where the pickle is made: in the trainer (the user's training process) or in a fork
of it. `_locate` and the `_open_` functions run as it is loaded in a runner, the service's process
that runs the user's dataset. A runner gets the very content that the trainer has open. If its host
has no such file at that path, it fetches a copy into memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import io
import mmap
import operator
import os
import stat
import sys
import zipfile
from collections.abc import Callable
from typing import Any

from dsrun.frameworks.python.inheritance.rebuilding import Call
from dsrun.net import blobs, payload
from dsrun.net.payload import File
from dsrun.net.shared_memory import MemoryFile

# The copies of files that a runner has fetched. They stay open for as long as it lives.
_fetched_copies: list[MemoryFile] = []

_LMDB_FLAGS = "readonly", "lock", "readahead", "meminit"
# An open LMDB environment does not tell its `max_dbs`, so a runner opens it with this many.
_LMDB_DATABASES = 128
_LINE_ENDS = "\n", "\r", "\r\n"


class Files:
    """Lists the files that one pickle refers to, so that a host which lacks one can fetch it.

    Each method returns an object that is unpickled as a path with the trainer's content.
    """

    def __init__(self) -> None:
        self.listed: list[File] = []

    def add_open(self, descriptor: int) -> Call:
        """Adds an open file, which may have been moved, replaced or deleted since it was opened."""
        link, status = f"/proc/self/fd/{descriptor}", os.fstat(descriptor)
        path = os.readlink(link).removesuffix(" (deleted)")
        read = functools.partial(_mapped_content, link, 0, status.st_size)
        return self.add_range(path, status, 0, status.st_size, read)

    def add_range(
        self, path: str, status: os.stat_result, offset: int, size: int, read: Callable[[], Any]
    ) -> Call:
        """Adds `size` bytes of a file from `offset` on. `read` returns those bytes."""
        self.listed.append(File(path, read))
        return Call(_locate, len(self.listed) - 1, path, _stamp(status), offset, size)


def _no_trainer(number: int, name: str) -> None:
    """Takes the place of the function that fetches a file, where no trainer is there to ask.

    That is so when a runner loads a dataset that another runner has pickled. This returns None, so
    the file at the path is used. Such files were checked when the runner first got the dataset, or
    the dataset has opened them itself.
    """


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """What tells, without reading it, that a file is the same: its size, time and inode."""
    return status.st_size, status.st_mtime_ns, status.st_ino


def _mapped_content(path: str, offset: int, size: int) -> Any:
    """Maps `size` bytes of a file from `offset` on, for reading."""
    with open(path, "rb") as file:
        if not size:  # mmap takes that for the whole file.
            return b""
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)


def _locate(number: int, path: str, stamp: tuple[int, int, int], offset: int, size: int) -> str:
    """Returns a path on this host that has the content of the trainer's file with this `number`.

    That is `path` if it is the same file or has the same bytes, and else a copy in memory. Only
    `size` bytes from `offset` on are compared and copied. `stamp` is the `_stamp` of the trainer's
    file.
    """
    digest = ""
    with contextlib.suppress(OSError):
        if (here := _stamp(os.stat(path))) == stamp:
            return path
        digest = blobs.name_of([_mapped_content(path, offset, size)]) if here[0] == stamp[0] else ""
    # The trainer answers None if its content has this digest, and otherwise sends the content.
    if (content := payload.fetch_file.get(_no_trainer)(number, digest)) is None:
        return path
    _fetched_copies.append(copy := MemoryFile(stamp[0]))
    with open(copy.descriptor, "wb", closefd=False) as file:
        file.seek(offset)
        file.write(content)
    return f"/proc/self/fd/{copy.descriptor}"


class HandleReducer:
    """Reduces the open handles in one pickle, and adds the files behind them to `files`.

    `reducers` has a method for each type of handle. It returns what `__reduce__` would, or
    NotImplemented for a handle that can't be opened again, such as one for writing.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._environments: list[Any] = []
        self._hdf5_files: dict[Any, Call] = {}
        self.reducers: dict[type, Any] = {
            io.FileIO: self._binary_file,
            io.BufferedReader: self._binary_file,
            io.TextIOWrapper: self._text_file,
            zipfile.ZipFile: self._zip_file,
        }
        if h5py := sys.modules.get("h5py"):
            self.reducers |= dict.fromkeys([h5py.File, h5py.Group, h5py.Dataset], self._hdf5_object)
        if lmdb := sys.modules.get("lmdb"):
            self.reducers[lmdb.Transaction] = self._lmdb_transaction
            self.reducers[lmdb.Environment] = self._lmdb_environment

    def _binary_file(self, file: Any) -> Any:
        """Reduces a binary file to one with the same buffering and the same position."""
        if not _is_read_only(file):
            return NotImplemented
        # No attribute has the buffer's size, but it counts towards the object's.
        without_buffer = io.BufferedReader.__new__(io.BufferedReader)
        buffering = sys.getsizeof(file) - sys.getsizeof(without_buffer)
        path = self._files.add_open(file.fileno())
        return _open_binary, (path, buffering if hasattr(file, "raw") else 0, file.tell())

    def _text_file(self, file: io.TextIOWrapper) -> Any:
        if not _is_read_only(file.buffer):
            return NotImplemented
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline_of(file)}
        return _open_text, (self._files.add_open(file.fileno()), options, file.tell())

    def _zip_file(self, archive: Any) -> Any:
        if archive.mode != "r" or not _is_read_only(archive.fp):
            return NotImplemented
        encoding = getattr(archive, "metadata_encoding", None)
        options = {"metadata_encoding": encoding} if encoding else {}
        return _open_zip, (self._files.add_open(archive.fp.fileno()), options), {"pwd": archive.pwd}

    def _hdf5_object(self, item: Any) -> Any:
        """Reduces an HDF5 file, group or dataset. Those of one file share one handle again."""
        # A closed object is false. "sec2" is HDF5's default driver, which reads one ordinary file.
        if not item or (file := item.file).mode != "r" or file.driver != "sec2":
            return NotImplemented
        if file.id.fileno not in self._hdf5_files:
            access = file.id.get_access_plist()
            # These are the settings of the file's chunk cache, under h5py's names for them.
            options = dict(zip(["rdcc_nslots", "rdcc_nbytes", "rdcc_w0"], access.get_cache()[1:]))
            if hasattr(access, "get_file_locking"):
                locks, is_lenient = access.get_file_locking()
                options["locking"] = "best-effort" if locks and is_lenient else bool(locks)
                options["page_buf_size"] = access.get_page_buffer_size()[0] or None
            path = self._files.add_open(file.id.get_vfd_handle())
            self._hdf5_files[file.id.fileno] = Call(_open_hdf5, path, file.swmr_mode, options)
        name = None if type(item) is type(file) else item.name
        return _hdf5_part, (self._hdf5_files[file.id.fileno], name)

    def _lmdb_environment(self, environment: Any) -> Any:
        """Reduces a read-only LMDB environment to its data file and the options to open it."""
        flags = environment.flags()
        if not flags["readonly"]:
            return NotImplemented
        self._environments.append(environment)
        path = os.path.realpath(environment.path())
        data = os.path.join(path, "data.mdb") if flags["subdir"] else path
        opened = [n for n in open_descriptors() if _is_open_on(n, data)]
        # The data file has been replaced since the environment was opened.
        if not opened:
            return NotImplemented
        options = {name: flags[name] for name in _LMDB_FLAGS}
        options.update(max_readers=environment.max_readers(), max_dbs=_LMDB_DATABASES)
        return _open_lmdb, (path, data, self._files.add_open(opened[0]), options)

    def _lmdb_transaction(self, transaction: Any) -> Any:
        """Reduces a transaction to a new one, if a new one sees the same data.

        A transaction has no attribute for its environment, but its C struct holds that object's
        address. So the struct is searched for the address of each environment that came earlier in
        the pickle. The data counts as the same if the transaction's id, its statistics and its
        first record are.
        """

        def summary(reading: Any) -> Any:
            return reading.id(), reading.stat(), next(iter(reading.cursor()), None)

        words = type(transaction).__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
        held = list((ctypes.c_size_t * words).from_address(id(transaction)))
        for environment in (one for one in self._environments if id(one) in held):
            with environment.begin() as fresh:
                if summary(fresh) == summary(transaction):
                    # Only the type of a key shows whether the transaction was begun with
                    # buffers=True.
                    gives_buffers = isinstance((summary(transaction)[2] or [b""])[0], memoryview)
                    return operator.methodcaller("begin", buffers=gives_buffers), (environment,)
        return NotImplemented


def open_descriptors() -> list[int]:
    """Lists this process's file descriptors.

    One of them served to read this list and is closed again, so using it raises OSError.
    """
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _is_read_only(file: Any) -> bool:
    """Whether it reads a regular file directly, unlike a decompressor, and can't write to it."""
    if type(getattr(file, "raw", file)) is not io.FileIO or file.closed:
        return False
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not file.writable()


def _is_open_on(descriptor: int, path: str) -> bool:
    return os.path.realpath(f"/proc/self/fd/{descriptor}") == os.path.realpath(path)


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """Finds the `newline` that open() was given, which no attribute has. csv readers need it."""
    held = gc.get_referents(file)
    # Only newline=None and newline="" have such a decoder, and only the first translates line ends.
    # Any other value is among the strings that the file holds.
    if decoder := next((one for one in held if type(one) is io.IncrementalNewlineDecoder), None):
        state = decoder.getstate()
        decoder.reset()
        is_translated = "\r" not in decoder.decode("\r\n".encode(file.encoding), True)
        decoder.setstate(state)
        return None if is_translated else ""
    return next(one for one in held if type(one) is str and one in _LINE_ENDS)


def _open_binary(path: str, buffering: int, position: int) -> Any:
    file = open(path, "rb", buffering)  # noqa: SIM115
    file.seek(position)
    return file


def _open_text(path: str, options: dict[str, Any], position: int) -> Any:
    file = open(path, **options)  # noqa: SIM115
    file.seek(position)
    return file


def _open_zip(path: str, options: dict[str, Any]) -> zipfile.ZipFile:
    return zipfile.ZipFile(path, **options)


def _open_hdf5(path: str, swmr: bool, options: dict[str, Any]) -> Any:
    import h5py

    if path.startswith("/proc/"):  # A copy in memory, whose name HDF5 can't resolve.
        return h5py.File(open(path, "rb"), "r", **options)
    return h5py.File(path, "r", swmr=swmr, **options)


def _hdf5_part(file: Any, name: str | None) -> Any:
    return file if name is None else file[name]


def _open_lmdb(path: str, data: str, located: str, options: dict[str, Any]) -> Any:
    """Opens the environment at `path`, or else the copy of its `data` file that is at `located`."""
    import lmdb

    if located == data:
        return lmdb.Environment(path, subdir=path != data, **options)
    return lmdb.Environment(located, subdir=False, **options | {"lock": False})
