"""What tests share: waiting with a deadline, and real services."""

import pytest

from tests.support.services import RunningService, running_service, started
from tests.support.waiting import is_running, wait_until

__all__ = ["RunningService", "is_running", "running_service", "slow", "started", "wait_until"]


def slow(*values):
    """Values of one parameter that only `make test-all` tries."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
