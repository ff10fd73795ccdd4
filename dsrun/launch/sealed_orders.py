"""Keeps a service's secret key off the connections between the launcher and its ranks.

The launcher sends *orders* to the ranks, which are the service's processes, and they send *reports*
back. The orders Lead and Follow and the report Leading carry the service's config. That is *sealed*
by encrypting the key in it with the receiver's public key. Each side sends its public key in a
SealFor.
"""

from __future__ import annotations

from collections.abc import Callable

from dsrun.net import sealing
from dsrun.net.messages import Message
from dsrun.net.messages.launch import Follow, Lead, Leading, RankOrder, SealFor


class SealedOrders:
    """Encrypts the config in each order for its rank, and decrypts those in the ranks' reports.

    An order waits for its rank's public key, which a rank that is starting has yet to send.
    """

    def __init__(self, send: Callable[[int, RankOrder], None]) -> None:
        self._send = send
        self._keys: dict[int, str] = {}
        self._waiting: dict[int, Lead | Follow] = {}  # Only a rank's latest order is kept.

    def forget(self, rank: int) -> None:
        """Drop what is known of a rank, whose number is being given to a new process."""
        self._keys.pop(rank, None)
        self._waiting.pop(rank, None)

    def tell(self, rank: int, order: Lead | Follow) -> None:
        """Send an order sealed, as soon as the rank's public key is known."""
        if rank in self._keys:
            self._send(rank, type(order)(sealing.sealed(order.config, self._keys[rank])))
        else:
            self._waiting[rank] = order

    def take(self, rank: int, report: Message) -> None:
        """Note a rank's public key and answer with the launcher's, or decrypt a report in place."""
        if isinstance(report, Leading):
            report.config = sealing.opened(report.config)
        elif isinstance(report, SealFor):
            self._keys[rank] = report.public_key
            self._send(rank, SealFor(sealing.public_key()))
            if order := self._waiting.pop(rank, None):
                self.tell(rank, order)
