"""Moves work that is under way, such as an open shard, to a runner that has come later.

A runner is a process that makes splits, which are pieces of a loader's work. It runs on one of the
service's workers, or in a fork of the trainer. A *chain* is a series of splits that one runner
makes in order, such as the records of one shard. Another runner can get to a chain's place only by
reading up to there.

A *handover* therefore works in *rounds*. In each, the new runner reads up to where the chain stood
when the round began, while the old runner goes on serving the trainer. Once a round is short, the
chain is *held*: its next splits wait until the old runner has answered what it owes, and then go to
the new one. So the trainer waits only for the last, short gap.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Sequence

from dsrun.client.loaders.runner_count import is_copy
from dsrun.client.loaders.splits import Chain, Runner, Split

_CLOSE_S = 0.5  # After a round this short, the new runner is close enough to take over.
# These first rounds never count as stalls. The very first opens the files, and so says nothing
# about how far behind the new runner is.
_FREE_ROUNDS = 2
# A stall is a round that is no shorter than the one before, as on a busy host. Each stall adds
# _CLOSE_S to the length of a round that counts as close enough. After this many stalls, the
# handover is given up.
_MOST_STALLS = 3
# A worker that is only as quick as a fork of the trainer never makes up for its late start. To free
# the trainer's cores, it takes over from a fork anyway if the wait for that is at most
# _BEARABLE_SHARE of a pass. An endless pass grows long enough for that in time. So such a handover
# goes on despite stalls, until a round takes _FALLING_BEHIND times as long as its shortest.
_BEARABLE_SHARE, _FALLING_BEHIND = 0.1, 1.5
# A handover starts once the set of ready runners has not changed for this long, so that workers
# which start at about the same time share the work evenly.
_STEADY_S = 2.0


class _Handover:
    """Some chains on their way to one runner, which gets no other work meanwhile."""

    def __init__(self, target: Runner, chains: Sequence[Chain]) -> None:
        self.target, self.chains = target, list(chains)
        self.splits: list[Split] = []  # This round's requests to catch up, one for each chain.
        self.rounds = self.stalls = 0
        self.began_at, self.last_round_s, self.shortest_round_s = 0.0, math.inf, math.inf
        for chain in chains:
            chain.successor = target


class Handovers:
    """Starts and steps the handovers of one scheduler, under that scheduler's lock."""

    def __init__(self, close: Callable[[Runner], None], now: float, former_pass_s: float) -> None:
        """`close` ends a runner. `former_pass_s` is how long the loader's last pass took, or 0."""
        self._close, self._began_at, self._former_pass_s = close, now, former_pass_s
        self._running: dict[Runner, _Handover] = {}  # By the runner that is catching up.
        self._chosen: set[Runner] = set()  # The ready runners that this rank should be using.
        self._changed_at = 0.0  # When that set last changed.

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
        # A runner that `is_awaited` is one of the loader's first, and gets new chains anyway.
        fresh = [
            runner
            for runner in chosen
            if runner.is_ready and not (runner.has_had_chains or runner.is_awaited)
        ]
        # There is no wait for _STEADY_S if a chain takes up the trainer's cores, or if the new
        # runners are further ones on the same workers (copies), and all of them are ready.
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
        """Starts a handover of a fair share of the open chains to `target`, if any can move.

        It takes them from the `sources`: first from runners that this rank should no longer use,
        and then from those with the most chains.
        """
        open_chains = [
            chain for runner in runners for chain in runner.chains if not chain.is_released
        ]
        loads = collections.Counter(chain.successor or chain.runner for chain in open_chains)
        # A chain can move if it has a way to catch up (`warm_up`), is not moving already, and has
        # not been tied to forks or to workers (`side`) by a failure.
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
                break  # The move would not make the two runners' loads more even.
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
        # A chain has a side once a failure has sent it there, and has then left its old runner.
        has_failed = any(chain.side for chain in handover.chains)
        if has_failed or target not in self._chosen or any(one.error for one in handover.splits):
            return self._give_up(handover)
        if not handover.chains:
            del self._running[target]
        elif any(chain.is_held for chain in handover.chains):
            # A chain is never made on two runners at once, so each moves only when its old runner
            # owes none of its splits.
            for chain in list(handover.chains):
                if chain.runner and not any(split.chain is chain for split in chain.runner.owed):
                    chain.runner.chains.discard(chain)
                    chain.runner.transport.release(chain)
                    target.take(chain)
                    self._remove_chain(handover, chain)
        elif all(split.is_done for split in handover.splits):
            self._end_round(handover, now)

    def _end_round(self, handover: _Handover, now: float) -> None:
        """Holds the chains for the move if the round was short, or else starts another or gives up.

        It also starts a handover's first round.
        """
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
        # See _BEARABLE_SHARE. A None among the splits means that its chain must stay where it is.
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
        """Ends a handover, and leaves its chains where they are for good.

        A chain with an `opening` is one of torch's worker streams, which has its runner's whole
        copy of the dataset to itself. A new runner that has half read such a stream is closed,
        since that copy is of no further use.
        """
        del self._running[handover.target]
        is_spoilt = handover.rounds and any(chain.opening for chain in handover.chains)
        for chain in list(handover.chains):
            chain.warm_up = None
            self._remove_chain(handover, chain)
        if is_spoilt:
            self._close(handover.target)
