"""The command line's options: those of a launch, and those of a service.

Launch options are spelled as in horovodrun, Horovod's launcher. The private functions are click's
callbacks, each of which checks and converts one option's text.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import click

JOURNAL_VARIABLE = "DATASET_JOURNALING_DIR"

# Maps horovodrun's names for the levels to those of the logging module.
_LOG_LEVELS = {
    "TRACE": "DEBUG",
    "DEBUG": "DEBUG",
    "INFO": "INFO",
    "WARNING": "WARNING",
    "ERROR": "ERROR",
    "FATAL": "CRITICAL",
}


def _log_level(_: click.Context, __: click.Parameter, name: str) -> str:
    if name.upper() not in _LOG_LEVELS:
        raise click.BadParameter(f"{name!r} is not one of {', '.join(_LOG_LEVELS)}")
    return _LOG_LEVELS[name.upper()]


def _words(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text or ""))
    except ValueError as error:
        raise click.BadParameter(f"can't split {text!r} into words: {error}") from error


def _variables(_: click.Context, __: click.Parameter, items: Sequence[str]) -> dict[str, str]:
    """The variables of -x, each given as NAME=VALUE, or as NAME for its present value."""
    variables = {}
    for item in items:
        name, has_value, value = item.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise click.BadParameter(f"{name!r} is not a variable name; use NAME or NAME=VALUE")
        if not has_value and name not in os.environ:
            raise click.BadParameter(f"{name} is not set; export it, or give {name}=VALUE")
        variables[name] = value if has_value else os.environ[name]
    return variables


def _absolute(_: click.Context, __: click.Parameter, text: str | None) -> Path | None:
    if text is not None and not text.strip():
        raise click.BadParameter("the path is empty; is a shell variable unset?")
    return None if text is None else Path(os.path.abspath(os.path.expanduser(text)))


def _existing(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> tuple[Path, ...]:
    """The absolute paths, each of which must exist and must not be the root folder."""
    paths = tuple(filter(None, (_absolute(context, option, text) for text in texts)))
    for path in paths:
        if not os.path.exists(path) or path == path.parent:
            raise click.BadParameter(f"{path} is no file or folder that can be copied")
    return paths


def _interfaces(_: click.Context, __: click.Parameter, items: Sequence[str]) -> tuple[str, ...]:
    names = tuple(name.strip() for item in items for name in item.split(","))
    if not all(names):
        raise click.BadParameter("a name is empty; give names or CIDRs, with commas between them")
    return names


def _key_file(context: click.Context, option: click.Parameter, text: str | None) -> Path | None:
    """The absolute path of ssh's private key, which must be readable."""
    path = _absolute(context, option, text)
    # This is checked here because ssh would only warn, and go on with other keys.
    if path and (os.path.isdir(path) or not os.access(path, os.R_OK)):
        raise click.BadParameter(f"{path} is not a file that you can read")
    return path


def config_argument() -> click.Argument:
    return click.Argument(["config"], callback=_absolute)


def offload_options() -> list[click.Parameter]:
    """The options of a command whose torch loaders are offloaded."""
    return [
        click.Option(
            ["--local-workers"],
            type=click.IntRange(min=0),
            metavar="N",
            help="Forks in the trainer that may load while the service is slow; by default an "
            "offloaded loader's num_workers. With 0 they only check, and take over if they must.",
        ),
        click.Option(
            ["--require-offload"], is_flag=True, help="Raise where a loader would stay local."
        ),
    ]


def launch_options() -> list[click.Parameter]:
    """The options that come before a subcommand's name.

    Each is named after its field of LaunchSpec, but for -H, --hostfile and --het-group, from which
    the field `hosts` is worked out.
    """
    return [
        click.Option(
            ["-np", "--num-proc"],
            type=int,
            metavar="N",
            help="Number of ranks to start. Default: one for each slot of the hosts, or else 1.",
        ),
        click.Option(
            ["-H", "--hosts", "host_list"],
            metavar="HOSTS",
            help="Hosts and their slots, as in a:4,b:2. Default: the Slurm allocation's, or "
            "else this host.",
        ),
        click.Option(
            ["-hostfile", "--hostfile"],
            callback=_absolute,
            metavar="FILE",
            help="A file with one host on each line, as in 'a slots=4'.",
        ),
        click.Option(
            ["--sync"],
            is_flag=True,
            help="Copy this Python, its packages and the project's folder to the hosts, which then "
            "need only sshd and rsync.",
        ),
        click.Option(
            ["--sync-path", "sync_paths"],
            multiple=True,
            callback=_existing,
            metavar="PATH",
            help="With --sync: also copy this, such as a folder of data. Can be repeated.",
        ),
        click.Option(
            ["--het-group", "het_groups"],
            type=int,
            multiple=True,
            metavar="N",
            help="Use only this group of a heterogeneous Slurm job. Can be repeated. Default: all.",
        ),
        click.Option(
            ["--min-np", "--min-num-proc"],
            type=int,
            metavar="N",
            help="Make the service elastic: it drains workers that aren't needed, down to N. "
            "Default: -np.",
        ),
        click.Option(
            ["--max-np", "--max-num-proc"],
            type=int,
            metavar="N",
            help="Make the service elastic: it adds workers while trainers wait, up to N. "
            "Default: the hosts' slots.",
        ),
        click.Option(
            ["--host-discovery-script", "discovery_script"],
            callback=_absolute,
            metavar="FILE",
            help="A program that prints the hosts that an elastic service may use now, one on "
            "each line, as in a:4.",
        ),
        click.Option(
            ["--slots-per-host"],
            type=click.IntRange(1),
            metavar="K",
            help="The slots of a host that is named without any. Default: 1.",
        ),
        click.Option(
            ["--blacklist-cooldown-range", "cooldown_range"],
            type=float,
            nargs=2,
            metavar="LO HI",
            help="An elastic service tries a host again LO seconds after losing it, and "
            "doubles that up to HI. Default: 10 600.",
        ),
        click.Option(["-p", "--ssh-port"], type=int, metavar="PORT", help="The hosts' ssh port."),
        click.Option(
            ["-i", "--ssh-identity-file"],
            callback=_key_file,
            metavar="FILE",
            help="The private key for ssh.",
        ),
        click.Option(
            ["--network-interface", "--network-interfaces", "interfaces"],
            multiple=True,
            callback=_interfaces,
            metavar="NAMES",
            help="Use only these interfaces: names or CIDRs, with commas between them. With lo, "
            "a service stays on its host.",
        ),
        click.Option(
            ["--start-timeout", "start_timeout_s"],
            type=float,
            default=30,
            envvar="HOROVOD_START_TIMEOUT",
            show_envvar=True,
            show_default=True,
            metavar="S",
            help="Seconds that hosts may take to answer, and then the ranks to start.",
        ),
        click.Option(
            ["--mpi", "require_mpi"],
            is_flag=True,
            help="Fail where there is no MPI, instead of starting the ranks without it.",
        ),
        click.Option(
            ["--mpi-args"], callback=_words, metavar="ARGS", help="More arguments for mpiexec."
        ),
        click.Option(
            ["--binding-args"],
            callback=_words,
            metavar="ARGS",
            help="mpiexec's arguments for binding ranks to cores. Default: no binding.",
        ),
        click.Option(
            ["-x", "variables"],
            multiple=True,
            callback=_variables,
            metavar="NAME[=VALUE]",
            help="Give the ranks this environment variable. Can be repeated.",
        ),
        click.Option(
            ["--output-filename", "output_folder"],
            callback=_absolute,
            metavar="DIR",
            help="Also write each rank's output to DIR/rank.N/stdout and DIR/rank.N/stderr.",
        ),
        click.Option(
            ["--log-level"],
            callback=_log_level,
            default="INFO",
            show_default=True,
            metavar="LEVEL",
            help=f"The least severe messages to show: {', '.join(_LOG_LEVELS)}.",
        ),
        click.Option(
            ["--log-format"],
            type=click.Choice(["text", "json"]),
            default="text",
            show_default=True,
            help="With json, each log line is one JSON object.",
        ),
        click.Option(
            ["-prefix-timestamp", "--prefix-output-with-timestamp", "timestamps"],
            is_flag=True,
            help="Start each line of output with the time.",
        ),
        click.Option(
            ["--verbose"], is_flag=True, help="Show debug messages and TensorFlow's own output."
        ),
        click.Option(["--dry-run"], is_flag=True, help="Print what would be started, and exit."),
    ]


def _byte_count(text: str | int) -> int:
    """The number of bytes in a size such as 512M or 2G."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", str(text).strip().upper())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 512M or 2G")
    # The unit's position in " KMGT" is its power of 1024.
    return int(Decimal(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _work_dir(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    # `dsrun serve` takes a URL too, which only TensorFlow opens.
    return text if text is None or "://" in text else str(_absolute(context, option, text))


def service_options() -> list[click.Parameter]:
    """The options of a service, each named after its field of ServiceOptions."""
    return [
        click.Option(
            ["--dispatchers"],
            type=int,
            default=1,
            show_default=True,
            metavar="N",
            help="Number of dispatchers. The ranks are divided evenly among them.",
        ),
        click.Option(
            ["--dispatcher-side"],
            type=click.Choice(["compute", "training"]),
            default="compute",
            show_default=True,
            help="Where the dispatchers run: here, or in the trainers' tf_data_service().",
        ),
        click.Option(
            ["--timeout", "timeout_s"],
            type=float,
            default=60,
            show_default=True,
            metavar="S",
            help="Seconds that the service's parts and its trainers wait for each other, not "
            "counting the loading of TensorFlow.",
        ),
        click.Option(
            ["--port"],
            type=int,
            metavar="FIRST",
            help="Use the first free ports from this one on, for firewalls. Default: any.",
        ),
        click.Option(
            ["--allow"],
            multiple=True,
            metavar="CIDR",
            help="Let every user at this address or network in without the key. Can be repeated.",
        ),
        click.Option(
            ["--encrypt"],
            is_flag=True,
            help="Also close TensorFlow's own gRPC, which is plain text, to other hosts than those "
            "of --allow. All else is encrypted anyway.",
        ),
        click.Option(
            ["--no-encrypt"],
            is_flag=True,
            help="Let batches, and nothing else, cross a network that you trust in plain text.",
        ),
        click.Option(
            ["--import", "imports"],
            multiple=True,
            metavar="MODULE",
            help="Import this module in every runner, for its file systems or ops. Can be "
            "repeated.",
        ),
        click.Option(
            ["--affinity"],
            type=click.Choice(["none", "cores", "numa"]),
            default="none",
            show_default=True,
            help="Give each of a host's workers its own cores or NUMA nodes.",
        ),
        click.Option(
            ["--cache-size", "cache_bytes"],
            type=_byte_count,
            default="1G",
            show_default=True,
            metavar="SIZE",
            help="Memory on each worker for each job's cache(), or for its stream with trainer_id.",
        ),
        click.Option(
            ["--work-dir"],
            callback=_work_dir,
            envvar=JOURNAL_VARIABLE,
            metavar="DIR",
            help="Keep the journal and the key here, so that trainers go on when the service is "
            f"started again. Default: {JOURNAL_VARIABLE}, or else a temporary folder.",
        ),
        click.Option(
            ["--max-restarts"],
            type=int,
            default=10,
            show_default=True,
            metavar="N",
            help="Give up on a server after this many restarts. Ten minutes without a failure "
            "reset the count.",
        ),
        click.Option(
            ["--max-runners"],
            type=int,
            metavar="N",
            help="The most processes that a worker runs for one Python loader. Default: one, and "
            "up to 128 while its samples wait, as for a network, and more make it faster.",
        ),
        click.Option(
            ["--idle-timeout", "idle_timeout_s"],
            type=float,
            metavar="S",
            help="Stop once all trainers have been gone for this many seconds. Default: never.",
        ),
        click.Option(
            ["--metrics-port"],
            type=int,
            metavar="PORT",
            help="Serve the figures of `dsrun status` to Prometheus, on the coordinator's host.",
        ),
        click.Option(
            ["--metrics-allow"],
            multiple=True,
            metavar="CIDR",
            help="Let this address or network read the metrics, and nothing else. Can be repeated.",
        ),
    ]
