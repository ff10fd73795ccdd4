"""Prints docs/cli.md, from the click commands. `make docs` runs it."""

from __future__ import annotations

import inspect

import click

from dsrun.cli.main import dsrun
from dsrun.cli.rank import compute_worker

_OPENING = """\
# Command line

<!-- Generated from the click commands by `make docs`. -->
"""

_CLOSING = """\
## Exit status

| status | meaning |
| --- | --- |
| 0 | Success, or the service was ended by `dsrun stop` or `shutdown()`. |
| 1 | A failure. `status` and `stop` also give it where no service answers. |
| 2 | Wrong usage. |
| 128 + N | Signal N ended the job: 130 after Ctrl-C, 143 after SIGTERM. |
| any | With a `COMMAND`: its status, or that of the first rank that failed. |

## Output

Logs go to standard error. What a rank prints keeps its stream and gets the rank as a prefix, as
in `[1] text`. With `--log-format json` such a line becomes an object with `rank`, `stream` and
`message`. The command after `--` keeps the launcher's own input and output, untouched.

## MPI

dsrun asks mpi4py which library it loads, and looks for that library's `mpiexec` beside it, in the
Python environment, and then on `PATH`. Without mpi4py it takes the first `mpiexec` in those places.
Open MPI 4 and 5 and MPICH work. With none, dsrun says so and starts the ranks itself; they then
find their place in `DSRUN_RANK` and `DSRUN_SIZE`.

Neither MPI has a setting that keeps `mpiexec`'s own ports to loopback. On one host, dsrun ties them
to the loopback device as soon as the ranks have started, which needs Linux 5.6 and permission to
trace one's own children. `--verbose` says when that is refused. For several hosts, see
[hosts.md](hosts.md).

## Stopping

On a signal, the command after `--` gets it first, and 10 s to end while the service still runs.
Then the ranks get SIGTERM and 10 s. What remains after that is killed, and a second signal skips
these waits. After `kill -9` of the launcher a watchdog ends every process of the job, detached
ones included.

After `dsrun stop` or `shutdown()`, dsrun waits for a command that still runs, however long it
takes, and exits with its status. So a trainer can call `shutdown()` and then save its model.

The workers of `dsrun join` get the service's `--timeout` more, to hand over what they hold.
"""


def render() -> str:
    """The whole page, as Markdown."""
    root = click.Context(dsrun, info_name="dsrun")
    contexts = [root]
    contexts += [click.Context(command, root, name) for name, command in dsrun.commands.items()]
    contexts += [click.Context(compute_worker, info_name="python -m dsrun.compute_worker")]
    return "\n".join([_OPENING, *map(_section, contexts), _CLOSING])


def _section(context: click.Context) -> str:
    """One command's usage, help and table of options."""
    command = context.command
    path = f"dsrun {context.info_name}" if context.parent else context.info_name
    lines = [f"## {path}", "", "```", " ".join([str(path), *command.collect_usage_pieces(context)])]
    lines += ["```", "", inspect.cleandoc(command.help or "").replace("\b\n", "")]
    options = [
        item for item in command.params if isinstance(item, click.Option) and not item.hidden
    ]
    if options:
        lines += ["", "| option | default | meaning |", "| --- | --- | --- |", *map(_row, options)]
    return "\n".join(lines) + "\n"


def _row(option: click.Option) -> str:
    value = option.metavar or "\\|".join(getattr(option.type, "choices", ()))
    default = f"`{option.default}`" if option.show_default else ""
    return f"| `{' '.join([', '.join(option.opts), value]).strip()}` | {default} | {option.help} |"


if __name__ == "__main__":
    print(render(), end="")
