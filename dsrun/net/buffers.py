"""Receives large buffers into memory that is used again, since new pages cost more than the copy.

A pool cuts *blocks* from large memory files (memfds), its *arenas*. A block goes back to its pool
when the last array in it is freed, so users may keep or change any array. The receiver is a
trainer, and the *sender* is a process that makes its batches. A sender on the same host is sent
*offers*, which say where some free blocks are, and writes straight into those blocks.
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

_LARGE_BYTES = 128 * 1024  # A smaller buffer gets no block, since malloc reuses such memory.
_ARENA_BYTES = 1 << 30
_MOST_FREE, _MOST_FREE_BYTES = 64, 512 << 20  # Limits on a pool's idle blocks.
_MOST_MESSAGES_AHEAD = 4  # A sender is offered blocks for at most this many messages.

# A caller's function that is given the number and the size of a message's large buffer. It returns
# the memory to receive that buffer into, or None to have the pool provide it.
Allocate = Callable[[int, int], "np.ndarray | None"]

# The arenas that have been made since this process last forked.
_arenas: weakref.WeakSet[_Arena] = weakref.WeakSet()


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
        """Remaps the arena copy-on-write before a fork, and retires its blocks from further use.

        A change that one process then makes to a batch does not reach the other. Data that a sender
        is still writing does arrive, since pages that this process has not changed follow the file.
        """
        _arenas.discard(self)
        self.is_reusable = False
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        map_privately(address, self.used or mmap.PAGESIZE, self.descriptor)


class _Block:
    """A part of an arena. Its pages go back to the kernel with it."""

    def __init__(self, arena: _Arena, size: int) -> None:
        self.arena, self.size = arena, size
        # This names the sender that was last offered the block, and so has its pages mapped.
        self.sender: object = None
        self.offer = Offer(os.getpid(), arena.descriptor, arena.name, arena.used, size)
        arena.used += size

    def __del__(self, remove: int = mmap.MADV_REMOVE) -> None:
        """Frees the block's pages, unless a forked process may still be reading them."""
        with contextlib.suppress(OSError):
            if self.arena.is_reusable:
                self.arena.memory.madvise(remove, self.offer.offset, self.size)


class BufferPool:
    """Keeps the free blocks of one dataset or loader. Their sizes are powers of two."""

    def __init__(self) -> None:
        self.expected: list[int] = []  # The block sizes that the latest message needed.
        # The measured speed of the network, by the address of each sending host.
        self.links: dict[str, LinkSpeed] = collections.defaultdict(LinkSpeed)
        self._lock = threading.Lock()
        self._arena: _Arena | None = None
        self._free: collections.deque[_Block] = collections.deque(maxlen=_MOST_FREE)

    def take(self, size: int, sender: object = None) -> _Block:
        """A free block of this size, by choice one that `sender` has filled before, or a new one.

        Raises OSError where the process may map no more.
        """
        with self._lock:
            # The search runs backwards, so it meets this sender's blocks first, and among those the
            # one that was freed last, which is the likeliest to be in the CPU's cache. It drops the
            # blocks of retired arenas on its way.
            free = sorted(self._free.copy(), key=lambda block: block.sender == sender)
            for block in reversed(free):
                if block.size == size or not block.arena.is_reusable:
                    # `give_back`, which takes no lock, may just have dropped the block.
                    with contextlib.suppress(ValueError):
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
    """Returns a block to its pool, if that still exists."""
    if alive := pool():
        alive.give_back(block)


def _block_size(size: int) -> int:
    """Rounds a size up to a power of two."""
    return 1 << (size - 1).bit_length()


class Receiver:
    """Reads the buffers that follow one channel's messages into a pool's blocks."""

    def __init__(self, channel: Channel, pool: BufferPool, sender: object = None) -> None:
        """`sender` is any value that identifies the sender, such as its worker's rank."""
        self._channel, self._pool, self._sender = channel, pool, sender
        self._offered: dict[Offer, _Block] = {}
        self.link = pool.links[channel.peer]

    def offers(self, messages: int) -> list[Offer]:
        """Sets blocks aside for a sender on this host to fill, and returns the offers to send it.

        With the earlier offers that are still unused, they are enough for so many further
        `messages`, up to _MOST_MESSAGES_AHEAD. Their sizes are those that the latest message
        needed.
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

        An uncompressed buffer is written only once in this process. If the sender has put it into
        an offered block, it is not copied at all, unless `allocate` gives another place for it.
        """
        channel, pool, start = self._channel, self._pool, time.perf_counter()
        pool.expected = [_block_size(size) for size in channel.sizes if size >= _LARGE_BYTES]
        # If all buffers are small, and none was put into an offered block, no block is needed.
        if max(layout.lengths, default=0) < _LARGE_BYTES and not channel.placed:
            encoded = codec.read(channel, layout)
            self.link.note(sum(channel.sizes), time.perf_counter() - start)
            return encoded
        buffers = []
        for number, length in enumerate(layout.lengths):
            place = allocate(number, length) if allocate and length >= _LARGE_BYTES else None
            # A buffer that is shorter than the layout says has been compressed.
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
