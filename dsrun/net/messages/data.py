"""The messages that a trainer exchanges with a worker and its runners over a channel.

The first message, one of those named Open..., says what the channel is for. The worker reads it,
and gives the channel to a *runner*: a process that runs the user's pipeline or dataset.

A tf.data runner streams its *part* of an epoch, as far as the trainer's credit goes. A loader's
runner is forked from an *image*, the process that holds the dataset on its host, and answers
requests for *splits*, which are units of work such as one batch. A *chain* numbers a series of
splits of which each goes on where the last one ended.
"""

from typing import Optional, Union

from msgspec import Struct

from dsrun.net.messages import Message
from dsrun.net.messages.forks import Preload
from dsrun.net.messages.status import ProfileEntry
from dsrun.net.messages.trainers import Marks, Receipt
from dsrun.net.messages.workers import GateSizes


class Form(Struct, array_like=True):
    """The type and shape of the numbers in a buffer. It only helps to compress them."""

    dtype: str
    shape: tuple[int, ...]


class Layout(Struct, omit_defaults=True):
    """How to read the buffers that follow a message: as arrays, or as a pickle with a digest."""

    lengths: list[int]  # Before compression.
    shapes: list[tuple[int, ...]] = []
    digest: str = ""
    forms: dict[int, Form] = {}  # Of the large buffers, by their numbers.


class Failure(Message):
    """An exception in a runner, as plain values: many exceptions don't survive pickling."""

    summary: str
    traceback: str = ""
    types: list[tuple[str, str]] = []  # The module and the name of its class and of each base.
    position: int = -1  # Of the sample or record within a split, or payload.WHOLE.
    code: int = 0  # TensorFlow's, for an error of a pipeline.
    lacks: str = ""  # One of the user's modules, of which too little was sent.


class NoRunner(Message):
    """The worker's host can't start a runner for now. Another worker may."""

    reason: str


class Ready(Message):
    """The task is set up, with these `versions` of its packages. Some files were `copied`."""

    versions: dict[str, str] = {}
    copied: list[str] = []


class OpenFileCheck(Message):
    """Opens a channel for one CheckFiles. Only TensorFlow can look at URLs."""

    has_urls: bool


class CheckFiles(Message):
    """Asks whether the worker can read these paths."""

    paths: list[str]


class CheckedFiles(Message):
    """The first path that the worker can't read, and the `cause` if that is known."""

    unreadable: Optional[str]
    cause: str = ""


class OpenProfile(Message):
    """Opens a channel on which the worker says where its runners' time goes in the next seconds."""

    seconds: float


class Profiled(Message):
    """The answer to OpenProfile. `failures` has a line for each runner that is missing from it."""

    entries: list[ProfileEntry]
    failures: list[str] = []


class OpenStream(Message):
    """Opens a channel to the runner of a tf.data job. StartTask follows."""

    job: str


class CacheSpec(Struct):
    """A cache that workers keep, and the gates before it, by their numbers.

    A gate is the place in a graph where its elements are divided among the workers.
    """

    name: str
    gates: dict[int, GateSizes]


class Tracing(Struct):
    """What a runner must know of a graph whose parts may start late, or that labels examples.

    A label gives the ids of an element's examples (see `net.ids`). A head is the start of a
    pipeline, which every worker runs whole, up to the gate that divides it.
    """

    width: int = 0  # Digits in an id. 0 where there are no labels.
    sought: list[int] = []  # The gates whose heads can start at any position.
    repeats: list[tuple[list[int], list[int]]] = []  # That can start at any pass: gates and joins.
    rows_place: int = 0  # Where a pack has one label: the digit that numbers its rows.
    folder: str = ""  # Of relative paths.
    head_files: list[str] = []
    caches: list[CacheSpec] = []


class ConstantValue(Message):
    """One of a graph's large constants. As the answer to NeedConstant, its content follows."""

    dtype: int
    shape: list[int]
    size_bytes: int


class StartTask(Message):
    """Runs one part of an epoch, or joins the ranks that already read it. The graph follows."""

    task: str
    types: list[int]
    packing: str
    compression: Optional[str]
    trainer_id: str
    constants: dict[str, ConstantValue]
    modules: dict[str, str]  # That load the operations which are not TensorFlow's own.
    tracing: Tracing
    proof: str = ""  # Of the graph.


class NeedConstant(Message):
    """The runner lacks one of the graph's large constants."""

    name: str


class Credit(Message):
    """Lets the runner send so many more elements."""

    elements: int
    link_s_per_byte: float


class Elements(Message):
    """`count` elements, whose arrays follow. On an exact stream the last array has their labels.

    `marks` are sent when they have changed. `dropped` has ids that will never give an element.
    """

    layout: Layout
    count: int
    marks: Optional[Marks] = None
    dropped: Optional[Receipt] = None


class EndOfPart(Message):
    """The part has no more elements."""

    dropped: Optional[Receipt] = None


class OpenImage(Message):
    """Opens a channel to a new image, which lasts as long as the channel. LoadTask follows."""

    name: str
    template: str
    preload: Optional[Preload] = None


class OpenLoader(Message):
    """Opens a channel to a new runner. `previous` names the loader's last one on this worker.

    It is forked from the `image`. Without one it runs TensorFlow, and LoadTask follows.
    """

    name: str
    previous: str
    image: str = ""


class NoImage(Message):
    """The answer to OpenLoader where the worker's host has no such image."""


class CodePickled(Message):
    """The first report of the process that pickles a payload: the task and its code can travel."""


class Packed(Message):
    """The second report of the process that pickles a payload. See TaskPayload for the fields."""

    name: str
    template: str
    preload: Optional[Preload]
    size_bytes: int
    regions: list[tuple[int, int, str]]
    versions: dict[str, str]


class RunnerStarted(Message):
    """The worker's answer to OpenLoader, with the previous runner's end if it died."""

    previous_returncode: Optional[int] = None
    last_words: str = ""


class Manifest(Struct):
    """Lists a payload's blobs by name and size, and its buffers by blob number, offset and size."""

    blobs: list[tuple[str, int]] = []
    buffers: list[tuple[int, int, int]] = []


class LoadTask(Message):
    """Gives an image or a runner its task, and asks for the versions of these `packages`.

    The payload's data follows. If that is empty, the last buffer of the manifest has it.
    """

    manifest: Manifest
    proof: str  # Of the data that follows.
    packages: list[str]


class NeedBlob(Message):
    """The runner's host lacks one of the manifest's blobs."""

    number: int


class BlobContent(Message):
    """The answer to NeedBlob. The bytes follow."""

    proof: str


class NeedFile(Message):
    """Asks for one of the payload's files, which this host lacks or may have in another version.

    `name` is the hash of the host's own file, if it has one.
    """

    number: int
    name: str


class FileContent(Message):
    """The answer to NeedFile. The bytes follow, unless the host's own file `is_same`."""

    is_same: bool


class LoadFailed(Message):
    """The answer to LoadTask in place of Ready."""

    failure: Failure


class OpenChain(Message):
    """Tells a runner where a series of splits stands. That position follows, encoded."""

    layout: Layout


class MakeSplit(Message):
    """Asks for one split. The request follows. If `watched`, each position is announced."""

    layout: Layout
    chain: int  # The number of the chain that it belongs to, or negative for a split on its own.
    watched: bool
    link_s_per_byte: float = 0.0


class Logged(Message):
    """A record that the user's code has logged, as the attributes of a logging.LogRecord."""

    record: dict[str, Union[str, int, float, None]]


class Progress(Message):
    """The runner is about to work on this position of a split."""

    position: int
    watched: bool


class Headroom(Struct):
    """A runner's estimates of how many more runners would be of use.

    Its worker could keep so many `runners` like it busy, and `more` would fit in its host's memory.
    """

    runners: int
    more: int


class SplitMade(Message):
    """The answer to MakeSplit. The data follows, and may hold a `failure` in a sample's place."""

    layout: Layout
    making_s: float
    failure: Optional[Failure] = None
    elements: int = 1
    room: Optional[Headroom] = None  # Where the runner has mostly waited.
    needs_replacing: bool = False  # A new runner would take far less memory.


class ReleaseChain(Message):
    """No further split will go on from where this chain's last one ended."""

    chain: int
