"""The messages that a trainer exchanges with a worker and its runners over a channel.

The first message on that connection, one of those named Open..., says what it is for. The worker
reads it, and gives the channel to a *runner*: a process that runs the user's pipeline or dataset.
Data that is said to follow a message comes as raw buffers. A `proof` is the SHA-256 of such data.

A tf.data runner streams its *part* of an epoch, as far as the trainer's credit goes. A *gate* is
where the pipeline's elements are divided among the parts, and a *pass* is one round of a repeated
input. A stream is *exact* if each element has a *label*, which gives the ids of its examples.

A loader's runner is forked from an *image*, the process that holds the dataset on its host. The
image is sent the *payload*, which is the pickled task with its large buffers, and those travel in
*blobs* that are named by their content. The runner answers requests for *splits*, which are units
of work such as one batch. A *chain* numbers a series of splits of which each goes on where the last
one ended.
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
    """A cache() that workers keep, and the gates before it, by their numbers."""

    name: str
    gates: dict[int, GateSizes]


class Tracing(Struct):
    """What a runner must know of a graph whose parts may start late, or that labels examples.

    A *head* is the start of a pipeline, which every worker runs whole, up to the gate that divides
    it. At a *join*, the parts pool their last few examples, so that only one batch is short. An id
    is a row of numbers, its digits (see `net.ids`).
    """

    width: int = 0  # Digits in an id. 0 where there are no labels.
    sought: list[int] = []  # The gates whose heads can start at any position.
    # For each repeat() that can start at any pass: the numbers of its gates and of its joins.
    repeats: list[tuple[list[int], list[int]]] = []
    # Where several rows travel under one label, this is the digit that numbers those rows.
    rows_place: int = 0
    folder: str = ""  # The folder that relative paths start from.
    head_files: list[str] = []  # The files that the heads read, so that a change is noticed.
    caches: list[CacheSpec] = []


class ConstantValue(Message):
    """One of a graph's large constants. As the answer to NeedConstant, its content follows."""

    dtype: int
    shape: list[int]
    size_bytes: int


class StartTask(Message):
    """Runs one part of an epoch, or joins the ranks that already read it. The graph follows."""

    task: str
    types: list[int]  # TensorFlow's number for the type of each of an element's arrays.
    packing: str  # How several elements are put into one message. See `net.arrays`.
    compression: Optional[str]
    trainer_id: str  # Set where several trainers share a stream's elements through a cache.
    constants: dict[str, ConstantValue]
    modules: dict[str, str]  # The modules that load the operations which are not TensorFlow's own.
    tracing: Tracing
    proof: str = ""  # Of the graph.


class NeedConstant(Message):
    """The runner lacks one of the graph's large constants."""

    name: str


class Credit(Message):
    """Lets the runner send so many more elements.

    `link_s_per_byte` is the network's measured speed, by which the runner decides on compression.
    """

    elements: int
    link_s_per_byte: float


class Elements(Message):
    """`count` elements, whose arrays follow. On an exact stream the last array has their labels.

    `marks` say how far the part has got at each gate, and are sent when they have changed.
    `dropped` has ids that will never give an element, such as those that a filter has removed.
    """

    layout: Layout
    count: int
    marks: Optional[Marks] = None
    dropped: Optional[Receipt] = None


class EndOfPart(Message):
    """The part has no more elements."""

    dropped: Optional[Receipt] = None


class OpenImage(Message):
    """Opens a channel to a new image, which lasts as long as the channel. LoadTask follows.

    `template` and `preload` say which modules the image is to start with (see `forks`).
    """

    name: str
    template: str
    preload: Optional[Preload] = None


class OpenLoader(Message):
    """Opens a channel to a new runner. `previous` names the loader's last one on this worker.

    The runner is forked from the `image` of that name. With no image, it is a TensorFlow runner for
    an ordered tf.data stream, and LoadTask follows.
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
    """The worker's answer to OpenLoader or OpenImage.

    If the loader's previous runner died, this has its return code and the end of its output.
    """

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
    """Asks for one split. The request follows.

    If `watched`, the runner sends Progress before each sample, so that a crash can be traced to
    one.
    """

    layout: Layout
    chain: int  # The number of the chain that it belongs to, or negative for a split on its own.
    watched: bool
    link_s_per_byte: float = 0.0  # As in Credit.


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
    room: Optional[Headroom] = None  # Set if the runner has mostly waited, as for a network.
    needs_replacing: bool = False  # A new runner would take far less memory.


class ReleaseChain(Message):
    """No further split will go on from where this chain's last one ended."""

    chain: int
