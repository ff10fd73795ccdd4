"""Moves chains, such as open shards, to a runner that has come later.

A chain is a series of splits that one runner makes in order, and another runner gets to its place
only by reading up to there. So the new one catches up in rounds while the old one goes on serving,
and takes over once a round is short. The trainer does not wait for that.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Sequence

from dsrun.client.loaders.runner_count import is_copy
from dsrun.client.loaders.splits import Chain, Runner, Split

_CLOSE_S = 0.5  # A round of catching up that is this short leaves little to wait for.
_FREE_ROUNDS = 2  # The first opens the files, and so says nothing about the gap.
# A stall is a round no shorter than the last, as on a busy host. Each adds _CLOSE_S to the gap at
# which the new runner takes over. After so many, the handover is given up.
_MOST_STALLS = 3
# A worker that is as quick as a fork of the trainer never makes up for its cold start. To free the
# trainer's cores, a stream waits for it, for at most this share of a pass. An endless pass grows
# long enough for that, so such a worker goes on until its gap has grown by the factor.
_BEARABLE_SHARE, _FALLING_BEHIND = 0.1, 1.5
_STEADY_S = 2.0  # Workers that come together should share the work evenly.


class _Handover:
    """Some chains on their way to one runner, which gets no other work meanwhile."""

    def __init__(self, target: Runner, chains: Sequence[Chain]) -> None:
        self.target, self.chains = target, list(chains)
        self.splits: list[Split] = []  # Of this round.
        self.rounds = self.stalls = 0
        self.began_at, self.last_round_s, self.shortest_round_s = 0.0, math.inf, math.inf
        for chain in chains:
            chain.successor = target


class Handovers:
    """Starts and steps the handovers of one scheduler, under that scheduler's lock."""

    def __init__(self, close: Callable[[Runner], None], now: float, former_pass_s: float) -> None:
        self._close, self._began_at, self._former_pass_s = close, now, former_pass_s
        self._running: dict[Runner, _Handover] = {}
        self._chosen: set[Runner] = set()
        self._changed_at = 0.0

    def is_catching_up(self, runner: Runner) -> bool:
        return runner in self._running

    def tick(
        self, runners: Collection[Runner], chosen: Sequence[Runner], now: float, *, is_starved: bool
    ) -> None:
        """Steps the running handovers, and starts one for each new runner that has no chains.

        `chosen` are those of the `runners` that this rank should be using. `is_starved` says that
        the trainer has lately had to wait.
        """
        if self._chosen != (ready := {runner for runner in chosen if runner.is_ready}):
            self._chosen, self._changed_at = ready, now
        for handover in list(self._running.values()):
            self._advance(handover, now)
        fresh = [
            runner
            for runner in chosen
            if runner.is_ready and not (runner.has_had_chains or runner.is_awaited)
        ]
        is_any_in_a_fork = any(runner.is_local and runner.chains for runner in runners)
        have_all_come = len(ready) == len(chosen) and all(map(is_copy, fresh))
        if fresh and (is_any_in_a_fork or have_all_come or now - self._changed_at > _STEADY_S):
            # Reading twice is worth it only for a trainer that waits, or a worker that leaves.
            sources = [r for r in runners if r.is_ready and (is_starved or r.is_leaving)]
            for target in fresh:
                self._begin(target, sources, runners)

    def _begin(
        self, target: Runner, sources: Sequence[Runner], runners: Collection[Runner]
    ) -> None:
        """Picks a fair share of the chains for `target`, first from leaving and busy runners."""
        open_chains = [
            chain for runner in runners for chain in runner.chains if not chain.is_released
        ]
        loads = collections.Counter(chain.successor or chain.runner for chain in open_chains)
        movable = sorted(
            (
                chain
                for chain in open_chains
                if chain.warm_up and not (chain.successor or chain.side) and chain.runner in sources
            ),
            key=lambda chain: chain.number,
        )
        taken: list[Chain] = []
        while movable and len(taken) < math.ceil(len(open_chains) / len(self._chosen)):
            chain = max(
                movable, key=lambda each: (each.runner not in self._chosen, loads[each.runner])
            )
            if chain.runner in self._chosen and loads[chain.runner] < len(taken) + 2:
                break
            movable.remove(chain)
            taken.append(chain)
            loads[chain.runner] -= 1
        if taken:
            target.has_had_chains, self._running[target] = True, _Handover(target, taken)

    def _advance(self, handover: _Handover, now: float) -> None:
        """Takes a handover's next step: gives it up, moves its held chains, or ends its round."""
        target = handover.target
        for chain in [
            chain for chain in handover.chains if chain.is_released or chain.runner is target
        ]:
            self._remove_chain(handover, chain)
        if target not in self._chosen or any(split.error for split in handover.splits):
            return self._give_up(handover)
        if not handover.chains:
            del self._running[target]
        elif any(chain.is_held for chain in handover.chains):
            for chain in list(handover.chains):  # A series is never made on two runners at once.
                if chain.runner and not any(split.chain is chain for split in chain.runner.owed):
                    chain.runner.chains.discard(chain)
                    chain.runner.transport.release(chain)
                    target.take(chain)
                    self._remove_chain(handover, chain)
        elif all(split.is_done for split in handover.splits):
            self._end_round(handover, now)

    def _end_round(self, handover: _Handover, now: float) -> None:
        """Holds the chains for the move if the round was short, and otherwise starts another."""
        took_s = now - handover.began_at if handover.rounds else math.inf
        if handover.rounds > _FREE_ROUNDS and took_s >= handover.last_round_s:
            handover.stalls += 1
        handover.shortest_round_s = min(handover.shortest_round_s, took_s)
        in_forks = [chain for chain in handover.chains if chain.runner and chain.runner.is_local]
        pass_s = max((self._pass_s(chain, now) for chain in in_forks), default=0.0)
        if took_s <= max(_CLOSE_S * (1 + handover.stalls), _BEARABLE_SHARE * pass_s):
            for chain in handover.chains:
                chain.is_held = True
            return
        splits = [chain.warm_up() if chain.warm_up else None for chain in handover.chains]
        keeps_pace = in_forks and took_s <= _FALLING_BEHIND * handover.shortest_round_s
        if None in splits or (handover.stalls >= _MOST_STALLS and not keeps_pace):
            return self._give_up(handover)
        handover.splits = list(filter(None, splits))
        handover.rounds, handover.began_at, handover.last_round_s = handover.rounds + 1, now, took_s
        for split in handover.splits:
            split.is_warm_up = True
            handover.target.ask(split, now)

    def _pass_s(self, chain: Chain, now: float) -> float:
        """Estimates how long this pass will take at least."""
        split_s = min(chain.runner.times_s, default=0.0) if chain.runner else 0.0
        return max(chain.splits_in_a_pass * split_s, self._former_pass_s, now - self._began_at)

    def _remove_chain(self, handover: _Handover, chain: Chain) -> None:
        """Takes a chain out of a handover, whether or not it has moved."""
        handover.chains.remove(chain)
        chain.successor, chain.is_held = None, False
        if chain.runner is not handover.target:
            handover.target.transport.release(chain)

    def _give_up(self, handover: _Handover) -> None:
        """Ends a handover for good, and leaves its chains where they are.

        A runner that has half read a stream is closed, since its copy of the dataset is of no use.
        """
        del self._running[handover.target]
        is_spoilt = handover.rounds and any(chain.opening for chain in handover.chains)
        for chain in list(handover.chains):
            chain.warm_up = None
            self._remove_chain(handover, chain)
        if is_spoilt:
            self._close(handover.target)
