"""The public functions send_to_data_service and explain.

A *plan* says how the workers share a pipeline, and a *stream* is that pipeline as the service
delivers it. An *ordered* stream has the local order. Its plan has a *skeleton*, the cheap part of
the pipeline, which the trainer runs. An unordered one has the same examples in the order in which
the workers finish them, and its plan has *gates*, the filters that pick each worker's share. A
plan's *tail* is the end of the pipeline that stays in the trainer, from a cache of random elements
on.

A *rank* is one process of the training job. Ranks in *lockstep* share a stream and take equally
many elements. *Partners* are processes that give the same rank, as under model parallelism. A
*state* is a rank's saved place in a stream, and its *layout* records the plan in which that place
was counted.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os

import tensorflow as tf
from msgspec.structs import replace

from dsrun.client import ranks
from dsrun.client.streams.state import Identity, Layout, State
from dsrun.client.target import ALONE, Target
from dsrun.config.discovery import resolve_config
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow.graph.nodes import walk
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import resuming
from dsrun.frameworks.tensorflow.plan.common import determinism
from dsrun.frameworks.tensorflow.plan.common.operations import is_a
from dsrun.frameworks.tensorflow.plan.common.plan import (
    OrderCapableReader,
    Plan,
    Setting,
    check_endless,
    check_no_tail,
    is_endless,
)
from dsrun.frameworks.tensorflow.plan.explain import describe
from dsrun.frameworks.tensorflow.plan.planner import make_plan, trainer_graph
from dsrun.frameworks.tensorflow.trainer import keras_epochs
from dsrun.frameworks.tensorflow.trainer.common import arguments
from dsrun.frameworks.tensorflow.trainer.common.dataset import Tail
from dsrun.frameworks.tensorflow.trainer.common.membership import ReadOptions, join
from dsrun.frameworks.tensorflow.trainer.ordered.program import OrderedProgram
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import Shuffles
from dsrun.frameworks.tensorflow.trainer.ordered.stream import OrderedStream
from dsrun.frameworks.tensorflow.trainer.resuming.resumable_stream import (
    ResumableStream,
    StartedStream,
)
from dsrun.frameworks.tensorflow.trainer.resuming.sent_dataset import SentDataset
from dsrun.frameworks.tensorflow.trainer.unordered import (
    UnorderedProgram,
    UnorderedStream,
    announce,
)

log = logging.getLogger("dsrun")

_UNKNOWN = tf.data.UNKNOWN_CARDINALITY


def send_to_data_service(
    dataset: tf.data.Dataset,
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
    rank: int | None = None,
    size: int | None = None,
    processing_mode: str | tf.data.experimental.service.ShardingPolicy = "distributed_epoch",
    reuse_dataset: bool = False,
    round_robin: bool = False,
    *,
    job_name: str | None = None,
    trainer_id: str | None = None,
    compression: str | None = "auto",
    optimize: bool = True,
    ordered: bool | None = None,
) -> tf.data.Dataset:
    """Run `dataset` on the service's workers, and return a dataset that reads the result.

    That dataset also has `state_dict` and `load_state_dict`, and tf.train.Checkpoint can hold it.

    Args:
        dataset: The pipeline. What you apply to the result runs in this process.
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        rank: This trainer's rank. By default that of torch.distributed, Horovod or the launcher.
        size: The number of ranks, with the same default.
        processing_mode: "distributed_epoch" divides an epoch among the workers. With
            "parallel_epochs" every worker runs all of it.
        reuse_dataset: The ranks share one stream, and each element goes to one of them. By default
            each rank gets the whole of its own pipeline.
        round_robin: With reuse_dataset, every rank gets the same number of elements.
        job_name: Names the run whose ranks share the stream, and implies reuse_dataset. It tells
            apart runs that no launcher started.
        trainer_id: With job_name, every trainer of that job reads the same infinite stream, which
            the workers compute once. Each id has its own place in it.
        compression: "auto", "snappy" or None.
        optimize: False turns off the rewrites for speed. The rules that keep the data right stay.
        ordered: Whether elements come in the local order. By default they do wherever the
            program could tell. With False, a batch may also hold other examples than locally.

    Raises:
        PipelineError: The service can't give the same data as the local pipeline.
        ConfigError: An argument or the config file is wrong.
        ServiceUnavailableError: The service does not answer.
    """
    divided = arguments.is_divided(processing_mode)
    compression = arguments.compression_of(compression)
    arguments.check_names(job_name, trainer_id, round_robin)
    arguments.check_ordered(ordered)
    obstacle = arguments.obstacle_to_order(ordered, divided, trainer_id)
    place = ranks.resolve(rank, size)
    shared = not trainer_id and (reuse_dataset or job_name is not None)
    if shared and place.rank and not ranks.is_size_known(size):
        raise ConfigError("Ranks that share a stream must know how many they are. Pass size.")
    config = resolve_config(compute_config)
    index = _dispatcher_index(config, place, shared, ranks.is_size_known(size))
    target = Target(config, index, place)

    readers = place if shared else ALONE
    _, serving = target.find_dispatcher()
    # `serving` workers are up. A service that can grow is planned for more than it has now.
    least = target.least_to_plan_for()
    lockstep = round_robin and readers.size > 1
    launch = ranks.launch_with_partners(place)
    # Processes that give a job_name are most often groups that have nothing to do with each other.
    # So they count as partners only if they ask for ordered=True.
    has_partners = launch is not None and (job_name is None or bool(ordered))
    reader = OrderCapableReader(
        ordered=ordered,
        place=readers if readers.size > 1 else None,
        lockstep=lockstep,
        has_partners=has_partners,
        binds_partners=has_partners and shared,
        workers=max(config.workers_per_dispatcher, least),
    )
    setting = Setting(
        workers=max(serving, least),
        divided=divided,
        optimize=optimize,
        key=config.key,
        packs=not trainer_id,  # The cross-trainer cache gives its elements one by one.
        reader=None if obstacle else reader,
        shared=readers.size > 1,
        wants_labels=divided and not trainer_id,  # Labels let a fault lose no example.
        serving=serving,
    )
    plan = make_plan(dataset, setting)
    # Warn if the pipeline asks for an order, which another argument has ruled out.
    if obstacle and ordered is None:
        asked = determinism.demanded_order(dataset)
        if asked and asked.is_kept:
            plan.warnings.append(f"With {obstacle} no order is kept, although {asked.why}.")
    if trainer_id:
        check_no_tail(plan, "the cross-trainer cache")
        check_endless(plan, int(dataset.cardinality()))
    for warning in plan.warnings:
        log.warning("%s", warning)
    if round_robin and not shared:
        log.warning("round_robin=True does nothing without reuse_dataset=True.")
    # Ranks that neither share a stream nor call shard() most likely all train on the same data.
    if not (shared or trainer_id or plan.shards) and place.size > 1 and place.rank == 0:
        log.warning(
            "Each of the %d ranks gets the whole of its own dataset. To divide one dataset among "
            "them, pass reuse_dataset=True.",
            place.size,
        )

    reading = ReadOptions(
        readers,
        lockstep,
        job_name,
        trainer_id or "",
        total=_total(dataset, plan),
        is_asserted=any(is_a(node, "AssertCardinality") for node in walk(plan.sent)),
        endless=is_endless(plan, int(dataset.cardinality())),
        compression=compression,
        launch=launch if shared else None,
    )
    return _start_reading(StreamStarter(dataset, target, setting, reading), plan, is_shared=shared)


def explain(dataset: tf.data.Dataset, *, ordered: bool | None = None) -> str:
    """Print what runs where and why, for one rank and two workers, and return that text."""
    arguments.check_ordered(ordered)
    setting = Setting(
        workers=2,
        packs=True,
        reader=OrderCapableReader(ordered),
        wants_labels=True,
        is_dry_run=True,
    )
    text = describe(make_plan(dataset, setting))
    print(text)
    return text


def add_dataset_method() -> None:
    """Give every tf.data.Dataset the method send_to_data_service, as Horovod does."""
    tf.data.Dataset.send_to_data_service = send_to_data_service


def _dispatcher_index(
    config: TfDataServiceConfig, place: Placement, shared: bool, is_size_known: bool
) -> int:
    """Which of the service's dispatchers this rank uses."""
    if config.dispatchers > 1 and shared and place.size > 1:
        raise ConfigError(
            f"The {place.size} ranks can share a stream only through one dispatcher, and this "
            f"service has {config.dispatchers}. Start it with --dispatchers 1, or pass "
            "reuse_dataset=False."
        )
    return dispatcher_index(config, place.rank, place.size if is_size_known else None)


def _total(dataset: tf.data.Dataset, plan: Plan) -> int:
    """The cardinality of an epoch over all ranks, or UNKNOWN unless it is surely the local one.

    It is not the local one where each worker runs all of the pipeline.
    """
    local = int(dataset.cardinality())
    if not plan.is_sure_of(local):
        return _UNKNOWN
    if local == tf.data.INFINITE_CARDINALITY:
        return local
    hinted = tf.data.experimental.SHARD_HINT in plan.shards  # TensorFlow's count is then nonsense.
    exact = plan.setting.divided and not hinted
    return local if exact else _UNKNOWN


def _cardinality(plan: Plan, reading: ReadOptions) -> int:
    """The cardinality of this rank's dataset, which is unknown where ranks race for elements."""
    # Ranks take turns on an ordered stream, and in lockstep. Otherwise the quicker ones get more.
    in_turns = plan.skeleton or (reading.lockstep and not plan.has_tail)
    is_certain = in_turns or reading.place.size == 1 or reading.total < 0
    return reading.turns() if is_certain else _UNKNOWN


def _start_reading(starter: StreamStarter, plan: Plan, *, is_shared: bool) -> SentDataset:
    """Start the plan's stream on the service, and return the dataset that reads it."""
    dataset, reading, tail = starter.dataset, starter.reading, None
    why_no_state = "its trainers don't wait for each other" if reading.trainer_id else ""
    if plan.has_tail:
        tail = Tail(functools.partial(trainer_graph, plan), plan.library)
        delivered = dataclasses.replace(reading, total=_UNKNOWN)  # What comes before the tail.
        starter = dataclasses.replace(starter, reading=delivered)
        why_no_state = resuming.why_not_resumable(plan)
    first = starter.first(plan, is_shared=is_shared)
    feed = ResumableStream(
        first, starter.again, lockstep=reading.lockstep, why_no_state=why_no_state
    )
    keras_epochs.install()
    sent = SentDataset(feed, dataset.element_spec, _cardinality(plan, reading), tail)
    for name, value in vars(dataset).items():  # Such as the class_names that Keras adds.
        if not (name.startswith("_") or hasattr(sent, name)):
            setattr(sent, name, value)
    return sent


@dataclasses.dataclass(frozen=True)
class StreamStarter:
    """Starts a pipeline's stream on the service: at first, and again for each loaded state.

    It keeps the user's dataset and plans that again each time, since a plan holds a copy of the
    data.
    """

    dataset: tf.data.Dataset
    target: Target
    setting: Setting
    reading: ReadOptions  # Of what the workers deliver.

    def first(self, plan: Plan, *, is_shared: bool) -> StartedStream:
        """Start the stream at the beginning of epoch 0."""
        place, files = self.target.place, resuming.files_digest(plan)
        identity = Identity(plan.fingerprint, files, plan.shards, place.rank, place.size, is_shared)
        start = State(identity=identity, layout=_layout_of(plan), seeds=[])
        return self._start(plan, start, is_loaded=False)

    def again(self, state: State, layout: Layout | None) -> StartedStream:
        """Plan the pipeline again, with `layout` if one is given, and start at `state`."""
        plan = make_plan(self.dataset, self._setting_for(layout) if layout else self.setting)
        made = _layout_of(plan)
        if layout and not made.has_positions_of(layout):
            raise ConfigError(
                "This state's positions don't fit this pipeline, whose order is another one. Keep "
                "each shuffle's buffer_size and each interleave's cycle_length, which by default "
                "depends on the host's cores. Or else resume from a state saved between epochs."
            )
        return self._start(plan, replace(state, layout=made), is_loaded=True)

    def _setting_for(self, layout: Layout) -> Setting:
        """The setting under which the planner arrives at this layout again."""
        reader = None
        # A layout without gates is an ordered stream's. Without a reader, the plan is unordered.
        if not layout.gates:
            reader = dataclasses.replace(self.setting.reader or OrderCapableReader(), ordered=True)
        return dataclasses.replace(
            self.setting,
            workers=layout.workers,
            optimize=layout.optimize,
            shared=layout.is_shared,
            reader=reader,
        )

    def _planned_again(self, setting: Setting) -> OrderedProgram:
        """An ordered stream's program, with the trainer's variables and objects as they are now."""
        plan = make_plan(self.dataset, dataclasses.replace(setting, is_dry_run=True))
        return OrderedProgram(plan, self.dataset, self.reading.compression)

    def _start(self, plan: Plan, state: State, *, is_loaded: bool) -> StartedStream:
        """Announce the plan's stream, ordered or unordered, so that it starts at `state`."""
        target, reading = self.target, self.reading
        if plan.skeleton:
            return self._start_ordered(plan, state, is_loaded=is_loaded)
        state = replace(_completed(state, plan, list(plan.seeds)), draws=[])
        transfer = Transfer(tuple(plan.sent.specs), reading.compression, plan.packing)
        program = UnorderedProgram(plan, transfer)
        source = announce(target, plan, program, transfer, reading, state if is_loaded else None)
        stream = UnorderedStream(source, transfer, reading, state)
        return StartedStream(stream, state, resuming.why_not_resumable(plan))

    def _start_ordered(self, plan: Plan, state: State, *, is_loaded: bool) -> StartedStream:
        reading = self.reading
        program = OrderedProgram(plan, self.dataset, reading.compression)
        state = _completed(state, plan, program.seeds)
        membership = join(self.target, plan, reading, state.seeds, state if is_loaded else None)
        # Ranks that share the stream divide the workers among themselves. A rank that reads alone
        # takes all of them, since it may be the only rank that reads at all.
        among = dataclasses.replace(self.target, place=reading.place)
        shuffles = Shuffles(plan, reading.place.rank if reading.place.size > 1 else None)
        if is_loaded:
            shuffles.resume(state.draws, state.epoch_to_read)
        # A state records how often each shuffle had drawn new seeds when its epoch began.
        if not state.has_ended:
            state = replace(state, draws=[state.epoch, *shuffles.counts])
        renew = functools.partial(self._planned_again, plan.setting)
        stream = OrderedStream(among, membership, program, renew, shuffles, reading, state)
        why_not, assumption = resuming.why_not_resumable(plan), resuming.assumption(plan)
        return StartedStream(stream, state, why_not, assumption, shuffles)


def _completed(state: State, plan: Plan, seeds: list[tuple[int, int, int, int]]) -> State:
    """The state, with those of the stream's `seeds` that it lacks, and the files' present times.

    It warns if the state is within an epoch, and the files' times have changed since it was saved.
    """
    # The plan's seeds are those of its shuffles. An ordered stream has further ones after those,
    # whose number depends on its plan. If the state has another number, only its shuffles' seeds
    # are kept.
    kept = len(seeds) if len(state.seeds) == len(seeds) else min(len(plan.seeds), len(state.seeds))
    times = resuming.times_digest(plan)
    if state.is_under_way and state.times not in ("", times):
        log.warning(
            "This pipeline's files are newer than its state, though their sizes and ends are "
            "the same. The resumed epoch is right only if they are copies of the former ones."
        )
    return replace(state, seeds=[*state.seeds[:kept], *seeds[kept:]], times=times)


def _layout_of(plan: Plan) -> Layout:
    """What a state must record of a plan, so that its positions can be given the same meaning."""
    setting, order = plan.setting, resuming.order_digest(plan)
    gates = "" if plan.skeleton else f"gates {plan.gates}"
    width = plan.tracing.width
    return Layout(gates, width, order, setting.workers, setting.optimize, setting.shared)
