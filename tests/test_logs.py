import io

import pytest

from dsrun import logs


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(logs.LOGGER, "handlers", [])
    monkeypatch.setattr(logs.LOGGER, "propagate", True)
    level = logs.LOGGER.level
    yield io.StringIO()
    logs.LOGGER.setLevel(level)


def test_a_ranks_record_survives_the_trip_to_the_launcher(stream):
    logs.configure("debug", "text", stream=stream)
    logs.configure("info", "json", stream=stream)
    logs.set_rank(3)
    logs.LOGGER.debug("hidden")
    logs.LOGGER.warning("two\n%s", "lines", extra=logs.event("ready", service_id="abc"))
    (line,) = stream.getvalue().splitlines()
    record = logs.parse(line)
    assert (record["event"], record["service_id"]) == ("ready", "abc")
    assert logs.render(record) == "[3] warning: two\n[3] lines"
    assert logs.render(record, "json") == line


@pytest.mark.parametrize("line", ["", "text", "3", '{"message": "a users own", "level": "INFO"}'])
def test_other_output_is_no_record(line):
    assert logs.parse(line) is None
