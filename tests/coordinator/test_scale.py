"""The benchmark's stand-ins, which must keep up with the coordinator's protocol."""

import pytest

from benchmarks import scale

pytestmark = pytest.mark.faults


def test_a_crowd_of_workers_claims_each_position_once():
    figures = scale.coordinator(50, phase_s=0.3)  # It checks the pieces, and that all stay up.
    assert figures["busy"]["claims_per_s"] > 0
