"""`dsrun advise`: says whether dsrun would speed a program up, and what to run next.

`launch.advice` measures the program and gives a verdict on each *loader*, which is a torch
DataLoader or a tf.data pipeline. This file puts that into words. A training loop is *fed* if it
does not wait for data. To *offload* a loader is to have other hosts do its work. A torch loader may
then have to run *in streams*: one process there for each of its num_workers, and no more.
"""

from __future__ import annotations

import contextlib
import json
import math
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsrun.cli.launching import WithCommand, check_program, read_log_options

if TYPE_CHECKING:
    from dsrun.launch.advice import LoaderAdvice

_VERSION = 1  # Of the document that --json writes.
# Training steps are called slowed if they take this many times as long as they do when fed.
_SLOWED = 1.1
# How many steps of a loader's work are named, and the least share of its time that one must take.
_SHOWN_STEPS, _LEAST_SHARE = 3, 0.05


@click.command(cls=WithCommand, options_metavar="[OPTIONS] -- COMMAND...")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=60,
    metavar="S",
    help="How long to watch after the first step. Default: 60.",
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Also write the advice to this file.",
)
@click.pass_context
def advise(
    context: click.Context, command: tuple[str, ...], seconds: float, json_file: Path | None
) -> int:
    """Say whether dsrun would speed COMMAND up. It needs no service and no edit.

    It watches the command's torch loaders and tf.data iterators, and then stops it as Ctrl-C would.
    """
    from dsrun.errors import DsrunError
    from dsrun.launch import advice

    read_log_options(context)
    check_program(command)
    if math.isnan(seconds):
        raise click.UsageError("--seconds must be a positive number")
    if json_file and not json_file.parent.is_dir():
        raise click.UsageError(f"--json: there is no folder {json_file.parent}")
    try:
        with _progress(seconds) as show:
            found = advice.watch(command, seconds, _small_service, show)
    except advice.InterruptedWatchError as error:
        return 128 + error.args[0]
    loaders = advice.advise(found)
    deciding = advice.overall(loaders, found.watched_s)
    lines = [line for loader in loaders for line in ("", *_described(loader))]
    click.echo("\n".join([*lines, "", *_next_step(deciding, command)]))
    document = {"version": _VERSION, "verdict": deciding.verdict, "seconds": found.watched_s}
    if json_file:
        try:
            json_file.write_text(
                json.dumps(document | {"loaders": [*map(_as_json, loaders)]}) + "\n"
            )
        except OSError as error:
            raise DsrunError(f"Can't write {json_file}: {error.strerror}.") from None
    return 0


@contextlib.contextmanager
def _progress(seconds: float) -> Iterator[Callable[[float], object]]:
    """Show a progress bar on a terminal. Gives a function that takes the seconds watched so far."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    from dsrun.logs import LOGGER

    LOGGER.info("watching the command's loaders for %g s after its first step", seconds)
    options: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
    options |= {"transient": True, "auto_refresh": False, "disable": not sys.stderr.isatty()}
    with Progress(
        "{task.description}", BarColumn(), console=Console(stderr=True), **options
    ) as bar:
        task = bar.add_task("", total=seconds)

        def show(watched_s: float) -> None:
            if not watched_s:
                text = "waiting for a step"
            elif watched_s < seconds:
                text = f"watching, {watched_s:.0f} of {seconds:g} s"
            else:
                text = "trying the loop fed, and checking its loaders"
            bar.update(task, description=f"dsrun: {text}", completed=watched_s, refresh=True)

        yield show


@contextlib.contextmanager
def _small_service(config: Path) -> Iterator[None]:
    """Run a service of one worker on loopback, on which each torch loader is tried."""
    import os
    import subprocess

    from dsrun.config.placement import without_launcher_variables
    from dsrun.process.watchdog import WatchedProcess

    argv = [sys.executable, "-m", "dsrun", "-np", "1", "--network-interface", "lo", "compute"]
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    service = WatchedProcess([*argv, str(config)], without_launcher_variables(os.environ), **quiet)
    try:
        yield
    finally:
        service.release()
        service.process.wait()


def _steps(loader: LoaderAdvice) -> list[Any]:
    """The steps of a loader's work that take a notable share of its time, the largest first."""
    from dsrun.cli.status.profile import by_step

    # With a watched time of 0, `by_step` never takes the loader for idle.
    return [step for step in by_step(loader.entries, 0) if step.share >= _LEAST_SHARE]


def _as_json(loader: LoaderAdvice) -> dict[str, Any]:
    import msgspec

    fields = {name: value for name, value in vars(loader).items() if name != "entries"}
    return fields | {"steps": msgspec.to_builtins(_steps(loader))}


def _described(loader: LoaderAdvice) -> Iterator[str]:
    """The lines that say what was measured of one loader."""
    each = f" on each of {loader.ranks} ranks" if loader.ranks > 1 else ""
    yield (
        f"{loader.name}: the loop waits {loader.waiting:.0%} of its time. It takes "
        f"{loader.batches_per_s:,.4g} batches a second{each}, and would take "
        f"{loader.best_batches_per_s:,.4g} if it never waited."
    )
    # The left side is the rate that the loop would have if the waiting were its only loss.
    if loader.best_batches_per_s * (1 - loader.waiting) > _SLOWED * loader.batches_per_s:
        yield "  Its steps are slowed too, since they have to share their cores."
    for step in _steps(loader)[:_SHOWN_STEPS]:
        how = "computes" if step.computing >= 0.5 else "waits"
        where = f", in {step.mostly_in}" if step.mostly_in else ""
        yield f"  {step.step} takes {step.share:.0%} of the loading, and mostly {how}{where}."
    bits = 8 * loader.bytes_per_s
    link = f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{math.ceil(bits / 1e6)} Mbit/s"
    yield (
        f"  That rate needs {loader.workers_needed} worker(s) on {loader.cores_needed} core(s), "
        f"and a link of {link} at most."
    )
    can = {True: "can be offloaded", False: "can't be offloaded", None: "could not be checked"}
    yield f"  It {can[loader.can_offload]}. {loader.why}".rstrip()


def _next_step(loader: LoaderAdvice, command: Sequence[str]) -> Iterator[str]:
    """The lines that tell the user what to do, given the loader that decides the verdict."""
    from dsrun.launch import advice

    gain = f"{loader.best_batches_per_s / loader.batches_per_s:.1f}x"
    # Only torch's loaders have num_workers. `each` is the number of workers that one rank needs.
    is_torch, each = loader.num_workers is not None, loader.workers_needed // loader.ranks
    if loader.verdict == advice.FED:
        yield "The program is fed already, so dsrun would gain nothing."
        return
    if loader.verdict == advice.CANNOT:
        yield f"Quicker loading would give up to {gain}, but {loader.name} has to stay here."
        yield "Remove the cause above, or train on a host with more cores."
        return
    # RAISE means that more parallel loading on this host would do. The verdict left is OFFLOAD.
    if loader.verdict == advice.RAISE:
        yield f"This host's idle cores would do, for up to {gain}. You don't need dsrun."
    else:
        yield f"This host has too few cores for the loading. dsrun would give up to {gain}."
    if is_torch and loader.starting > 0.5:
        yield "Most of the waiting is at the start of an epoch: set persistent_workers=True."
    # Besides under RAISE, num_workers matters for an offloaded loader in two cases: it limits one
    # that runs in streams, and a loader without workers is not offloaded at all.
    if is_torch and (
        loader.verdict == advice.RAISE or loader.is_in_streams or not loader.num_workers
    ):
        shards = ", if it divides its samples among that many" if loader.is_iterable else ""
        if each > (loader.num_workers or 0):
            yield f"Set num_workers={each} for {loader.name}{shards}."
    elif loader.verdict == advice.RAISE:
        yield f"Give its slow steps num_parallel_calls={each}, and end it with prefetch(2)."
        yield f"For so many threads, set threading.private_threadpool_size={each} in its options."
    if loader.verdict == advice.OFFLOAD:
        if not is_torch:
            yield "Train on dsrun.send_to_data_service(dataset) in place of the dataset."
        # Each of the service's workers can run many processes for such a loader, so one worker for
        # each core is enough even if the samples mostly wait.
        is_by_cores = is_torch and not loader.is_in_streams
        count = loader.cores_needed if is_by_cores else loader.workers_needed
        yield "With a host that has those cores in place of HOST, run:"
        words = ["dsrun", "-H", f"HOST:{count}", "--sync", "compute", "compute.json"]
        if is_torch:
            words.append("--offload")
        yield f"  {shlex.join([*words, '--', *command])}"
