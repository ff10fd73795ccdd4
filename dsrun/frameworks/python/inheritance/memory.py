"""Pickles arrays and tensors so that mapped files stay mapped, and viewed memory travels once.

`MemoryReducer` runs where the pickle is made: in the trainer (the user's training process) or in a
fork of it. The functions that it names run as the pickle is loaded in a runner, the service's
process that runs the user's dataset. Shared memory, such as a multiprocessing.Value, travels as a
copy, which the runner brings up to date with `write_shared` when a later pass over the dataset
begins.

A *mapping* is a range of this process's memory that /proc/self/maps lists with a path. A `Call` is
an object that is unpickled as the result of a function call, made once however often the pickle
holds it.
"""

from __future__ import annotations

import bisect
import collections
import ctypes
import functools
import mmap
import multiprocessing.sharedctypes
import os
import pickle
import re
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import rebuilding
from dsrun.frameworks.python.inheritance.files import Files
from dsrun.frameworks.python.inheritance.rebuilding import Call
from dsrun.net import blobs
from dsrun.net.payload import Region
from dsrun.net.shared_memory import NAME_PREFIX

# Views are sent as copies until those add up to this share of their base. A small part of a large
# array then stays small, and many or overlapping parts cost little more than the array.
_COPIED_SHARE = 0.25
# The trainer checks all shared memory for changes at each training step, so there may not be much.
_MOST_SHARED_BYTES = 16 << 20
_SHARED_CTYPES = multiprocessing.sharedctypes.SynchronizedBase

_MAPS_LINE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (....) ([0-9a-f]+) \S+ (\d+) +(/.*)$", re.M)
# Matches the mappings of shared libraries and of dsrun's own memory, which hold no dataset.
_NOT_USER_DATA = re.compile(rf"\.so(\.|$)|^/memfd:{NAME_PREFIX}")


class TooMuchSharedError(PipelineError):
    """A dataset holds too much shared memory to send, so only forks of the trainer can load it."""


class MemoryReducer:
    """Reduces the arrays, tensors and buffers in one pickle, and adds mapped files to `files`.

    Each reducer returns what `__reduce__` would, or NotImplemented to leave the object to pickle.
    """

    def __init__(self, files: Files) -> None:
        self.shared: list[Any] = []  # What lies in shared memory, and travels as a copy.
        self.regions: list[Region] = []  # Where each of those lies.
        self._files = files
        self._mappings = Mappings()
        # Each range of memory that several arrays or tensors may look into: the call that rebuilds
        # it in a runner, and an object that keeps it alive here.
        self._blocks: dict[tuple[str, int, int], tuple[Call, Any]] = {}
        # How much of each base array has been met so far, by the base's id.
        self._view_bytes: collections.Counter[int] = collections.Counter()

    def reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        """The reducer for objects of this class, or None if it is none of those handled here."""
        if kind.__module__ == "multiprocessing.shared_memory":
            return _refuse_segment
        if issubclass(kind, _SHARED_CTYPES):
            return self._synchronized
        if issubclass(kind, getattr(sys.modules.get("pyarrow"), "Buffer", ())):
            return self._arrow_buffer
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        arrays = {np.ndarray: self._array, np.memmap: self._array, tensor: self._torch_tensor}
        buffers: dict[Any, Any] = {mmap.mmap: self._raw_map, memoryview: _as_array}
        return arrays.get(kind) or buffers.get(kind)

    def _note_shared(self, owner: Any, address: int, size: int) -> None:
        """Records that `owner` lies in this range of shared memory, or raises if that is too much.

        `owner` is None for an array that is not contiguous, whose copy can't be brought up to date.
        """
        if size + sum(region.size for region in self.regions) > _MOST_SHARED_BYTES:
            raise TooMuchSharedError(
                f"It holds over {_MOST_SHARED_BYTES >> 20} MB of shared memory, which is too much "
                "to watch for writes. Data that nobody writes to needs no share_memory_()."
            )
        self.shared.append(owner)
        self.regions.append(Region.at(address, size))

    def _synchronized(self, value: Any) -> Any:
        """Reduces a multiprocessing.Value or Array to a private copy."""
        raw = value.get_obj()
        self._note_shared(value, ctypes.addressof(raw), ctypes.sizeof(raw))
        item, length = (raw._type_, len(raw)) if hasattr(raw, "_length_") else (type(raw), None)
        return _rebuild_synchronized, (item, length, bytes(raw))

    def _array(self, array: np.ndarray) -> Any:
        """Reduces a view of a mapped file or of a larger array to its place in that memory.

        Any other array is left to pickle, which copies it. So is a view of shared memory, which is
        noted.
        """
        if array.base is None:
            # This array travels whole, so later views of it can refer to it at no cost.
            self._view_bytes[id(array)] += array.nbytes
            return NotImplemented
        if array.dtype.hasobject or not array.size:
            return NotImplemented
        address, low, high = _bounds(array)
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        if mapping := self._mappings.at(low, high - low):
            if block := self._mapped_file(mapping, array):
                names = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"}
                return _rebuild_view, (type(array), block, address - mapping.start, layout, names)
            if mapping.is_shared and mapping.is_writable:
                self._note_shared(array if array.flags.c_contiguous else None, low, high - low)
        elif (base := _base_array(array)) is not None:
            self._view_bytes[id(base)] += array.nbytes
            if self._view_bytes[id(base)] > _COPIED_SHARE * base.nbytes:
                return _rebuild_view, (np.ndarray, base, address - _bounds(base)[0], layout, {})
        return NotImplemented

    def _torch_tensor(self, tensor: Any) -> Any:
        """Reduces a tensor to a view of its storage, which torch would write once for each view."""
        if not (is_plain(tensor) and tensor.numel()) or tensor.is_conj() or tensor.is_neg():
            return NotImplemented
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        key, mapping = ("storage", address, size), self._mappings.at(address, size)
        if key not in self._blocks:
            if mapping and (block := self._mapped_file(mapping, tensor)):
                call = Call(_storage_in, block, address - mapping.start, size)
            else:
                raw: Any = (ctypes.c_ubyte * size).from_address(address)
                # This keeps the storage alive for as long as its bytes are referred to.
                raw.owner = storage
                call = Call(_storage_of, pickle.PickleBuffer(raw))
                if mapping and mapping.is_shared and mapping.is_writable:
                    self._note_shared(tensor, address, size)
            self._blocks[key] = call, tensor
        layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _rebuild_tensor, (self._blocks[key][0], *layout)

    def _arrow_buffer(self, buffer: Any) -> Any:
        """Reduces an Arrow buffer so that its memory travels once.

        Each slice of an Arrow array has a buffer object of its own for the same memory, which
        pickle would write again for each.
        """
        if not (buffer.is_cpu and buffer.size):
            return NotImplemented
        if (key := ("arrow", buffer.address, buffer.size)) not in self._blocks:
            call = Call(sys.modules["pyarrow"].py_buffer, np.frombuffer(buffer, np.uint8))
            self._blocks[key] = call, buffer
        return rebuilding.first, (self._blocks[key][0],)

    def _raw_map(self, raw: mmap.mmap) -> Any:
        """Reduces an mmap object to the same range of its file, at the same position."""
        if raw.closed:
            return NotImplemented
        address = _bounds(np.frombuffer(raw, np.uint8))[0]
        mapping = self._mappings.at(address, len(raw))
        if not (mapping and self._mappings.equals_its_file(mapping)):
            return NotImplemented
        offset = mapping.offset + address - mapping.start
        exact = mapping._replace(start=address, end=address + len(raw), offset=offset)
        return _seek, (self._mapped_file(exact, raw), raw.tell())

    def _mapped_file(self, mapping: Mapping, owner: Any) -> Call | None:
        """The call that maps the same file in a runner, or None if the memory differs from it."""
        key = "file", mapping.start, mapping.end
        if key not in self._blocks and self._mappings.equals_its_file(mapping):
            # With its addresses in it, the pickle would change whenever the file is mapped anew.
            sent = mapping._replace(start=0, end=mapping.end - mapping.start)
            span = mapping.path, os.stat(mapping.path), mapping.offset, mapping.size
            # The owner keeps the memory mapped for as long as it may be asked for.
            path = self._files.add_range(*span, lambda: (owner, mapping.read())[1])
            self._blocks[key] = Call(_map_again, sent, path), owner
        return self._blocks[key][0] if key in self._blocks else None


def _as_array(view: memoryview) -> Any:
    """Reduces a memoryview by way of an array, so that a view of a mapped file stays one."""
    return memoryview, (np.asarray(view),)


def _refuse_segment(_: Any) -> Any:
    """Refuses to pickle a multiprocessing.shared_memory segment, and says why."""
    raise TypeError("a process that attaches to it removes it at its end")


def is_plain(tensor: Any) -> bool:
    """Whether a torch tensor is no more than values in this process's memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or vars(tensor)
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not special


def write_shared(shared: Sequence[Any], contents: Sequence[bytes]) -> None:
    """Overwrites a runner's copies of shared memory with the trainer's current `contents`.

    Both are in the order of `MemoryReducer.shared`. An empty content leaves its copy as it is.
    """
    for copy, content in zip(shared, contents):
        if content:
            _bytes_of(copy)[:] = np.frombuffer(content, np.uint8)


def name_of_shared(shared: Sequence[Any]) -> str:
    """A digest of a runner's copies of shared memory, which shows whether they were written to."""
    return blobs.name_of(_bytes_of(copy) for copy in shared if copy is not None)


def _bytes_of(copy: Any) -> np.ndarray:
    """The memory of an array, a tensor or a multiprocessing.Value, as a writable byte array."""
    if copy is None:
        raise PipelineError("A strided view of shared memory has changed, and can't follow that.")
    if isinstance(copy, np.ndarray):
        return copy.reshape(-1).view(np.uint8)
    if isinstance(copy, _SHARED_CTYPES):
        return np.frombuffer(copy.get_obj(), np.uint8)
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(copy.untyped_storage()).numpy()


def _bounds(array: np.ndarray) -> tuple[int, int, int]:
    """Three addresses: of its first element, of its lowest byte, and just past its highest."""
    address = array.ctypes.data
    spans = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return address, address + low, address + high + array.itemsize


def _base_array(array: np.ndarray) -> np.ndarray | None:
    """The contiguous array that holds a view's memory, or None if there is no plain one.

    It need not be the view's own base, since as_strided puts another object between them.
    """
    base, holder = None, array.base
    while holder is not None:
        base = holder if isinstance(holder, np.ndarray) else base
        holder = getattr(holder, "base", None)
    is_plain_memory = type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject
    return base if is_plain_memory else None


def _rebuild_view(kind: Any, memory: Any, offset: int, layout: Any, attributes: Any) -> np.ndarray:
    """Makes an array of class `kind` that looks into `memory`. A memmap gets the `attributes`."""
    shape, dtype, strides, is_writable = layout
    array = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    array.flags.writeable &= is_writable
    if kind is np.memmap:
        vars(array).update(attributes, _mmap=memory)
    return array


def _storage_in(memory: Any, offset: int, size: int) -> Any:
    """A torch storage that uses a range of `memory` without copying it."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it is read-only, as it was in the trainer.
        flat = torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=size)
    return flat.untyped_storage()


def _storage_of(content: bytearray | memoryview) -> Any:
    """Makes a torch storage from its pickled bytes.

    A small one is copied, because the dataset may resize it. A large one arrives as a memoryview of
    memory that the host's runners share, and stays there.
    """
    storage = _storage_in(content, 0, len(content))
    return storage if isinstance(content, memoryview) else storage.clone()


def _rebuild_tensor(storage: Any, dtype: Any, *layout: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def _seek(memory: mmap.mmap, position: int) -> mmap.mmap:
    memory.seek(position)
    return memory


def _rebuild_synchronized(item: Any, length: int | None, content: bytes) -> Any:
    """Makes a private multiprocessing.Value, or with a `length` an Array, of the C type `item`."""
    raw = (item if length is None else item * length).from_buffer_copy(content)
    # A lock of multiprocessing's could leave a semaphore behind when the runner is killed.
    lock: Any = threading.RLock()
    return multiprocessing.sharedctypes.synchronized(raw, lock)


class Mapping(NamedTuple):
    """One range of this process's mapped memory: a line of /proc/self/maps.

    `file_size` is None where no path leads to the memory.
    """

    start: int
    end: int
    is_writable: bool
    is_shared: bool
    offset: int
    path: str
    file_size: int | None
    inode: int

    @property
    def size(self) -> int:
        """Its bytes, without the rest of the last page, which is past the file's end."""
        return min(self.end - self.start, (self.file_size or 0) - self.offset)

    def read(self) -> Any:
        return (ctypes.c_ubyte * self.size).from_address(self.start)


class Mappings:
    """The process's mapped files and shared memory, as they are when first asked for."""

    def __init__(self) -> None:
        # The result of `written_by_start`, which is read when it is first needed.
        self._changed: dict[int, bool] = {}

    @functools.cached_property
    def _all(self) -> list[Mapping]:
        found: list[Mapping] = []
        lines = _MAPS_LINE.findall(Path("/proc/self/maps").read_bytes())
        for start, end, rights, offset, inode, name in lines:
            if not _NOT_USER_DATA.search(path := os.fsdecode(name)):
                size = os.path.getsize(path) if os.path.isfile(path) else None
                span, flags = (int(start, 16), int(end, 16)), (b"w" in rights, b"s" in rights)
                found.append(Mapping(*span, *flags, int(offset, 16), path, size, int(inode)))
        return found

    def shared_memory(self) -> list[Mapping]:
        """The writable memory that other processes share, other than files on disk and locks."""
        shared = [one for one in self._all if one.is_shared and one.is_writable]
        in_memory = [one for one in shared if one.file_size is None or "/shm/" in one.path]
        return [one for one in in_memory if "/shm/sem." not in one.path]

    def at(self, address: int, size: int) -> Mapping | None:
        """The mapping that holds all of this range, if there is one."""
        index = bisect.bisect(self._all, (address + 1,)) - 1
        return self._all[index] if index >= 0 and address + size <= self._all[index].end else None

    def equals_its_file(self, mapping: Mapping) -> bool:
        """Whether the memory has its file's content. A private mapping that was written has not."""
        if mapping.file_size is None or mapping.is_shared or not mapping.is_writable:
            # Only a private, writable mapping can differ from its file.
            return mapping.file_size is not None
        self._changed = self._changed or written_by_start()
        return not self._changed.get(mapping.start, True)


def written_by_start() -> dict[int, bool]:
    """For each mapping's start address, whether it has pages that a write has made private."""
    details = Path("/proc/self/smaps").read_bytes()
    pairs = re.findall(rb"^([0-9a-f]+)-.*?^Anonymous: +(\d+)", details, re.M | re.S)
    return {int(start, 16): own != b"0" for start, own in pairs}


def _map_again(mapping: Mapping, path: str) -> Any:
    """Maps the trainer's file in a runner, with the same access as far as this host allows.

    `path` differs from the mapping's own where this host only has a copy in memory.
    """
    writes = mapping.is_writable and mapping.is_shared
    if writes and path != mapping.path:
        raise FileNotFoundError(f"{mapping.path} is mapped for writing, and this host lacks it")
    rest = mmap.ACCESS_COPY if mapping.is_writable else mmap.ACCESS_READ
    access = mmap.ACCESS_WRITE if writes and os.access(path, os.W_OK) else rest
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
        return mmap.mmap(file.fileno(), mapping.size, access=access, offset=mapping.offset)
