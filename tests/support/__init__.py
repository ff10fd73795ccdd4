"""What tests share: waiting with a deadline, and real services."""

from tests.support.services import RunningService, running_service, started
from tests.support.waiting import is_running, wait_until

__all__ = ["RunningService", "is_running", "running_service", "started", "wait_until"]
