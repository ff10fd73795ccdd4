"""The main program of `dsrun serve`: one dispatcher or worker, as the environment's variables say.

A platform such as Kubernetes starts each process, so there is no launcher and no config file. The
process with the dispatcher's role also runs the service's coordinator, on the same port. Each
process runs an *agent*, which starts and restarts the server of its role.
"""

from __future__ import annotations

import dataclasses
import signal

from dsrun import logs
from dsrun.agent import agent
from dsrun.agent.events import EventQueue
from dsrun.config import roles
from dsrun.config.discovery import wait_for_answer
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.hosting import host_role
from dsrun.errors import ConfigError
from dsrun.net import calls
from dsrun.net.authentication import KEY_VARIABLE, LEAST_KEY_BYTES, NO_KEY
from dsrun.net.messages.agents import DISPATCHER, dispatcher_only


@calls.as_part_of_a_service()
def run_role(options: ServiceOptions, *, verbose: bool = False) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError."""
    layout = roles.from_environment()
    if layout is None or layout.role is None:
        raise ConfigError(
            "The environment gives this process no role in a data service. Set DSRUN_DISPATCHER "
            "and DSRUN_ROLE, or SPEC_TYPE, HAS_READERS and TASK_TYPE, or TF_CONFIG; or use "
            "`dsrun compute`."
        )
    config = dataclasses.replace(layout.config(options.timeout_s), encrypt=options.encrypt)
    if options.encrypt and (config.key == NO_KEY or len(config.key) < LEAST_KEY_BYTES):
        raise ConfigError(
            f"--encrypt needs a {KEY_VARIABLE} of {LEAST_KEY_BYTES} characters or more, the same "
            "in every process of the job. `openssl rand -hex 32` makes one."
        )
    if config.key == NO_KEY and not options.allow:
        raise ConfigError(
            f"Anyone who can reach a data service can run code on it. Set {KEY_VARIABLE} to "
            "the same secret in every process of the job, or name its network with --allow CIDR."
        )
    # The platform always fixes the dispatcher's port, and a worker's if `layout.own` has its
    # address.
    has_port = layout.role == DISPATCHER or layout.own
    if (
        options.dispatchers != 1
        or (options.port and has_port)
        or options.dispatcher_side != "compute"
    ):
        raise ConfigError(
            f"The environment ({layout.platform}) fixes the dispatcher and the ports. "
            "Leave out --dispatchers, --dispatcher-side and --port."
        )
    if layout.role == DISPATCHER:
        config = dataclasses.replace(
            config, workers_per_dispatcher=options.least_workers or layout.workers
        )
        with EventQueue() as events, host_role(config, options) as hosted:
            context = agent.RankContext(
                dispatcher_only(0), options, layout.dispatcher, hosted.adopt, verbose, leads=True
            )
            agent.serve(hosted.config, context, events)
        return hosted.outcome.result().exit_status()
    if layout.index is not None:
        logs.set_rank(layout.index)
    try:
        wait_for_answer(config, None)  # The platform may take any time to place the dispatcher.
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    # Workers count as extra: each may come and go without ending the service.
    context = agent.RankContext(layout.index, options, layout.own, verbose=verbose, is_extra=True)
    return agent.run_agent(config, context)
