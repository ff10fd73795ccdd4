"""A rank's line to dsrun's launcher, which decides which rank runs the coordinator."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from dsrun.agent.events import EventQueue
from dsrun.net import calls, sealing
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message, launch
from dsrun.net.messages.launch import (
    Answered,
    Follow,
    Lead,
    Leading,
    Leave,
    Resigning,
    Room,
    SealFor,
)
from dsrun.process import threads

_ANSWER_S = 1.0


class LauncherLink:
    """Lead and Follow go to `between`, which the rank reads while it has no coordinator."""

    def __init__(self, descriptor: int, between: EventQueue) -> None:
        self.events = self._between = between  # While there is an agent, it gets Leave.
        self.on_room: Callable[[Room], None] = lambda room: None
        self.is_closed = threading.Event()
        self._channel = LocalChannel(descriptor)
        self._answers: queue.SimpleQueue[Answered | None] = queue.SimpleQueue()
        self._launchers_key, self._sealing = "", threading.Lock()
        self._unsent: list[Leading] = []  # Until there is a key to seal them for.
        threads.start("launcher", self._listen)

    @staticmethod
    def find(between: EventQueue) -> LauncherLink | None:
        """None where another launcher has started this rank."""
        descriptor = os.environ.pop(launch.LINK_VARIABLE, None)
        return LauncherLink(int(descriptor), between) if descriptor else None

    def tell(self, report: Message) -> None:
        if isinstance(report, Leading):
            self._unsent.append(report)
            return self._send_sealed()
        with contextlib.suppress(OSError):
            self._channel.send(report)

    def _send_sealed(self) -> None:
        with self._sealing, contextlib.suppress(OSError):
            while self._launchers_key and self._unsent:
                report = self._unsent.pop(0)
                report.config = sealing.sealed(report.config, self._launchers_key)
                self._channel.send(report)

    def ask_for_successor(self) -> bool:
        """A launcher that does not answer may only be cut off from here, and will then find one."""
        self.tell(Resigning())
        with contextlib.suppress(queue.Empty):
            if answer := self._answers.get(timeout=_ANSWER_S):
                return answer.has_successor
        return True

    def _listen(self) -> None:
        self.tell(SealFor(sealing.public_key()))
        with contextlib.suppress(OSError):
            while True:
                order = self._channel.receive(*launch.ORDERS)
                if isinstance(order, SealFor):
                    self._launchers_key = order.public_key
                    self._send_sealed()
                elif isinstance(order, (Lead, Follow)):
                    order.config = sealing.opened(order.config)
                    calls.abandon(bytes.fromhex(order.config["key"]))
                    self._between.put(order)
                elif isinstance(order, Leave):
                    self.events.put(order)
                elif isinstance(order, Room):
                    self.on_room(order)
                elif isinstance(order, Answered):
                    self._answers.put(order)
        self.is_closed.set()
        self._answers.put(None)
