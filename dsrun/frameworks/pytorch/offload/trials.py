"""Finds out whether any runner can make any batch of a map-style dataset, by trials in forks.

If not, the loader runs as torch's own streams. That is always right, and uses no more runners than
num_workers. So a doubt decides for streams.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from dsrun import randomness
from dsrun.client.loaders import probes
from dsrun.client.loaders.batch_requests import BatchRequest, few_samples
from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.probes import Probe, Reading
from dsrun.frameworks.pytorch.offload.map_task import Findings, Trial, Worker


def _batches(findings: Findings) -> Any:
    return findings.batches


def probe(worker: Worker, requests: Sequence[BatchRequest]) -> Probe:
    """A few of these batches' samples, as a new `worker` makes them."""
    return Probe(Trial(worker, [], few_samples(requests), worker.entropy), _batches)


def draws_from(path: str) -> str:
    return f"it draws from {path}, which does not follow torch's seed"


class Trials:
    """For one pass, whose first batches are `requests`. Hosts are checked with `first`."""

    def __init__(
        self, provider: CheckedRunners, worker: Worker, requests: Sequence[BatchRequest]
    ) -> None:
        self._provider, self._worker = provider, worker
        self.first = probe(worker, requests)
        self.fixed: list[str] = []  # The generators that are the same under any base seed.
        self._others = few_samples([r._replace(indices=r.indices[::-1]) for r in requests[::-1]])
        self._others = [request._replace(seed=request.seed + 1) for request in self._others]

    def need_for_streams(self, workers: int, has_init: bool, may_be_stuck: bool) -> str:
        """Why it must run as streams, or else nothing. If it `may_be_stuck`, that is waited for."""
        provider, worker, trial = self._provider, self._worker, self.first.request
        provider.await_begin()
        # Another base seed, and a past that has other samples and the very same ones.
        reseeded = worker._replace(
            base_seed=randomness.derive(worker.base_seed), entropy=worker.entropy + 1
        )
        again = trial._replace(worker=reseeded, earlier=[*self._others[:2], trial.shown[-1]])
        reading = provider.in_thread(functools.partial(self._read, again))
        could_fork = provider.sides.has_local
        if any(provider.reference().failures):
            provider.await_host()
        if any((plain := provider.reference()).failures):
            return "one of its first samples fails"
        used = reading.result() if provider.sides.has_local == could_fork else self._read(again)
        if any(used.failures):
            return "one of its first samples fails"
        before, after = plain.values[0], used.values[0]
        if before.asks_who or after.asks_who:
            return "its samples ask for their worker's id or seed"
        self.fixed = [
            path for path, _ in sorted(before.generators.items() & after.generators.items())
        ]
        if drawn := (before.drawn | after.drawn).intersection(self.fixed):
            return draws_from(min(drawn))
        if after.growing:
            return f"{after.growing[0]} grows with each sample"
        if self._differs(plain, used):
            return "its samples depend on those before them"
        if has_init and workers > 1:
            # It has the same seed as worker 0.
            last = worker._replace(
                id=workers - 1, base_seed=(worker.base_seed - workers + 1) % 2**63
            )
            other = self._read(trial._replace(worker=last))
            if (
                any(other.failures)
                or other.values[0].values != before.values
                or self._differs(plain, other)
            ):
                return "worker_init_fn makes its workers differ"
        # A loader that stays local has torch's own draws.
        return "it stays local" if before.drawn and may_be_stuck and not provider.travels() else ""

    def _read(self, trial: Trial) -> Reading:
        return self._provider.read([self.first._replace(request=trial)])

    def _differs(self, plain: Reading, other: Reading) -> bool:
        again = self.first.request
        return probes.compare(plain, other, lambda: self._read(again)).field is not None
