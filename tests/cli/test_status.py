"""How the status document is drawn."""

import io
import itertools

import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console

from dsrun import ServiceUnavailableError
from dsrun.cli.status import view, watch
from dsrun.cli.status.view import amount, size
from dsrun.net.messages.status import Loss
from tests.support.reports import report, trainer, worker, workers

LOSS = Loss(epoch=3, worker=1, host="b", address="b:1", time=0.0)


def printed(draw, height=24):
    console = Console(file=io.StringIO(), width=80, height=height, force_terminal=False)
    console.print(draw(console))
    return console.file.getvalue()


def shown(document):
    return printed(lambda console: view.render(document, console.width))


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def crowd():
    large = {"cpu_cores": 63.5, "memory_bytes": 2e11, "elements_per_s": 3e6, "bytes_per_s": 9e9}
    fleet = [
        worker(rank, host=f"preprocessing-pool-highmem-{rank:04}.eu.cluster.example", **large)
        for rank in range(300)
    ]
    fleet[250] = replace(
        fleet[250], state="restarting", failure="It crashed.\nfirst\nlast", restarts=9
    )
    names = {"job": "実験" * 40, "host": "accelerator-" * 5, "size": 1024, "epoch": 12345}
    trainers = [trainer(1.0, rank=r, waiting_is_exact=False, **names) for r in range(990, 1024)]
    return report(fleet, trainers, losses=[LOSS] * 5, losses_total=5, warnings=["Disk is full."])


def test_each_figure_is_in_its_row_and_the_verdict_is_last():
    text = shown(report(workers(2), [trainer(0.5, epoch=4)]))
    assert "1 cpu 10.0.0.1:40001 up 100% 300 MB 10.0 10.0 0" in rows(text)
    assert "all 200% 600 MB 20.0 20.0 0" in rows(text)
    assert "job 0/1 gpu reading 4 20.0 20.0 50%" in rows(text)
    assert text.endswith("About 3 more would do.\n")


def test_long_names_and_large_numbers_fit_and_no_number_is_cut():
    text = shown(crowd())
    assert max(map(cell_len, text.splitlines())) <= 80
    row = next(row for row in rows(text) if row.startswith("250 "))
    assert row.endswith("0250 restarting 6350% 200 GB 3000k 9000 9")
    assert sum(row.endswith("reading 12345 20.0 20.0 <=100%") for row in rows(text)) == 34


def test_troubles_are_listed():
    text = " ".join(shown(crowd()).split())
    assert "Worker 250 is restarting: It crashed. first last" in text
    assert text.count("Epoch 3 lost the elements that worker 1 on b") == 3
    assert "2 more like this" in text
    assert "Warning: Disk is full." in text


def test_users_text_is_neither_markup_nor_a_terminal_code():
    fleet = [worker(state="failed", failure="[/bold] \x1b[2J \udcff")]
    text = shown(report(fleet, [trainer(job="[red]:smile:\n")], warnings=["[/]"]))
    assert all(part in text for part in ("[red]:smile:", "[/bold]", "Warning: [/]"))
    assert "\x1b" not in text


def test_workers_without_counts_show_none():
    fleet = workers(1, counted=False, elements_per_s=None, bytes_per_s=None)
    text = shown(report(fleet, []))
    assert "0 cpu 10.0.0.1:40000 up 100% 300 MB - - 0" in rows(text)
    assert "counts nothing" in text


@pytest.mark.parametrize("height", [8, 24, 50])
def test_a_live_screen_keeps_the_verdict_and_the_troubled_worker_in_view(height):
    screen = watch.Screen()
    screen.note(crowd())
    text = printed(screen.fitted, height)
    assert len(text.splitlines()) < height
    assert "Workers are the limit" in text
    assert height < 24 or any(row.startswith("250 ") for row in rows(text))


def test_watching_outlasts_an_absence_but_not_a_wrong_start(monkeypatch):
    monkeypatch.setattr(watch, "_EVERY_S", 0)
    answers = [report([], []), None, report([], []), None]

    def ask():
        if answer := answers.pop(0):
            return answer
        raise ServiceUnavailableError("Gone [away].")

    screen, texts = watch.Screen(), []
    for document in itertools.islice(watch.documents(ask), 3):
        screen.note(document)
        texts.append(printed(screen.fitted))
    assert ["Gone [away]." in text for text in texts] == [False, True, False]
    with pytest.raises(ServiceUnavailableError):
        next(watch.documents(ask))


def test_numbers_are_short():
    values = None, 0, 0.123, 12.34, 999.6, 12_345, 3e7
    assert list(map(amount, values)) == ["-", "0", "0.12", "12.3", "1000", "12k", "30M"]
    assert list(map(size, [2e8, 999.9e6, 2.5e12])) == ["200 MB", "1.0 GB", "2.5 TB"]
