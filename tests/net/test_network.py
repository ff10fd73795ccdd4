import socket
import threading

import pytest

from dsrun import ConfigError
from dsrun.net import network


@pytest.mark.parametrize("selector", ["lo", "127.0.0.0/8", "127.0.0.1"])
def test_interfaces_are_selected_by_name_or_network(selector):
    assert network.own_addresses(["no-such-one", selector])[0] == ("lo", "127.0.0.1")


def test_a_selector_that_matches_nothing_lists_what_there_is():
    with pytest.raises(ConfigError, match=r"ib9 matches nothing on .* lo \(127.0.0.1\)"):
        network.own_addresses(["ib9"])


def test_a_port_range_passes_over_taken_ports_unless_the_port_is_fixed():
    with network.listen(["127.0.0.1"], None) as first:
        port = first.getsockname()[1]
        with network.listen(["127.0.0.1"], port) as second:
            assert second.getsockname()[1] > port
        with pytest.raises(ConfigError, match=f"port {port} of {socket.gethostname()}: address"):
            network.listen(["127.0.0.1"], port, exactly=True)


def test_a_silent_candidate_does_not_hold_up_the_next_and_is_discarded():
    release, discarded = threading.Event(), threading.Event()

    def attempt(name):
        if name == "refuses":
            raise OSError(name)
        assert name == "works" or release.wait(30)
        return name.upper()

    found = network.first_that_works(
        ["silent", "refuses", "works"], attempt, lambda _: discarded.set()
    )
    assert found == ("works", "WORKS")
    release.set()
    assert discarded.wait(30)
    with pytest.raises(OSError, match="refuses"):
        network.first_that_works(["refuses"] * 2, attempt)
