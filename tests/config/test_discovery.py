import dataclasses
import logging
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsrun import ConfigError, ServiceUnavailableError, TfDataServiceConfig
from dsrun.config import configfile, polling
from tests.support import wait_until
from tests.support.coordinators import answering, dead_config


@pytest.fixture
def notices(monkeypatch, caplog):
    monkeypatch.setattr(polling, "FIRST_NOTICE_S", 0)
    monkeypatch.setattr(polling, "NOTICE_EVERY_S", 0)
    monkeypatch.setattr(logging.getLogger("dsrun"), "propagate", True)
    return caplog


def test_waits_through_every_stage_before_a_live_service(tmp_path, notices):
    path = tmp_path / "later" / "c.json"
    with ThreadPoolExecutor() as pool, dead_config() as dead, answering() as live:
        reading = pool.submit(TfDataServiceConfig.read, path, True, timeout=30)
        wait_until(lambda: f"the folder {path.parent} does not exist" in notices.text)
        path.parent.mkdir()
        wait_until(lambda: "the file does not exist" in notices.text)
        path.write_text('{"version": 1, "serv')
        wait_until(lambda: "the file is incomplete" in notices.text)
        dead.write(path)
        wait_until(lambda: f"({dead.service_id}) does not answer" in notices.text)
        live.write(path)
        assert reading.result() == live


def test_a_dead_services_file_is_read_when_not_waiting(tmp_path):
    with dead_config() as dead:
        dead.write(tmp_path / "c.json")
        assert TfDataServiceConfig.read(tmp_path / "c.json") == dead


def test_passes_over_a_port_that_another_service_or_program_took(tmp_path):
    with answering() as other, socket.create_server(("127.0.0.1", 0)) as silent:
        for addresses in (other.addresses, {"lo": [silent.getsockname()]}):
            dataclasses.replace(other, key=b"old", addresses=addresses).write(tmp_path / "c.json")
            with pytest.raises(ServiceUnavailableError, match="does not answer"):
                TfDataServiceConfig.read(tmp_path / "c.json", True, timeout=0.1)


def test_times_out_and_lists_the_folder_meanwhile(tmp_path, monkeypatch):
    listed = []
    monkeypatch.setattr(os, "listdir", listed.append)
    with pytest.raises(TimeoutError, match=r"after 0\.2 s .*c\.json: the file does not exist"):
        TfDataServiceConfig.read(tmp_path / "c.json", True, timeout=0.2)
    assert tmp_path in listed


def test_a_file_that_stays_empty_ends_an_endless_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "_COPY_GRACE_S", 0.1)
    (tmp_path / "c.json").touch()
    with pytest.raises(ConfigError, match="is empty"):
        TfDataServiceConfig.read(tmp_path / "c.json", True)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "5"])
def test_a_bad_timeout_is_refused(tmp_path, timeout):
    with pytest.raises(ConfigError, match="timeout must be"):
        TfDataServiceConfig.read(tmp_path / "c.json", True, timeout=timeout)


def test_a_start_that_fails_during_the_wait_ends_it(tmp_path, notices):
    path = tmp_path / "c.json"
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(TfDataServiceConfig.read, path, True, timeout=30)
        wait_until(lambda: any("Waiting" in record.message for record in notices.records))
        configfile.record_failed_start(path, "The port is taken.")
        configfile.record_failed_start(path, "A consequence.")
        with pytest.raises(ServiceUnavailableError, match=r"failed to start: The port is taken"):
            reading.result(10)


def test_an_earlier_failure_counts_only_if_it_came_after_this_process_began(tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "_RESTART_GRACE_S", 0.1)
    path = tmp_path / "c.json"
    shutil.copy(Path(__file__).parent / "samples/failed-start-v1.json", tmp_path / ".c.json.failed")
    with pytest.raises(TimeoutError, match="the last start there failed: The port is taken"):
        TfDataServiceConfig.read(path, True, timeout=0.4)
    configfile.clear_failed_start(path)
    configfile.record_failed_start(path, "The port is taken.")
    with pytest.raises(ServiceUnavailableError, match="has failed to start"):
        TfDataServiceConfig.read(path, True, timeout=30)
