"""Random pipelines give through 1 to 3 workers what they give locally.

At random points of an epoch a worker or a runner is killed, and the state is saved and resumed on
another service. DSRUN_TEST_PIPELINES sets how many, and DSRUN_TEST_SEED which ones.
"""

import collections
import contextlib
import itertools
import json
import math
import os
import signal
import tempfile

import hypothesis
import pytest
import tensorflow as tf
from tensorflow.core.framework import dataset_metadata_pb2

import dsrun
from dsrun.frameworks.tensorflow.graph.nodes import walk
from dsrun.frameworks.tensorflow.plan import resuming
from dsrun.frameworks.tensorflow.plan.common.caches import may_stay_unfilled, repeating_errors
from dsrun.frameworks.tensorflow.plan.common.operations import Functions, Kind, kind_of
from dsrun.frameworks.tensorflow.plan.common.plan import OrderCapableReader, Setting
from dsrun.frameworks.tensorflow.plan.common.seeds import redraws, repeated_nodes
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.trainer.ordered import shuffles
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import Shuffles
from tests.frameworks.tensorflow.plan import recipes
from tests.support import running_service, wait_until
from tests.support.data import in_parallel, listed, plain
from tests.support.processes import runners_of

pytestmark = pytest.mark.faults

PIPELINES = int(os.environ.get("DSRUN_TEST_PIPELINES", 15))
SEED = int(os.environ.get("DSRUN_TEST_SEED", 1))


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("service") for ranks in (1, 2, 3)}
    starts = [running_service(f, ranks, "--max-restarts", 10**6) for ranks, f in folders.items()]
    with contextlib.ExitStack() as stack:
        yield dict(zip(folders, in_parallel(stack.enter_context, starts)))


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    recipes.write_files(folder)

    def builder(recipe, kept=()):
        # The uses of one shuffle get orders of their own, but not always the local ones.
        anew = "twice" not in repr(recipe)
        return recipes.Builder(folder, tempfile.mkdtemp(dir=folder), kept, anew)

    return builder


@pytest.fixture(scope="module")
def build(builder):
    return lambda recipe, kept=(): builder(recipe, kept).build(recipe)


def unpadded(value):
    if not isinstance(value, tuple):
        return value
    return tuple(part for part in map(unpadded, value) if part)


def examples(elements):
    """The rows of the batches, without their padding."""
    found = collections.Counter()
    for element in elements:
        found.update(unpadded(element) if isinstance(element, tuple) else [element])
    return found


def names_of_mixed_batches(plan):
    nodes = [node for node in walk(plan.original) if node.name in plan.mixed]
    metadata = [node.attrs["metadata"].s for node in nodes if "metadata" in node.attrs]
    return {dataset_metadata_pb2.Metadata.FromString(data).name.decode() for data in metadata}


def tail_of(plan):
    return set(walk(plan.original)) - set(walk(plan.sent))


def repeats_a_shuffle(plan):
    """On the workers, or from the trainer through a cache that may never be filled."""
    may_stop = plan.has_tail and may_stay_unfilled(
        plan.original, plan.sent, Functions(plan.library)
    )
    on_workers = any(seeds.offset < 0 < seeds.stride for seeds in plan.seeds)
    return on_workers or (may_stop and redraws(plan.original))


def batches_in_trainer(plan):
    """Those are made from the elements in the order in which they arrived."""
    return any(kind_of(node.op) is Kind.BATCH for node in tail_of(plan))


many_pipelines = hypothesis.settings(
    max_examples=PIPELINES,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],  # Shrinking would take hours, and recipes are short.
    suppress_health_check=list(hypothesis.HealthCheck),
)


@pytest.mark.timeout(180 + 15 * PIPELINES)
@hypothesis.seed(SEED)
@many_pipelines
@hypothesis.given(recipes.default_cases)
def test_default_arguments_give_the_local_epochs(services, builder, case):
    recipe, workers, is_endless = case

    def epochs(send):
        dataset = (state := builder(recipe)).build(recipe)
        dataset = send(dataset.repeat().take(70) if is_endless else dataset)
        return [(state.begin(epoch), listed(dataset))[1] for epoch in range(3)]

    def send(dataset):
        plans.append(
            make_plan(
                dataset,
                Setting(workers, packs=True, reader=OrderCapableReader(), wants_labels=True),
            )
        )
        return dsrun.send_to_data_service(dataset, services[workers].config)

    plans = []
    try:
        wanted, again = (epochs(lambda dataset: dataset) for _ in range(2))
    except tf.errors.OpError:
        hypothesis.reject()
    try:
        arrived = epochs(send)
    except dsrun.PipelineError as error:
        assert "ignore_errors before the cache" in str(error)  # The only refusal within reach.
        hypothesis.reject()
    hypothesis.event("ordered" if (plan := plans[0]).skeleton else "unordered")
    hypothesis.assume(not repeating_errors(plan.sent, plan.removed))  # It warns of that.
    if counts_no_draws(plan):
        hypothesis.event("with other draws after the first epoch")
        del wanted[1:], again[1:], arrived[1:]
    repeats = wanted == again and not any(step[0] in recipes.UNSEEDED for step in recipe[1])

    def compared(run):
        return [epoch if repeats else collections.Counter(epoch) for epoch in run[: len(arrived)]]

    if compared(arrived) != compared(wanted):
        # Local runs can differ too, as where reading ahead may or may not fill a cache.
        others = (epochs(lambda dataset: dataset) for _ in range(30))
        wanted = next((run for run in others if compared(run) == compared(arrived)), wanted)
        hypothesis.event("equal to another local run")
    assert compared(arrived) == compared(wanted)


def counts_no_draws(plan):
    """Whether only running it would tell how often an epoch starts one of its repeated shuffles."""
    if not (plan.skeleton and repeats_a_shuffle(plan)):
        return False
    return shuffles.UNKNOWN in shuffles.starts_after_pass(
        plan.work, Shuffles(plan, None).counts, math.inf
    )


@pytest.mark.timeout(180 + 15 * PIPELINES)
@hypothesis.seed(SEED)
@many_pipelines
@hypothesis.given(recipes.cases)
def test_the_same_elements(services, build, case):
    compare(services, build, *case)


def compare(services, build, recipe, workers, optimize, ordered, epochs, chance):
    def epochs_of(dataset):
        return [listed(dataset) for _ in range(epochs)]

    local = build(recipe)
    try:
        wanted = epochs_of(local)
    except tf.errors.OpError:
        hypothesis.reject()
    dataset = build(recipe)
    try:
        setting = Setting(
            workers,
            optimize=optimize,
            packs=True,
            reader=OrderCapableReader(ordered),
            wants_labels=True,
        )
        plan = make_plan(dataset, setting)
    except dsrun.PipelineError as error:
        assert "ignore_errors before the cache" in str(error)  # The only refusal within reach.
        hypothesis.event("refused")
        hypothesis.reject()
    if caches := repeating_errors(plan.sent, plan.removed):  # It warns of all but the first pass.
        hypothesis.event("with errors before a cache")
        is_repeated = repeated_nodes(plan.original) & {cache.name for cache in caches}
        hypothesis.assume(not is_repeated and "twice" not in repr(recipe))
        del wanted[1:]
    note(plan)
    undropped = epochs_of(build(recipe, names_of_mixed_batches(plan))) if plan.mixed else wanted
    if repeats_a_shuffle(plan):
        del wanted[1:]  # A repeated shuffle follows the local one only in the first epoch.

    def send(workers):
        # A path is part of a pipeline, and each build gives its files new ones.
        anew = dataset if any(step[0] in recipes.LAST for step in recipe[1]) else build(recipe)
        wait_until(lambda: len(serving(services[workers])) == workers, 60)
        config = services[workers].config
        return dsrun.send_to_data_service(anew, config, optimize=optimize, ordered=ordered)

    def read(length):
        """An epoch, through as much as the plan promises to outlast."""
        nonlocal sent, workers
        arrived, iterator = [], iter(sent)
        for step, fault in sorted((chance.randint(0, length), fault) for fault in faults):
            arrived += map(plain, itertools.islice(iterator, step - len(arrived)))
            if fault == "kill":
                kill_one(services[workers], chance)
            else:
                state, workers = json.dumps(sent.state_dict()), chance.randint(1, 3)
                (sent := send(workers)).load_state_dict(json.loads(state))
                iterator = iter(sent)
        return arrived + listed(iterator)

    sent, troubled = send(workers), chance.randrange(len(wanted))
    promised = ["kill"] * (not plan.inexact) + ["resume"] * (not resuming.why_not_resumable(plan))
    if plan.is_sure_of(int(local.cardinality())):
        assert sent.cardinality() == local.cardinality()
    for epoch, (elements, offered) in enumerate(zip(wanted, undropped)):
        faults = promised if epoch == troubled else []
        arrived = read(len(elements))
        if faults and plan.mixed and recipes.has_uneven_windows(recipe):
            assert not examples(arrived) - examples(offered)
            assert sum(examples(arrived).values()) >= sum(examples(elements).values())
            continue
        assert len(arrived) == len(elements)
        assert sent.cardinality() in (tf.data.UNKNOWN_CARDINALITY, len(arrived))
        if plan.skeleton and not any(step[0] in recipes.UNSEEDED for step in recipe[1]):
            assert arrived == elements
        elif not plan.mixed and (plan.skeleton or not batches_in_trainer(plan)):
            assert collections.Counter(arrived) == collections.Counter(elements)
        else:  # As many examples are dropped as locally, though they may be other ones.
            assert not examples(arrived) - examples(offered)
            assert sum(examples(arrived).values()) == sum(examples(elements).values())


def serving(service):
    return [worker for worker in service.status()["workers"] if worker["state"] == "up"]


def kill_one(service, chance):
    """A worker that keeps dying is restarted ever later, so it is its runners every other time."""
    victim = chance.choice(wait_until(lambda: serving(service), 60))
    for pid in [victim["pid"]] if chance.random() < 0.5 else [r.pid for r in runners_of(victim)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def note(plan):
    if plan.inexact:
        hypothesis.event(f"not exact: {plan.inexact}")
    elif why := resuming.why_not_resumable(plan):
        hypothesis.event(f"exact, without a state: {why}")
    hypothesis.event("ordered" if plan.skeleton else "unordered")
    if plan.one_worker:
        hypothesis.event("on one worker")
    if any("on one worker" in warning for warning in plan.warnings):
        hypothesis.event("with costly work on one worker")
    if plan.mixed:
        hypothesis.event("with joined batches")
