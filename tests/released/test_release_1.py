"""Release 1's interface and data. The samples were written by commit fff8081, and never change."""

import json
import subprocess
import sys

import dsrun.torch
from tests.released import interface, readings
from tests.released.readings import sample

RELEASED = sample("interface-1.json")


def test_every_released_call_is_still_valid(service):
    now = interface.signatures(service.config)
    for name, released in RELEASED["signatures"].items():
        positional = [parameter for parameter in released if parameter[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert [parameter for parameter in released if parameter not in now[name]] == [], name
        assert [new for new in now[name] if new not in released and new[2] is None] == [], name


def test_every_released_flag_keeps_its_default():
    now = interface.flags()
    assert {flag: now.get(flag, "missing") for flag in RELEASED["flags"]} == RELEASED["flags"]


def test_the_status_keeps_its_fields(service):
    batches = iter(dsrun.torch.DataLoader(range(4), compute_config=service.config))
    argv = [sys.executable, "-m", "dsrun", "status", "--json", service.path]
    report = json.loads(subprocess.check_output(argv))
    assert set(RELEASED["status --json"]) <= interface.fields(report)
    assert set(RELEASED["status()"]) <= interface.fields(service.status())
    assert [int(batch) for batch in batches] == [0, 1, 2, 3]


def test_a_data_loaders_state_is_followed_by_the_same_samples(service):
    assert readings.batches(service.config) == {
        place: [*readings.without_draws(epochs), state]
        for place, (*epochs, state) in sample("readings-1.json")["batches"].items()
    }


def test_a_state_of_from_shards_is_followed_by_the_same_records_and_draws(service):
    assert readings.records(service.config) == sample("readings-1.json")["records"]
