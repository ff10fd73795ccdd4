"""Receives large buffers into memory that is used again, since new pages cost more than the copy.

A pool cuts *blocks* from large memory files, its *arenas*. A block goes back to its pool when the
last array in it is freed, so users may keep or change any array. A sender on the same host is
offered blocks, and writes straight into them.
"""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from dsrun.net import codec, compression
from dsrun.net.arrays import aligned_bytes
from dsrun.net.channel import Channel
from dsrun.net.codec import Encoded
from dsrun.net.compression import LinkSpeed
from dsrun.net.messages.data import Layout
from dsrun.net.shared_memory import MemoryFile, Offer, map_privately

_LARGE_BYTES = 128 * 1024  # malloc itself reuses what is smaller.
_ARENA_BYTES = 1 << 30
_MOST_FREE, _MOST_FREE_BYTES = 64, 512 << 20
_MOST_MESSAGES_AHEAD = 4

# Gives the memory for a message's large buffer, by its number and size, or leaves that to the pool.
Allocate = Callable[[int, int], "np.ndarray | None"]

_arenas: weakref.WeakSet[_Arena] = weakref.WeakSet()  # Those that no forked process has.


def _before_fork() -> None:
    for arena in list(_arenas):
        arena.make_private()


os.register_at_fork(before=_before_fork)


class _Arena(MemoryFile):
    """A mapped memory file that blocks are cut from. It is freed with the last of them."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.used = 0
        self.is_reusable = True  # After a fork, the other process may be reading any of it.
        self.memory = mmap.mmap(self.descriptor, size)
        _arenas.add(self)

    def make_private(self) -> None:
        """Remaps it copy-on-write before a fork, and retires its blocks from further use.

        So a fork's change to a batch stays its own. What senders are still writing arrives.
        """
        _arenas.discard(self)
        self.is_reusable = False
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        map_privately(address, self.used or mmap.PAGESIZE, self.descriptor)


class _Block:
    """A part of an arena. Its pages go back to the kernel with it."""

    def __init__(self, arena: _Arena, size: int) -> None:
        self.arena, self.size = arena, size
        self.sender: object = None  # The last one, which has its pages mapped.
        self.offer = Offer(os.getpid(), arena.descriptor, arena.name, arena.used, size)
        arena.used += size

    def __del__(self, remove: int = mmap.MADV_REMOVE) -> None:
        with contextlib.suppress(OSError):
            if self.arena.is_reusable:
                self.arena.memory.madvise(remove, self.offer.offset, self.size)


class BufferPool:
    """Keeps the free blocks of one dataset or loader. Their sizes are powers of two."""

    def __init__(self) -> None:
        self.expected: list[int] = []  # The block sizes that the latest message needed.
        self.links: dict[str, LinkSpeed] = collections.defaultdict(LinkSpeed)  # By their far ends.
        self._lock = threading.Lock()
        self._arena: _Arena | None = None
        self._free: collections.deque[_Block] = collections.deque(maxlen=_MOST_FREE)

    def take(self, size: int, sender: object = None) -> _Block:
        """A free block of this size, by choice one that `sender` has filled before, or a new one.

        Raises OSError where the process may map no more.
        """
        with self._lock:
            # The last is the likeliest to be in the CPU's cache.
            free = sorted(self._free.copy(), key=lambda block: block.sender == sender)
            for block in reversed(free):
                if block.size == size or not block.arena.is_reusable:
                    with contextlib.suppress(ValueError):  # It has just been pushed out.
                        self._free.remove(block)
                        if block.arena.is_reusable:
                            return block
            arena = self._arena
            if not (arena and arena.is_reusable and arena.used + size <= len(arena.memory)):
                arena = self._arena = _Arena(max(size, _ARENA_BYTES))
            return _Block(arena, size)

    def give_back(self, block: _Block) -> None:
        """Keeps a block for reuse, and frees the oldest ones if too much memory lies idle.

        Takes no lock, because the garbage collector may call it in any thread.
        """
        self._free.append(block)
        with contextlib.suppress(IndexError):
            while sum(each.size for each in self._free.copy()) > max(_MOST_FREE_BYTES, block.size):
                self._free.popleft()

    def allocate(self, size: int) -> np.ndarray:
        """An array of `size` bytes in a block, or in ordinary memory if no block can be had."""
        try:
            return self.lend(self.take(_block_size(size)), size)
        except OSError:
            return aligned_bytes(size)

    def lend(self, block: _Block, size: int) -> np.ndarray:
        """An array over the block's first bytes. The block comes back when that is freed."""
        array = np.frombuffer(block.arena.memory, np.uint8, size, block.offer.offset)
        weakref.finalize(array, _give_back, weakref.ref(self), block).atexit = False
        return array


def _give_back(pool: weakref.ref[BufferPool], block: _Block) -> None:
    if alive := pool():
        alive.give_back(block)


def _block_size(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Receiver:
    """Reads the buffers that follow one channel's messages into a pool's blocks."""

    def __init__(self, channel: Channel, pool: BufferPool, sender: object = None) -> None:
        self._channel, self._pool, self._sender = channel, pool, sender
        self._offered: dict[Offer, _Block] = {}
        self.link = pool.links[channel.peer]

    def offers(self, messages: int) -> list[Offer]:
        """Blocks for a sender on this host to fill, enough for so many further messages.

        Send them with a request. Their sizes are those that the latest message needed.
        """
        if not (self._channel.is_local and self._pool.expected):
            return []
        wanted = collections.Counter(self._pool.expected * min(messages, _MOST_MESSAGES_AHEAD))
        wanted.subtract(offer.size for offer in self._offered.copy())
        try:
            new = [self._pool.take(size, self._sender) for size in wanted.elements()]
        except OSError:
            return []
        for block in new:
            block.sender, self._offered[block.offer] = self._sender, block
        return [block.offer for block in new]

    def read(self, layout: Layout, allocate: Allocate | None = None) -> Encoded:
        """Receives and decompresses the buffers of the message that has this layout.

        Each is written once in this process, and not at all if the sender has filled a block.
        """
        channel, pool, start = self._channel, self._pool, time.perf_counter()
        pool.expected = [_block_size(size) for size in channel.sizes if size >= _LARGE_BYTES]
        if max(layout.lengths, default=0) < _LARGE_BYTES and not channel.placed:
            encoded = codec.read(channel, layout)
            self.link.note(sum(channel.sizes), time.perf_counter() - start)
            return encoded
        buffers = []
        for number, length in enumerate(layout.lengths):
            place = allocate(number, length) if allocate and length >= _LARGE_BYTES else None
            if channel.sizes[number] < length:
                place = self._new_array(length) if place is None else place
                buffers.append(compression.expand(self._receive_buffer(number, None), place))
            else:
                buffers.append(self._receive_buffer(number, place))
        return Encoded(layout, buffers)

    def _receive_buffer(self, number: int, place: np.ndarray | None) -> np.ndarray:
        """One buffer as it was sent, from the socket or a block. It goes into `place`, if given."""
        channel, size = self._channel, self._channel.sizes[number]
        if offer := channel.placed.get(number):
            written = self._pool.lend(self._offered.pop(offer), size)
            if place is None:
                return written
            place[:] = written
            return place
        place = self._new_array(size) if place is None else place
        start = time.perf_counter()
        channel.read_into(place)
        self.link.note(size, time.perf_counter() - start)
        return place

    def _new_array(self, size: int) -> np.ndarray:
        return (self._pool.allocate if size >= _LARGE_BYTES else aligned_bytes)(size)

    def finish(self) -> None:
        """Takes back the offered blocks, once the sender has said that it is done.

        Without this call they are never used again, since the sender might still write to them.
        """
        while self._offered:
            self._pool.give_back(self._offered.popitem()[1])
