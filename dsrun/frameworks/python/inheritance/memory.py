"""Pickles arrays and tables so that mapped files stay mapped, and viewed memory travels once."""

from __future__ import annotations

import collections
import ctypes
import mmap
import multiprocessing.sharedctypes
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import rebuilding
from dsrun.frameworks.python.inheritance.files import Files
from dsrun.frameworks.python.inheritance.mappings import Mapping, Mappings, mapped_again
from dsrun.frameworks.python.inheritance.rebuilding import Call
from dsrun.net import blobs
from dsrun.net.payload import Region

# Views are sent as copies until those add up to this share of their base. A small part of a large
# array then stays small, and many or overlapping parts cost little more than the array.
_COPIED_SHARE = 0.25
_MOST_SHARED_BYTES = 16 << 20  # The trainer looks at all of it at each step.
_SHARED_CTYPES = multiprocessing.sharedctypes.SynchronizedBase


class TooMuchSharedError(PipelineError):
    """Only forks of the trainer can load such a dataset."""


class MemoryReducer:
    """For one pickle. It adds the mapped files to `files`."""

    def __init__(self, files: Files) -> None:
        self.shared: list[Any] = []  # What lies in shared memory, and travels as a copy.
        self.regions: list[Region] = []  # Where each of those lies.
        self._files = files
        self._mappings = Mappings()
        # Memory that several arrays or tensors may look into, each with one that keeps it alive.
        self._blocks: dict[tuple[str, int, int], tuple[Call, Any]] = {}
        self._sent: collections.Counter[int] = collections.Counter()  # Bytes, by the base's id.

    def reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        if kind.__module__ == "multiprocessing.shared_memory":
            return _refuse_segment
        if issubclass(kind, _SHARED_CTYPES):
            return self._synchronized
        if issubclass(kind, getattr(sys.modules.get("pyarrow"), "Buffer", ())):
            return self._arrow_buffer
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        exact: dict[Any, Callable[[Any], Any]] = {np.ndarray: self._array, np.memmap: self._array}
        return (
            exact | {tensor: self._torch_tensor, mmap.mmap: self._raw_map, memoryview: _as_array}
        ).get(kind)

    def _share(self, owner: Any, address: int, size: int) -> None:
        if size + sum(region.size for region in self.regions) > _MOST_SHARED_BYTES:
            raise TooMuchSharedError(
                f"It holds over {_MOST_SHARED_BYTES >> 20} MB of shared memory, which is too much "
                "to watch for writes. Data that nobody writes to needs no share_memory_()."
            )
        self.shared.append(owner)
        self.regions.append(Region.at(address, size))

    def _synchronized(self, value: Any) -> Any:
        raw = value.get_obj()
        self._share(value, ctypes.addressof(raw), ctypes.sizeof(raw))
        item, length = (raw._type_, len(raw)) if hasattr(raw, "_length_") else (type(raw), None)
        return _synchronized, (item, length, bytes(raw))

    def _array(self, array: np.ndarray) -> Any:
        if array.base is None:
            self._sent[id(array)] += array.nbytes
            return NotImplemented
        if array.dtype.hasobject or not array.size:
            return NotImplemented
        address, low, high = _bounds(array)
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        if mapping := self._mappings.at(low, high - low):
            if block := self._mapped(mapping, array):
                names = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"}
                return _view, (type(array), block, address - mapping.start, *layout, names)
            if mapping.is_shared and mapping.is_writable:
                self._share(array if array.flags.c_contiguous else None, low, high - low)
        elif (base := _base(array)) is not None:
            self._sent[id(base)] += array.nbytes
            if self._sent[id(base)] > _COPIED_SHARE * base.nbytes:
                return _view, (np.ndarray, base, address - _bounds(base)[0], *layout, {})
        return NotImplemented

    def _torch_tensor(self, tensor: Any) -> Any:
        """torch's own way writes the whole storage again for each view of it."""
        if not (is_plain(tensor) and tensor.numel()) or tensor.is_conj() or tensor.is_neg():
            return NotImplemented
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        key, mapping = ("storage", address, size), self._mappings.at(address, size)
        if key not in self._blocks:
            if mapping and (block := self._mapped(mapping, tensor)):
                call = Call(_storage_in, block, address - mapping.start, size)
            else:
                raw: Any = (ctypes.c_ubyte * size).from_address(address)
                raw.owner = storage
                call = Call(_storage_of, pickle.PickleBuffer(raw))
                if mapping and mapping.is_shared and mapping.is_writable:
                    self._share(tensor, address, size)
            self._blocks[key] = call, tensor
        layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor, (self._blocks[key][0], *layout)

    def _arrow_buffer(self, buffer: Any) -> Any:
        """Each slice of a table has objects of its own for the same memory."""
        if not (buffer.is_cpu and buffer.size):
            return NotImplemented
        if (key := ("arrow", buffer.address, buffer.size)) not in self._blocks:
            call = Call(sys.modules["pyarrow"].py_buffer, np.frombuffer(buffer, np.uint8))
            self._blocks[key] = call, buffer
        return rebuilding.first, (self._blocks[key][0],)

    def _raw_map(self, raw: mmap.mmap) -> Any:
        if raw.closed:
            return NotImplemented
        address = _bounds(np.frombuffer(raw, np.uint8))[0]
        mapping = self._mappings.at(address, len(raw))
        if not (mapping and self._mappings.equals_its_file(mapping)):
            return NotImplemented
        offset = mapping.offset + address - mapping.start
        exact = mapping._replace(start=address, end=address + len(raw), offset=offset)
        return _as_mmap, (self._mapped(exact, raw), raw.tell())

    def _mapped(self, mapping: Mapping, owner: Any) -> Call | None:
        key = "file", mapping.start, mapping.end
        if key not in self._blocks and self._mappings.equals_its_file(mapping):
            # With its addresses in it, the pickle would change whenever the file is mapped anew.
            sent = mapping._replace(start=0, end=mapping.end - mapping.start)
            span = mapping.path, os.stat(mapping.path), mapping.offset, mapping.size
            # The owner keeps the memory mapped for as long as it may be asked for.
            path = self._files.part(*span, lambda: (owner, mapping.read())[1])
            self._blocks[key] = Call(mapped_again, sent, path), owner
        return self._blocks[key][0] if key in self._blocks else None


def _as_array(view: memoryview) -> Any:
    """So that a view of a mapped file stays one."""
    return memoryview, (np.asarray(view),)


def _refuse_segment(_: Any) -> Any:
    raise TypeError("a process that attaches to it removes it at its end")


def is_plain(tensor: Any) -> bool:
    """Whether a torch tensor is no more than values in this process's memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or vars(tensor)
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not special


def write_shared(shared: Sequence[Any], contents: Sequence[bytes]) -> None:
    """Gives the copies of `MemoryReducer.shared` what the trainer's hold now."""
    for copy, content in zip(shared, contents):
        if content:
            _bytes_of(copy)[:] = np.frombuffer(content, np.uint8)


def name_of_shared(shared: Sequence[Any]) -> str:
    return blobs.name_of(_bytes_of(copy) for copy in shared if copy is not None)


def _bytes_of(copy: Any) -> np.ndarray:
    if copy is None:
        raise PipelineError("A strided view of shared memory has changed, and can't follow that.")
    if isinstance(copy, np.ndarray):
        return copy.reshape(-1).view(np.uint8)
    if isinstance(copy, _SHARED_CTYPES):
        return np.frombuffer(copy.get_obj(), np.uint8)
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(copy.untyped_storage()).numpy()


def _bounds(array: np.ndarray) -> tuple[int, int, int]:
    """The address of its first element, its lowest, and that after its highest."""
    address = array.ctypes.data
    spans = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return address, address + low, address + high + array.itemsize


def _base(array: np.ndarray) -> np.ndarray | None:
    """The array that holds a view's memory. as_strided puts another object between them."""
    base, holder = None, array.base
    while holder is not None:
        base = holder if isinstance(holder, np.ndarray) else base
        holder = getattr(holder, "base", None)
    is_plain_memory = type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject
    return base if is_plain_memory else None


def _view(
    kind: Any,
    memory: Any,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    strides: tuple[int, ...],
    is_writable: bool,
    attributes: dict[str, Any],
) -> np.ndarray:
    array = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    array.flags.writeable &= is_writable
    if kind is np.memmap:
        vars(array).update(attributes, _mmap=memory)
    return array


def _storage_in(memory: Any, offset: int, size: int) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it is read-only, as it was in the trainer.
        flat = torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=size)
    return flat.untyped_storage()


def _storage_of(content: bytearray | memoryview) -> Any:
    """A small one is copied, because the dataset may resize it. A large one lies in a blob."""
    storage = _storage_in(content, 0, len(content))
    return storage if isinstance(content, memoryview) else storage.clone()


def _tensor(storage: Any, dtype: Any, *layout: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def _as_mmap(memory: mmap.mmap, position: int) -> mmap.mmap:
    memory.seek(position)
    return memory


def _synchronized(item: Any, length: int | None, content: bytes) -> Any:
    raw = (item if length is None else item * length).from_buffer_copy(content)
    # A lock of multiprocessing's could leave a semaphore behind when the runner is killed.
    lock: Any = threading.RLock()
    return multiprocessing.sharedctypes.synchronized(raw, lock)
