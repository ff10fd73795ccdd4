"""Encrypts a channel's messages with AES-GCM, straight from and into the memory of their data.

    salt, then each of header, body and buffers in records of up to 2 MiB, each followed by its tag

A channel moves from process to process, which TLS's state can't. So TLS carries only its handshake,
and the session key that comes of that gives each message a key of its own, with the message's salt.

Header, body and buffers are the message's *sections*, and the *records* are what is encrypted at
one time.
"""

from __future__ import annotations

import hmac
import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dsrun.net.refusals import ChangedError

# A trainer that runs Python makes a receiving thread wait 5 ms after each, so they are large.
_RECORD_BYTES = 2 << 20
_SALT_BYTES = _TAG_BYTES = 16
_SPARE_BYTES = 64 << 10  # So that a header goes out with the record that follows it.


def _ciphers(session_key: bytes, salt: bytes) -> Iterator[Cipher[modes.GCM]]:
    """The ciphers for a message's records, in order. The record's number is its nonce."""
    key = algorithms.AES(hmac.new(session_key, b"records" + salt, "sha256").digest())
    return (Cipher(key, modes.GCM(number.to_bytes(12, "big"))) for number in itertools.count())


def _scratch() -> memoryview:
    """A buffer with room for one record. It takes memory only as far as it is used."""
    return memoryview(mmap.mmap(-1, _RECORD_BYTES + _SPARE_BYTES, mmap.MAP_PRIVATE))


def _records(parts: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    """Cuts a section's parts into records, each a list of views, without copying them."""
    record, room = [], _RECORD_BYTES
    for part in parts:
        while part:
            record.append(part[:room])
            part, room = part[room:], room - len(record[-1])
            if not room:
                yield record
                record, room = [], _RECORD_BYTES
    if record:
        yield record


class Encryptor:
    """Encrypts the messages that one end of a channel sends."""

    def __init__(self, session_key: bytes) -> None:
        self._key, self._scratch = session_key, _scratch()

    def pieces(self, sections: Iterable[Sequence[memoryview]]) -> Iterator[memoryview]:
        """Encrypts one message, and yields the bytes to send.

        Each piece is overwritten by the next.
        """
        scratch, salt, end = self._scratch, os.urandom(_SALT_BYTES), _SALT_BYTES
        scratch[:end] = salt
        records = itertools.chain(*map(_records, sections))
        for record, cipher in zip(records, _ciphers(self._key, salt)):
            if end + sum(map(len, record)) + _TAG_BYTES > len(scratch):
                yield scratch[:end]
                end = 0
            context = cipher.encryptor()
            for part in record:
                end += context.update_into(part, scratch[end:])
            context.finalize()
            scratch[end : end + _TAG_BYTES] = context.tag
            end += _TAG_BYTES
        yield scratch[:end]


class Decryptor:
    """Decrypts the messages that one end of a channel receives.

    A record is verified only at its end, so use nothing of a section until all of it has been read.
    """

    def __init__(self, session_key: bytes) -> None:
        self._key, self._scratch = session_key, _scratch()
        self.left = 0  # The section's unread bytes. The caller sets it before each section.
        self._record_left = 0

    def begin_message(self, fill: Callable[[memoryview], None]) -> None:
        """Reads the next message's salt, and derives its key. `fill` reads from the connection."""
        fill(salt := self._scratch[:_SALT_BYTES])
        self._ciphers = _ciphers(self._key, bytes(salt))

    def read_into(self, target: memoryview, fill: Callable[[memoryview], None]) -> None:
        """Decrypts the section's next bytes into `target`. `fill` reads from the connection.

        Raises ChangedError if a record's tag is wrong.
        """
        assert len(target) <= self.left
        while target:
            if not self._record_left:
                self._context = next(self._ciphers).decryptor()
                self._record_left = min(self.left, _RECORD_BYTES)
            count = min(len(target), self._record_left)
            self._record_left, self.left = self._record_left - count, self.left - count
            arrived = self._scratch[: count if self._record_left else count + _TAG_BYTES]
            fill(arrived)
            self._context.update_into(arrived[:count], target)
            target = target[count:]
            if not self._record_left:
                try:
                    self._context.finalize_with_tag(bytes(arrived[count:]))
                except InvalidTag:
                    raise ChangedError from None
