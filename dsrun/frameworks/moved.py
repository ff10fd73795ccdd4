"""Explains the failure when a framework has moved a private name that dsrun needs.

It runs in any process that imports dsrun's plug-in for that framework.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dsrun import __version__
from dsrun.errors import DsrunError


@contextlib.contextmanager
def needing(framework: str, version: str) -> Iterator[None]:
    """Surrounds imports of private names, and turns a missing one into an error with the fix."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise DsrunError(
            f"dsrun {__version__} does not work with {framework} {version}, which has moved a "
            f"private name that it needs ({error}). Upgrade dsrun, or use an earlier {framework}."
        ) from error
