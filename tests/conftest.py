import compileall
import gc
import os
import signal

import pytest

import dsrun
from dsrun.client.loaders import other_ranks
from tests.support import logs, running_service

# No test service is reachable from other hosts, unless its test asks for that.
os.environ["DSRUN_NETWORK_INTERFACE"] = "lo"
# A shell's background jobs ignore Ctrl-C, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under PYTHONDONTWRITEBYTECODE, each of a service's processes would compile the package anew.
compileall.compile_dir(dsrun.__path__[0], quiet=1)


def pytest_collection_finish():
    """Or each full collection would walk all of TensorFlow and torch, for a third of a second."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        report.sections += logs.keep(f"{item.nodeid}-{report.when}")
    if report.when == "teardown":
        logs.drop_closed()
    return report


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One service with two workers for the whole run. Tests must leave it running."""
    with running_service(tmp_path_factory.mktemp("service"), 2, "--max-runners", 1) as running:
        yield running


@pytest.fixture
def no_collector():
    """In a trainer, a full collection can be hours away."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def no_late_warnings():
    """A loader's check for other ranks would otherwise speak up during a later test."""
    yield
    other_ranks._finish_checks()
    other_ranks._exiting.clear()
