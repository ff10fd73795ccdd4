"""What happens when a framework has moved a private name that dsrun needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dsrun import __version__
from dsrun.errors import DsrunError


@contextlib.contextmanager
def needing(framework: str, version: str) -> Iterator[None]:
    """Around the imports of private names."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise DsrunError(
            f"dsrun {__version__} does not work with {framework} {version}, which has moved a "
            f"private name that it needs ({error}). Upgrade dsrun, or use an earlier {framework}."
        ) from error
