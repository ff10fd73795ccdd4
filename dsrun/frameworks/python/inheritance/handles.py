"""Pickles read-only handles as the way to open them again: files, ZIP, HDF5 and LMDB."""

from __future__ import annotations

import functools
import io
import operator
import os
import sys
import weakref
import zipfile
from pathlib import Path
from typing import Any

from dsrun.net import payload
from dsrun.net.payload import File

_LMDB_FLAGS = "subdir", "readonly", "lock", "readahead", "meminit"
_LMDB_DATABASES = 128  # The number with which an environment was opened can't be read.

_environments: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class HandleReducer:
    """For one pickle. It adds the text files to `files`."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._environments: list[Any] = []
        self._reducers: dict[type, Any] = {
            io.FileIO: _binary_file,
            io.BufferedReader: _binary_file,
            io.TextIOWrapper: self._text_file,
            zipfile.ZipFile: _zip_file,
        }
        if h5py := sys.modules.get("h5py"):
            self._reducers |= dict.fromkeys([h5py.File, h5py.Group, h5py.Dataset], _hdf5_object)
        if lmdb := sys.modules.get("lmdb"):
            self._reducers[lmdb.Transaction] = self._lmdb_transaction
            self._reducers[lmdb.Environment] = self._lmdb_environment

    def reduce(self, obj: Any) -> Any:
        reducer = self._reducers.get(type(obj))
        return reducer(obj) if reducer else NotImplemented

    def _text_file(self, file: io.TextIOWrapper) -> Any:
        if not (path := _read_only_path(file.buffer)):
            return NotImplemented
        self._files.append(File(path, functools.partial(_content, file, path)))
        return _open_text, (path, len(self._files) - 1, file.encoding, file.errors, file.tell())

    def _lmdb_environment(self, environment: Any) -> Any:
        flags = environment.flags()
        if not flags["readonly"]:
            return NotImplemented
        self._environments.append(environment)
        options = {name: flags[name] for name in _LMDB_FLAGS}
        options.update(max_readers=environment.max_readers(), max_dbs=_LMDB_DATABASES)
        return _open_lmdb, (os.path.abspath(environment.path()), options)

    def _lmdb_transaction(self, transaction: Any) -> Any:
        """It does not tell its environment, so that must have been met, and look the same."""

        def look(reading: Any) -> Any:
            return reading.id(), reading.stat(), next(iter(reading.cursor()), None)

        for environment in reversed(self._environments):
            with environment.begin() as twin:
                if look(twin) == look(transaction):
                    gives_buffers = isinstance((look(transaction)[2] or [b""])[0], memoryview)
                    return operator.methodcaller("begin", buffers=gives_buffers), (environment,)
        return NotImplemented


def _read_only_path(file: Any) -> str | None:
    if type(getattr(file, "raw", file)) is not io.FileIO:  # Such as a compressed file.
        return None
    try:
        path = os.readlink(f"/proc/self/fd/{file.fileno()}")
        return path if os.path.isfile(path) and not file.writable() else None
    except (OSError, ValueError):  # It is closed, or no file.
        return None


def _content(file: Any, path: str) -> bytes:
    """Through the open file, which may have been moved since."""
    return Path(path if file.closed else f"/proc/self/fd/{file.fileno()}").read_bytes()


def _binary_file(file: Any) -> Any:
    if not (path := _read_only_path(file)):
        return NotImplemented
    return _open_binary, (path, -1 if type(file) is io.BufferedReader else 0, file.tell())


def _open_binary(path: str, buffering: int, position: int) -> Any:
    file = open(path, "rb", buffering)  # noqa: SIM115
    file.seek(position)
    return file


def _open_text(path: str, number: int, encoding: str, errors: str, position: int) -> Any:
    binary = (
        _open_binary(path, -1, 0)
        if os.path.isfile(path)
        else io.BytesIO(payload.fetch_file.get()(number))
    )
    file = io.TextIOWrapper(binary, encoding, errors)
    file.seek(position)
    return file


def _zip_file(archive: zipfile.ZipFile) -> Any:
    path = archive.mode == "r" and archive.fp and _read_only_path(archive.fp)
    return (zipfile.ZipFile, (path,), {"pwd": archive.pwd}) if path else NotImplemented


def _hdf5_object(item: Any) -> Any:
    if not item or item.file.mode != "r" or not os.path.isfile(item.file.filename):
        return NotImplemented
    name = None if type(item) is type(item.file) else item.name
    return _open_hdf5, (os.path.abspath(item.file.filename), item.file.swmr_mode, name)


def _open_hdf5(path: str, swmr: bool, name: str | None) -> Any:
    import h5py

    file = h5py.File(path, "r", swmr=swmr)
    return file if name is None else file[name]


def _open_lmdb(path: str, options: dict[str, Any]) -> Any:
    import lmdb

    return _opened_once(lmdb.Environment, path, **options)


def open_lmdb_once() -> None:
    """LMDB refuses a second opening in one process, and a runner may hold two passes' datasets."""
    lmdb: Any = sys.modules["lmdb"]
    lmdb.open = functools.partial(_opened_once, lmdb.Environment)


def _opened_once(opener: Any, path: Any, *arguments: Any, **options: Any) -> Any:
    key = os.path.realpath(os.fsdecode(path))
    if (known := _environments.get(key)) is not None:
        try:
            known.path()
            return known
        except sys.modules["lmdb"].Error:  # It has been closed.
            pass
    _environments[key] = environment = opener(path, *arguments, **options)
    return environment
