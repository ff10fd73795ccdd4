"""Pickles read-only handles as the way to open them again: files, ZIP, HDF5 and LMDB."""

from __future__ import annotations

import ctypes
import gc
import io
import operator
import os
import stat
import sys
import zipfile
from typing import Any

from dsrun.frameworks.python.inheritance.files import Files
from dsrun.frameworks.python.inheritance.rebuilding import Call

_LMDB_FLAGS = "readonly", "lock", "readahead", "meminit"
_LMDB_DATABASES = 128  # The number with which an environment was opened can't be read.
_LINE_ENDS = "\n", "\r", "\r\n"


class HandleReducer:
    """For one pickle. It adds to `files`."""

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
        if not _is_read_only(file):
            return NotImplemented
        buffering = sys.getsizeof(file) - sys.getsizeof(
            io.BufferedReader.__new__(io.BufferedReader)
        )
        path = self._files.opened(file.fileno())
        return _open_binary, (path, buffering if hasattr(file, "raw") else 0, file.tell())

    def _text_file(self, file: io.TextIOWrapper) -> Any:
        if not _is_read_only(file.buffer):
            return NotImplemented
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
        return _open_text, (self._files.opened(file.fileno()), options, file.tell())

    def _zip_file(self, archive: Any) -> Any:
        if archive.mode != "r" or not _is_read_only(archive.fp):
            return NotImplemented
        encoding = getattr(archive, "metadata_encoding", None)
        options = {"metadata_encoding": encoding} if encoding else {}
        return _open_zip, (self._files.opened(archive.fp.fileno()), options), {"pwd": archive.pwd}

    def _hdf5_object(self, item: Any) -> Any:
        if not item or (file := item.file).mode != "r" or file.driver != "sec2":
            return NotImplemented
        if file.id.fileno not in self._hdf5_files:
            access = file.id.get_access_plist()
            options = dict(zip(["rdcc_nslots", "rdcc_nbytes", "rdcc_w0"], access.get_cache()[1:]))
            if hasattr(access, "get_file_locking"):
                locks, is_lenient = access.get_file_locking()
                options["locking"] = "best-effort" if locks and is_lenient else bool(locks)
                options["page_buf_size"] = access.get_page_buffer_size()[0] or None
            path = self._files.opened(file.id.get_vfd_handle())
            self._hdf5_files[file.id.fileno] = Call(_open_hdf5, path, file.swmr_mode, options)
        name = None if type(item) is type(file) else item.name
        return _hdf5_part, (self._hdf5_files[file.id.fileno], name)

    def _lmdb_environment(self, environment: Any) -> Any:
        flags = environment.flags()
        if not flags["readonly"]:
            return NotImplemented
        self._environments.append(environment)
        path = os.path.realpath(environment.path())
        data = os.path.join(path, "data.mdb") if flags["subdir"] else path
        opened = [int(n) for n in os.listdir("/proc/self/fd") if _is_at(int(n), data)]
        if not opened:  # It has been replaced.
            return NotImplemented
        options = {name: flags[name] for name in _LMDB_FLAGS}
        options.update(max_readers=environment.max_readers(), max_dbs=_LMDB_DATABASES)
        return _open_lmdb, (path, data, self._files.opened(opened[0]), options)

    def _lmdb_transaction(self, transaction: Any) -> Any:
        """It does not tell its environment, but its memory has that one's address."""

        def look(reading: Any) -> Any:
            return reading.id(), reading.stat(), next(iter(reading.cursor()), None)

        words = type(transaction).__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
        held = list((ctypes.c_size_t * words).from_address(id(transaction)))
        for environment in (one for one in self._environments if id(one) in held):
            with environment.begin() as twin:
                if look(twin) == look(transaction):
                    gives_buffers = isinstance((look(transaction)[2] or [b""])[0], memoryview)
                    return operator.methodcaller("begin", buffers=gives_buffers), (environment,)
        return NotImplemented


def _is_read_only(file: Any) -> bool:
    if (
        type(getattr(file, "raw", file)) is not io.FileIO or file.closed
    ):  # Such as a compressed one.
        return False
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not file.writable()


def _is_at(descriptor: int, path: str) -> bool:
    return os.path.realpath(f"/proc/self/fd/{descriptor}") == os.path.realpath(path)


def _newline(file: io.TextIOWrapper) -> str | None:
    """The argument of open(), which no attribute has. csv readers need their ""."""
    held = gc.get_referents(file)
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
    import lmdb

    if located == data:
        return lmdb.Environment(path, subdir=path != data, **options)
    return lmdb.Environment(located, subdir=False, **options | {"lock": False})
