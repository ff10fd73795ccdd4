"""Pickles arrays and tensors so that mapped files stay mapped, and viewed memory travels once."""

from __future__ import annotations

import collections
import ctypes
import mmap
import multiprocessing.sharedctypes
import pickle
import sys
import threading
import warnings
from typing import Any

import numpy as np

from dsrun.frameworks.python.inheritance.mappings import Mapping, Mappings, mapped_again
from dsrun.net.payload import File

# Views are sent as copies until those add up to this share of their base. A small part of a large
# array then stays small, and many or overlapping parts cost little more than the array.
_COPIED_SHARE = 0.25
_SHARED_CTYPES = multiprocessing.sharedctypes.SynchronizedBase


class _Block:
    """Memory that several arrays or tensors may look into. pickle writes it once."""

    def __init__(self, reduction: Any, owner: Any) -> None:
        self._reduction, self._owner = reduction, owner

    def __reduce__(self) -> Any:
        return self._reduction


class MemoryReducer:
    """For one pickle. It adds the mapped files to `files`."""

    def __init__(self, files: list[File]) -> None:
        self.shared: list[Any] = []  # What lies in shared memory, and travels as a copy.
        self._files = files
        self._mappings = Mappings()
        self._blocks: dict[tuple[str, int, int], _Block] = {}
        self._sent: collections.Counter[int] = collections.Counter()  # Bytes, by the base's id.
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(obj)
        if kind is self._tensor:
            return self._torch_tensor(obj)
        if kind is mmap.mmap and not obj.closed:
            return self._raw_map(obj)
        if issubclass(kind, _SHARED_CTYPES):
            self.shared.append(obj)
            raw = obj.get_obj()
            item, length = (raw._type_, len(raw)) if hasattr(raw, "_length_") else (type(raw), None)
            return _synchronized, (item, length, bytes(raw))
        return NotImplemented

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
            if mapping.is_shared:
                self.shared.append(array)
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
            reduction: Any
            if mapping and (block := self._mapped(mapping, tensor)):
                reduction = _storage_in, (block, address - mapping.start, size)
            else:
                raw: Any = (ctypes.c_ubyte * size).from_address(address)
                # It may be read long after now, and resize_() frees a storage's memory.
                raw.is_in_place = lambda: (storage.data_ptr(), storage.nbytes()) == (address, size)
                reduction = _storage_of, (pickle.PickleBuffer(raw),)
                if mapping and mapping.is_shared:
                    self.shared.append(tensor)
            self._blocks[key] = _Block(reduction, tensor)
        layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor, (self._blocks[key], *layout)

    def _raw_map(self, raw: mmap.mmap) -> Any:
        address = _bounds(np.frombuffer(raw, np.uint8))[0]
        mapping = self._mappings.at(address, len(raw))
        if not (mapping and self._mappings.equals_its_file(mapping)):
            return NotImplemented
        offset = mapping.offset + address - mapping.start
        exact = mapping._replace(start=address, end=address + len(raw), offset=offset)
        return _as_mmap, (self._mapped(exact, raw), raw.tell())

    def _mapped(self, mapping: Mapping, owner: Any) -> _Block | None:
        key = "file", mapping.start, mapping.end
        if key not in self._blocks and self._mappings.equals_its_file(mapping):
            # With its addresses in it, the pickle would change whenever the file is mapped anew.
            sent = mapping._replace(start=0, end=mapping.end - mapping.start)
            self._blocks[key] = _Block((mapped_again, (sent, len(self._files))), owner)
            # The owner keeps the memory mapped for as long as it may be asked for.
            self._files.append(File(mapping.path, lambda: (owner, mapping.read())[1]))
        return self._blocks.get(key)


def is_plain(tensor: Any) -> bool:
    """Whether a torch tensor is no more than values in this process's memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or vars(tensor)
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not special


def as_array(shared: Any) -> np.ndarray:
    """The memory of one of `MemoryReducer.shared`, or of its copy."""
    if isinstance(shared, np.ndarray):
        return shared
    if isinstance(shared, _SHARED_CTYPES):
        return np.frombuffer(shared.get_obj(), np.uint8)
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(shared.untyped_storage()).numpy()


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
        vars(array).update(attributes, _mmap=memory if isinstance(memory, mmap.mmap) else None)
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


def _as_mmap(memory: Any, position: int) -> mmap.mmap:
    if not isinstance(memory, mmap.mmap):
        content, memory = memory, mmap.mmap(-1, len(memory))
        memory[:] = content
    memory.seek(position)
    return memory


def _synchronized(item: Any, length: int | None, content: bytes) -> Any:
    raw = (item if length is None else item * length).from_buffer_copy(content)
    # A lock of multiprocessing's could leave a semaphore behind when the runner is killed.
    lock: Any = threading.RLock()
    return multiprocessing.sharedctypes.synchronized(raw, lock)
