"""Real coordinators and sessions without TensorFlow, which start in milliseconds."""

import asyncio
import contextlib
import os
import socket
import threading

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.coordinator.sessions import Sessions
from dsrun.net.messages.access import Greeted, Introduce


@contextlib.contextmanager
def answering(*handlers, timeout_s=10, refusals=None):
    """The config of a server that runs `handlers`. It can still be used after the server ends."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        key = os.urandom(32)
        addresses = {"lo": [listener.getsockname()]}
        config = TfDataServiceConfig(
            1, 1, "compute", addresses, key, timeout_s, os.urandom(6).hex()
        )
        done = threading.Event()
        handlers = *handlers, Introduce.handled_by(lambda peer, _: Greeted("", False))
        sessions = Sessions(key, handlers, refusals=refusals)
        serving = sessions.serve(listener, asyncio.to_thread(done.wait))
        thread = threading.Thread(target=asyncio.run, args=(serving,))
        thread.start()
        try:
            yield config
        finally:
            done.set()
            thread.join()


@contextlib.contextmanager
def dead_config():
    """The config of a service that has ended. Its port stays reserved, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        addresses = {"lo": [reserved.getsockname()]}
        yield TfDataServiceConfig(1, 1, "compute", addresses, b"key", 10, "dead00000000")
