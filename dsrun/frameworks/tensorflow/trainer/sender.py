"""Plans a pipeline and announces its stream, for a start afresh and again for each loaded state."""

from __future__ import annotations

import dataclasses
import functools
import logging

import tensorflow as tf
from msgspec.structs import replace

from dsrun.client.streams.state import Identity, Layout, State
from dsrun.client.target import Target
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import resuming
from dsrun.frameworks.tensorflow.plan.plan import Plan, Reader, Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.trainer.ordered.program import OrderedProgram
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import Shuffles
from dsrun.frameworks.tensorflow.trainer.ordered.stream import OrderedStream
from dsrun.frameworks.tensorflow.trainer.resuming.feed import Sent
from dsrun.frameworks.tensorflow.trainer.stream import Reading, Stream, announce, join

log = logging.getLogger("dsrun")


@dataclasses.dataclass(frozen=True)
class Sender:
    """It keeps the user's dataset and no plan, since that holds a copy of the data."""

    dataset: tf.data.Dataset
    target: Target
    setting: Setting
    reading: Reading  # Of what the workers deliver.

    def first(self, plan: Plan, *, is_shared: bool) -> Sent:
        place, files = self.target.place, resuming.files_digest(plan)
        identity = Identity(plan.fingerprint, files, plan.shards, place.rank, place.size, is_shared)
        return self._send(plan, State(identity=identity, layout=_layout_of(plan), seeds=[]), False)

    def again(self, state: State, layout: Layout | None) -> Sent:
        plan = make_plan(self.dataset, self._setting_for(layout) if layout else self.setting)
        made = _layout_of(plan)
        if layout and not made.has_positions_of(layout):
            raise ConfigError(
                "This state's positions don't fit this pipeline, whose order is another one. Keep "
                "each shuffle's buffer_size and each interleave's cycle_length, which by default "
                "depends on the host's cores. Or else resume from a state saved between epochs."
            )
        return self._send(plan, replace(state, layout=made), True)

    def _setting_for(self, layout: Layout) -> Setting:
        reader = None
        if not layout.gates:
            reader = dataclasses.replace(self.setting.reader or Reader(), wish=True)
        return dataclasses.replace(
            self.setting,
            workers=layout.workers,
            optimize=layout.optimize,
            shared=layout.is_shared,
            reader=reader,
        )

    def _program(self, plan: Plan) -> OrderedProgram:
        return OrderedProgram(plan, self.dataset, self.reading.compression)

    def _renewed(self, setting: Setting) -> OrderedProgram:
        """For the trainer as it is now."""
        return self._program(make_plan(self.dataset, setting))

    def _send(self, plan: Plan, state: State, is_loaded: bool) -> Sent:
        target, reading = self.target, self.reading
        ordered = self._program(plan) if plan.skeleton else None
        # An ordered stream has further seeds, whose number depends on its plan.
        own: list[tuple[int, int, int, int]] = ordered.seeds if ordered else list(plan.seeds)
        kept = len(own) if len(state.seeds) == len(own) else min(len(plan.seeds), len(state.seeds))
        times = resuming.times_digest(plan)
        if state.is_under_way and state.times not in ("", times):
            log.warning(
                "This pipeline's files are newer than its state, though their sizes and ends are "
                "the same. The resumed epoch is right only if they are copies of the former ones."
            )
        state = replace(state, seeds=[*state.seeds[:kept], *own[kept:]], times=times)
        loaded = state if is_loaded else None
        if ordered:
            membership = join(target, plan, reading, state.seeds, loaded)
            # Ranks that share it divide the workers. One that reads alone may be the only one.
            among = dataclasses.replace(target, place=reading.place)
            shuffles = Shuffles(plan, reading.place.rank if reading.place.size > 1 else None)
            if is_loaded:
                shuffles.resume(state.draws, state.epoch + state.has_ended)
            if not state.has_ended:
                state = replace(state, draws=[state.epoch, *shuffles.counts])
            renew = functools.partial(
                self._renewed, dataclasses.replace(plan.setting, is_dry_run=True)
            )
            stream = OrderedStream(among, membership, ordered, renew, shuffles, reading, state)
            return Sent(stream, state, resuming.why_not(plan), resuming.doubt(plan), shuffles)
        state = replace(state, draws=[])
        transfer = Transfer(tuple(plan.sent.specs), reading.compression, plan.packing)
        source = announce(target, plan, Program(plan, transfer), transfer, reading, loaded)
        return Sent(Stream(source, transfer, reading, state), state, resuming.why_not(plan), "")


def _layout_of(plan: Plan) -> Layout:
    setting, order = plan.setting, resuming.order_digest(plan)
    gates = "" if plan.skeleton else f"gates {plan.gates}"
    width = plan.tracing.width
    return Layout(gates, width, order, setting.workers, setting.optimize, setting.shared)
