"""Loads the libraries of a pipeline's operations in a runner."""

from __future__ import annotations

import importlib
import socket
import sys
from collections.abc import Mapping

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.private import op_definition
from dsrun.net.authentication import NO_KEY


def load(modules: Mapping[str, str], key: bytes) -> None:
    """`modules` has the module of each operation, or "" where the trainer knows of none."""
    for op, module in modules.items():
        if op_definition(op):
            continue
        package, problem = module.partition(".")[0], ""
        if module and key != NO_KEY:  # Without a key, anyone could choose what is imported.
            try:
                importlib.import_module(module)
            except Exception as error:
                problem = (
                    f"Importing {package} failed ({error!r}). "
                    f"Install it for {sys.executable} there. "
                )
        if not op_definition(op):
            raise PipelineError(
                f"Host {socket.gethostname()} does not know the operation {op}. {problem}"
                f"{'Or start' if problem else 'Start'} the service with --import "
                f"{package or 'MODULE'}, or with any module that loads the operation's library."
            )
