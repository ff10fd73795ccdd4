"""How a rank's output and exit status reach the launcher, over a shared standard output.

A *rank* is one of a job's numbered processes, and its *relay* is the parent that reports on it in
frames. They pass through mpiexec or ssh, mixed with other ranks' frames. A *tag* before each says
whose it is, as in `[1,3]<stdout>:dsrun1:exit:MA==.` for rank 3's exit status 0.

A frame is one line of ASCII, with its payload in base64. So whatever bytes a rank prints, neither
mpiexec nor the launcher can mistake them for a tag or for another rank's line.
"""

from __future__ import annotations

import base64
import contextlib
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass

# Encoded, this stays under the 4 KiB that a pipe writes in one piece.
MAX_PAYLOAD_BYTES = 2048

_FRAME = re.compile(
    rb"dsrun1:(start|stdout|stderr|exit|heartbeat|gone|report):((?:[\w+/]{4})*(?:[\w+/=]{4})?)\.\r?$"
)
_TAG = re.compile(rb"\[[^\[\]\s]*,(\d+)\] ?<std(?:out|err)>: ?")


@dataclass(frozen=True)
class Frame:
    """One message about a rank.

    Its `kind` is "start", "stdout", "stderr", "heartbeat", "exit" with the rank's return code, or
    "gone" with that of a relay that has died. A "report" holds a piece of the rank's typed messages
    to the launcher, which are one on each line. A "note" is a line that mpiexec or ssh itself has
    printed, and may have no rank.
    """

    rank: int | None
    kind: str
    payload: bytes


def encode(kind: str, payload: bytes = b"") -> bytes:
    """One frame, as a line."""
    # A frame has no spaces, since one that follows a tag could as well be part of the tag.
    return b"dsrun1:%s:%s.\n" % (kind.encode(), base64.b64encode(payload))


def tag(rank: int) -> str:
    """The prefix with which mpiexec marks a rank's output."""
    return f"[1,{rank}]<stdout>:"


def send(tag: str, kind: str, payload: bytes = b"") -> None:
    """Write one frame to standard output."""
    data = tag.encode() + encode(kind, payload)
    # Once the launcher is dead nobody reads, but the sender must go on until its rank has ended.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]


class Decoder:
    """Reads frames from a stream of bytes.

    `rank` is the one that untagged text belongs to. It is None where the stream has several ranks.
    """

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._unread = b""
        self._partial: dict[int | None, bytes] = defaultdict(bytes)

    def feed(self, data: bytes) -> list[Frame]:
        """Take in the next bytes, and return the frames that they complete."""
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [frame for line in lines for frame in self._read(line)]

    def _read(self, line: bytes) -> list[Frame]:
        """The frame that a line completes, if any. A line that is no frame becomes a note."""
        # mpiexec tags what it happened to read, so a line can hold pieces of several ranks.
        # The line's end belongs to the last of them.
        untagged, *tagged = _TAG.split(line)
        rank = self._rank
        self._partial[rank] += untagged
        for number, piece in zip(tagged[::2], tagged[1::2]):
            rank = int(number)
            self._partial[rank] += piece
        whole = self._partial.pop(rank)
        match = _FRAME.search(whole)
        if match is None:
            return [Frame(rank, "note", whole)] if whole.strip() else []
        return [Frame(rank, match[1].decode(), base64.b64decode(match[2]))]
