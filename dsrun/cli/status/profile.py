"""`dsrun status --profile`: asks the service's workers where their time goes, and shows it.

A *step* is one stage of the user's pipeline or loader, such as a map. Each entry of a worker's
answer gives the time that a step has spent computing and waiting in one *detail*, such as a
function or an operation. `OWN_STEP` stands for dsrun's own work.
"""

from __future__ import annotations

import collections
import concurrent.futures
from collections.abc import Sequence

import click
from rich.console import Group, RenderableType
from rich.text import Text

from dsrun.cli.status.view import Column, fitted, percent, plain
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ServiceUnavailableError
from dsrun.net import channel as channels
from dsrun.net.messages.data import OpenProfile, Profiled
from dsrun.net.messages.status import OWN_STEP, Profile, ProfileEntry, StepProfile, WorkerStats

_MOST_WORKERS = 16  # A sample is enough, since all workers run the same code.
# The table has at most so many steps, and none with a smaller share of the time.
_SHOWN, _LEAST_SHARE = 12, 0.005
# Even an idle worker spends some time on dsrun's own reports, but less than this share.
_IDLE_SHARE = 0.1


def measure(config: TfDataServiceConfig, workers: Sequence[WorkerStats], seconds: float) -> Profile:
    """Have the busiest workers profile themselves for `seconds`, and add up their answers."""

    def ask(worker: WorkerStats) -> Profiled | None:
        """Return one worker's profile, or None if it can't be reached or answers too late."""
        try:
            channel = channels.connect(worker, config)
            channel.send(OpenProfile(seconds))
            is_answered = channel.readable(2 * seconds + config.timeout)
            return channel.receive(Profiled) if is_answered else None
        except (OSError, ServiceUnavailableError):
            return None

    up = [worker for worker in workers if worker.is_running]
    # `making` is the share of the time in which a trainer waits for this worker's pipeline.
    busiest = sorted(up, key=lambda worker: -(worker.making or 0))[:_MOST_WORKERS]
    with concurrent.futures.ThreadPoolExecutor(_MOST_WORKERS) as pool:
        answers = [answer for answer in pool.map(ask, busiest) if answer is not None]
    if not answers:
        raise ServiceUnavailableError(
            "No worker has answered with a profile. Check that one is up, and that this host can "
            "reach the workers' ports."
        )
    entries = [entry for answer in answers for entry in answer.entries]
    steps = by_step(entries, seconds * len(answers))
    failures = sorted({line for answer in answers for line in answer.failures})
    if failures and not steps:
        raise ServiceUnavailableError(failures[0])
    for line in failures:
        click.echo(line, err=True)
    return Profile(seconds, len(answers), steps)


def by_step(entries: Sequence[ProfileEntry], watched_s: float) -> list[StepProfile]:
    """Add up profile entries for each step of the pipeline, the slowest first.

    `watched_s` is the time watched, summed over the workers. The result is empty if they were idle,
    which means that only dsrun's own work ran, and for little of that time.
    """
    details: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    computing_s: dict[str, float] = collections.defaultdict(float)
    for entry in entries:
        details[entry.step].update({entry.detail: entry.computing_s + entry.waiting_s})
        computing_s[entry.step] += entry.computing_s
    spent_s = {step: sum(own.values()) for step, own in details.items()}
    spent_s = {step: time_s for step, time_s in spent_s.items() if time_s > 0}
    if spent_s.keys() == {OWN_STEP} and spent_s[OWN_STEP] < _IDLE_SHARE * watched_s:
        return []
    return [
        StepProfile(
            step,
            share=round(spent_s[step] / sum(spent_s.values()), 3),
            computing=round(computing_s[step] / spent_s[step], 3),
            mostly_in=details[step].most_common(1)[0][0],
        )
        for step in sorted(spent_s, key=lambda step: -spent_s[step])
    ]


def render(profile: Profile, width: int) -> RenderableType:
    """Draw a profile as a table of steps, with a verdict on the slowest."""
    span = f"{profile.seconds:g} s on {profile.workers} worker(s)"
    if not profile.steps:
        return plain(f"Nothing ran in {span}. Profile while a trainer reads.", "bold")
    rows: list[list[Text | str]] = [
        [
            each.step,
            percent(each.share),
            percent(each.computing),
            percent(1 - each.computing),
            each.mostly_in,
        ]
        for each in profile.steps[:_SHOWN]
        if each.share >= _LEAST_SHARE
    ]
    columns = [Column("STEP", is_elastic=True)]
    columns += [Column(name, "right") for name in ("TIME", "COMPUTES", "WAITS")]
    columns.append(Column("MOSTLY IN", is_optional=True))
    top = profile.steps[0]
    how = (
        "computes: it needs more cores, or less work"
        if top.computing >= 0.5
        else "waits: more workers or more parallel calls help, also on the same cores"
    )
    verdict = plain(f"{top.step} takes {percent(top.share)} of the time, and mostly {how}.", "bold")
    return Group(
        plain(f"Profile of {span}", "bold"), Text(), fitted(columns, rows, width), Text(), verdict
    )
