"""The agent, which runs the servers of one rank for as long as the coordinator wants them.

A *rank* is one of the service's numbered processes, and the *coordinator* is the one server that
holds the state of the whole service. A rank's servers are its worker and, on some ranks,
TensorFlow's dispatcher; those two are the *roles*. Each is reached through a *gateway*, a port of
the agent's that checks the callers.

The agent polls the coordinator for *orders*, which say what to run. It imports no framework, so it
outlives a server's crash and can say what happened. The servers are forked from *fork servers*,
which are processes that have done the slow imports already. The agent ends with an `Outcome`, whose
status is 0 on request, 1 on failure, and 128 plus the number of a signal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import resource
import secrets
import signal
import socket
from collections.abc import Callable

import msgspec

from dsrun import logs
from dsrun.agent import affinity
from dsrun.agent.events import EventQueue
from dsrun.agent.gateway import Access, Gateway
from dsrun.agent.journal import Journal
from dsrun.agent.supervisor import Supervisor
from dsrun.agent.usage import UsageMonitor
from dsrun.config import moves
from dsrun.config.discovery import running_id, wait_for_return
from dsrun.config.service_config import TfDataServiceConfig, reread
from dsrun.config.service_options import ServiceOptions
from dsrun.errors import DsrunError
from dsrun.net import callers, inner_port, network, routes
from dsrun.net.authentication import Signer
from dsrun.net.calls import Connection
from dsrun.net.messages import Message, agents, launch
from dsrun.net.messages.access import JudgeCallers
from dsrun.net.messages.agents import DISPATCHER, WORKER, Orders, Outcome
from dsrun.net.messages.launch import Leave
from dsrun.net.messages.status import DispatcherInfo, WorkerInfo
from dsrun.net.refusals import Refusals
from dsrun.net.routes import Proxy, Tunnel
from dsrun.process import forking, templates, threads
from dsrun.worker.orders import Setup, Up

_log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0  # Each poll for orders also tells the coordinator that this agent lives.


@dataclasses.dataclass
class LastingState:
    """What a rank keeps when its coordinator is replaced, and it therefore starts a new agent."""

    ports: dict[str, int] = dataclasses.field(default_factory=dict)  # By role.
    # For --affinity: this worker's index among those that divide the host's cores, and their
    # number.
    share: tuple[int, int] | None = None
    # The rank has been told to leave, and so must not join the next coordinator.
    is_leaving: bool = False


@dataclasses.dataclass(frozen=True)
class RankContext:
    """What an agent is told about the process that it runs in.

    `rank` is None for a worker that joins a running service, until the coordinator gives it one. It
    is negative for an agent that runs only a dispatcher.

    An *extra* agent is one that the service did not wait for in order to become ready. Its end
    never ends the service.
    """

    rank: int | None
    options: ServiceOptions
    # The address of the agent's only server, where a platform such as Kubernetes fixes it.
    address: tuple[str, int] | None = None
    # Takes the connections that arrive at a gateway but are meant for this process's coordinator.
    to_coordinator: Callable[[socket.socket], None] | None = None
    verbose: bool = False
    # Tells whoever has started the agent how far it has come.
    report: Callable[[Message], None] = lambda report: None
    leads: bool = False  # Its process runs the coordinator.
    # Tries to hand this process's coordinator on to another rank, and returns whether it has.
    resign: Callable[[], bool] = lambda: False
    is_extra: bool = False
    lasting: LastingState = dataclasses.field(default_factory=LastingState)


def run_agent(config: TfDataServiceConfig, context: RankContext) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError.

    If the service may come back, after a restart or a move, this waits and serves it again.
    """

    may_return = bool(context.options.work_dir) or config.may_move
    while True:
        joined = running_id(config) if may_return else None
        with EventQueue() as events:
            outcome = serve(config, context, events)
        # Only a failure (status 1) can mean that the coordinator was lost. If the same service
        # still answers, the failure was this agent's own. A service that is back before the agent
        # has noticed its end has another id.
        is_over = outcome.status != 1 or not may_return or context.lasting.is_leaving
        if is_over or (joined and joined == running_id(config)):
            return outcome.exit_status()
        _log.warning("%s Waiting %g s for it to come back.", outcome.reason, config.timeout)
        if not wait_for_return(config, is_lasting=bool(context.options.work_dir)):
            return outcome.exit_status()
        config = reread(config)


def serve(config: TfDataServiceConfig, context: RankContext, events: EventQueue) -> Outcome:
    """Run an agent under the present coordinator, and return why it ended.

    Raises DsrunError if the coordinator can't be reached at first, or if the agent fails and the
    coordinator is no longer there to be told. In that second case, an extra agent or one inside a
    trainer returns the failure instead.
    """
    # A log that nobody reads must not hold up the service. A trainer's logging is left alone.
    if not _is_in_trainer(config, context):
        logs.stop_blocking()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # Connections take many descriptors.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The second connection is for long polls, which would hold up reports on the first.
    with moves.connect(config, waits=False) as session, Connection(config) as polls:
        agent = _Agent(config, context, session, events)
        try:
            agent.register()
            threads.start("orders", lambda: agent.poll_orders(polls), events.fail)
            while not (outcome := agent.handle(events.get())):
                pass
            return outcome
        except DsrunError as error:
            return agent.stop(Outcome(1, str(error)))
        finally:
            # Before the session closes, which tells the coordinator that the servers are gone.
            agent.close()


class _Agent:
    """Turns the coordinator's orders into servers, and reports when those start and end."""

    def __init__(
        self,
        config: TfDataServiceConfig,
        context: RankContext,
        session: Connection,
        events: EventQueue,
    ) -> None:
        self.name = "this job" if (context.rank or 0) < 0 else f"rank {context.rank}"
        self.refusals = Refusals()
        self._config = config
        self._context = context
        self._options = context.options
        self._session = session
        self._events = events
        self._cleanup = contextlib.ExitStack()
        self._gateways: dict[str, Gateway] = {}
        self._addresses: dict[str, str] = {}  # Of the servers that have been started.
        self._is_extra = context.is_extra
        self._in_trainer = _is_in_trainer(config, context)
        self._orders = Orders()  # The latest.
        self._is_loaded = False  # Whether the fork servers have finished their imports.
        # The dispatcher that this rank's worker belongs to, and the loopback port through which the
        # worker's gRPC reaches it with a proof of the service's key.
        self._dispatcher: DispatcherInfo | None = None
        self._tunnel: Tunnel | None = None
        self._journal: Journal | None = None
        self._incarnation = ""  # A random id for the worker's latest process.
        self._leaving: Outcome | None = None  # What to end with, once it has begun to leave.
        self._was_signalled = False

    def register(self) -> None:
        """Register with the coordinator, open the servers' ports, and start importing the
        framework.
        """
        context, options = self._context, self._options
        own = [host for _, host in network.own_addresses(options.interfaces)]
        self._hosts = [context.address[0], *own] if context.address else own
        # Agents with the same `machine` share their cores, and may have to divide them.
        machine = f"{network.identity()}/{sorted(os.sched_getaffinity(0))}"
        about = context.rank, socket.gethostname(), os.getpid(), self._hosts, machine
        self._registration = place = self._session.call(
            agents.Register(*about, network.identity(), network.all_hosts())
        )
        access = Access(
            self._config.key,
            lambda waiting: self._session.call(JudgeCallers(waiting)),
            self.refusals,
            place.plain_batches,
            self._config.timeout,
        )
        self._rank = place.rank
        self._supervisor = Supervisor(self, options, self._events, context.verbose)
        # Where the platform fixes the address, the coordinator is reached through the dispatcher's
        # gateway. That port is then needed even if no dispatcher runs, as without TensorFlow.
        has_port = place.runs_dispatcher or bool(context.address and context.leads)
        if has_port:
            self._open_gateway(DISPATCHER, own, access)
        if self._rank >= 0:
            self._open_gateway(WORKER, own, access)
        if place.runs_dispatcher:
            self._journal = Journal(None if self._in_trainer else options.work_dir, place.group)
            self._cleanup.callback(self._journal.close)
            # The dispatcher calls its workers through this proxy, which proves the key for it.
            self._proxy = Proxy(self._find_worker, self._config, self.refusals)
            self._cleanup.callback(self._proxy.close)
        if context.rank is None:
            self.name = f"rank {self._rank}"
            logs.set_rank(self._rank)
        self._forks = forking.context_here(self._find_pool())
        self._cleanup.callback(self._supervisor.close)
        self._usage = UsageMonitor(self._supervisor.process_of, self._events.fail)
        self._cleanup.callback(self._usage.close)
        # The gateway needs the kernel's help to tell which user a caller is, and to keep others off
        # the port of TensorFlow's own server.
        if not (callers.can_tell_users() and (inner_port.can_guard() or not place.has_tensorflow)):
            _log.warning("The kernel of %s %s.", socket.gethostname(), inner_port.UNGUARDED)
        _log.debug("registered; importing the framework", extra=logs.event("loading"))
        context.report(launch.Registered())
        threads.start("import", self._await_imports, self._events.fail)

    def _open_gateway(self, role: str, hosts: list[str], access: Access) -> None:
        """Open the gateway for a role's server.

        It listens on the port that the platform has fixed, or else on its former port if that is
        free.
        """
        context = self._context
        if context.address:
            listener = network.listen(hosts, context.address[1], exactly=True)
        else:
            preferred = context.lasting.ports.get(role) or self._registration.ports[role]
            listener = network.listen(hosts, self._options.port, preferred=preferred)
        self._gateways[role] = gateway = Gateway(
            listener,
            access,
            self._events.fail,
            to_worker=self._hand_off if role == WORKER else None,
            to_coordinator=context.to_coordinator,
        )
        context.lasting.ports[role] = gateway.port
        self._cleanup.callback(gateway.close)

    def _find_pool(self) -> str:
        """The name of the host's pool of fork servers, or of a new one that is this agent's own."""
        if not self._in_trainer and (name := os.environ.get(forking.POOL_VARIABLE)):
            return name
        pool = forking.ForkPool(self._events.fail)
        self._cleanup.callback(pool.close)
        return pool.name

    def _await_imports(self) -> None:
        """Wait, in a thread, until the fork servers for this rank's servers are ready."""
        if self._rank >= 0:
            forking.await_import(templates.PLAIN, self._forks)
        if self._registration.has_tensorflow:
            forking.await_import(templates.TENSORFLOW, self._forks)
        self._events.put(self._on_loaded)

    def _on_loaded(self) -> None:
        self._is_loaded = True
        self._session.call(agents.Loaded(self._rank))
        self._context.report(launch.FrameworkLoaded())
        self._follow_orders()

    def _find_worker(self, address: str) -> WorkerInfo | None:
        return self._session.call(agents.FindWorker(address))

    def _hand_off(self, client: socket.socket, signer: Signer) -> None:
        """Pass a trainer's authenticated connection to the worker, if one is running."""
        if worker := self._supervisor.process_of(WORKER):
            worker.hand_off(client.fileno(), signer)

    def close(self) -> None:
        self._cleanup.close()
        if self._tunnel:
            self._tunnel.close()

    def poll_orders(self, polls: Connection) -> None:
        """Poll the coordinator until it says stop, and queue each change of orders.

        Each poll also carries a heartbeat, and says which users own the connections that the
        coordinator has asked about.
        """
        # `look` is called while a reply is overdue, and ends the connection if it finds that
        # another coordinator has taken over.
        known, look = (
            Orders(),
            moves.move_detector(self._config, polls, self._registration.service_id),
        )
        questions = known.questions
        try:
            while not known.stop:
                answers = {number: callers.users_of(asked) for number, asked in questions.items()}
                poll = agents.PollOrders(
                    self._rank, known, self._heartbeat(), _HEARTBEAT_S, answers
                )
                orders = polls.call(poll, look)
                # Questions are answered in the next poll, and don't count as a change of orders.
                questions, orders.questions = orders.questions, {}
                if orders != known:
                    self._events.put(known := orders)
        except DsrunError:
            # Otherwise a call on the other connection would wait just as long for a lost
            # coordinator.
            self._session.close()
            raise

    def _heartbeat(self) -> agents.AgentHeartbeat:
        gateway = self._gateways.get(WORKER)
        return agents.AgentHeartbeat(
            relayed=bool(gateway and gateway.has_relayed()),
            journal_trouble=self._journal.check() if self._journal else None,
            usage=self._usage.latest,
            refused=self.refusals.total,
        )

    def handle(self, event: object) -> Outcome | None:
        """Act on a signal, an error, an order or a queued step. Returns an outcome if the agent is
        to end.
        """
        if isinstance(event, signal.Signals):
            return self._on_signal(event)
        if isinstance(event, Leave):
            return self._leave(Outcome(128 + signal.SIGTERM, "it was asked to leave"), event)
        if isinstance(event, DsrunError):
            raise event
        if isinstance(event, Orders):
            if event.stop:
                return self._leaving or event.stop
            self._orders = event
            self._follow_orders()
            return None
        assert callable(event)
        return event()

    def _on_signal(self, number: signal.Signals) -> Outcome | None:
        """Leave the service or stop at once. Returns an outcome if the agent is to end."""
        outcome = Outcome(128 + number, f"{self.name} got {number.name}")
        is_repeated, self._was_signalled = self._was_signalled, True
        # SIGTERM takes only this rank out, as when its host shuts down. Ctrl-C stops the whole
        # service, unless this is an extra worker. A second signal does not wait for the trainers.
        if is_repeated or (number == signal.SIGINT and not self._is_extra):
            return self.stop(outcome)
        return self._leave(outcome, Leave())

    def _leave(self, outcome: Outcome, how: Leave) -> Outcome | None:
        """Begin to take this rank out of the service. Returns None if its worker must first serve
        what it holds.
        """
        context = self._context
        context.lasting.is_leaving = True
        # The coordinator's rank can leave only if another rank takes the coordinator over.
        if context.leads or self._in_trainer:
            return outcome if context.resign() else self.stop(outcome)
        # The coordinator refuses if the service can't do without this rank. Otherwise it gives the
        # worker no new work, and later sends the order to stop.
        if not self._session.call(agents.AskToLeave(self._rank, how.is_patient)):
            return self.stop(outcome)
        if not self._leaving:
            _log.info("leaving, once the trainers have read what this worker holds")
        self._leaving = outcome
        return None

    def _follow_orders(self) -> None:
        """Start or end servers as the latest orders require, once the framework is loaded."""
        # `locality` holds the address to advertise, and comes once all ranks have registered.
        if not (self._is_loaded and self._orders.locality):
            return
        if self._registration.runs_dispatcher and DISPATCHER not in self._addresses:
            self._supervisor.start(DISPATCHER)
        if WORKER not in self._gateways:
            return
        before, self._dispatcher = self._dispatcher, self._orders.dispatcher
        if not self._registration.has_tensorflow:
            if WORKER not in self._addresses:
                self._supervisor.start(WORKER)
        elif _generation(before) != _generation(self._dispatcher):
            # The worker starts afresh, since a new dispatcher reuses its predecessor's task ids.
            self._addresses.pop(WORKER, None)
            if self._dispatcher:
                self._supervisor.start(WORKER)
            else:
                self._supervisor.end(WORKER)

    def setup_for(self, role: str, after_failed_start: bool) -> Setup:
        """All that a role's server needs for its next start. A worker's start is announced to the
        coordinator.

        `after_failed_start` says that the last start failed, for which a dispatcher's journal (the
        files from which it recovers its state) may be to blame.
        """
        assert self._orders.locality
        advertise, gateway = self._orders.locality.advertise, self._gateways[role]
        dispatcher = self._find_dispatcher() if role == WORKER else None
        if dispatcher and self._config.dispatcher_side == "training":
            # The dispatcher is on a trainer's host, and TensorFlow there tries only the advertised
            # address. So advertise the one from which this host reaches that one.
            source = network.source_toward(routes.find(dispatcher, self._config.timeout))
            if source in self._hosts and not network.is_loopback(source):
                advertise = source
        address = self._addresses.setdefault(role, network.format_address(advertise, gateway.port))
        setup = Setup(self._config, self._options, self._forks, address)
        if role == DISPATCHER:
            assert self._journal
            setup.journal = self._journal.prepare(suspect=after_failed_start)
            setup.proxy_address = self._proxy.address
            return setup
        setup.incarnation = self._incarnation = secrets.token_hex(6)
        if dispatcher:
            # The tunnel keeps its port through all restarts. If it were closed, another program
            # could take the port while the former worker still calls it.
            self._tunnel = self._tunnel or Tunnel(dispatcher, self._config, self.refusals)
            self._tunnel.server, setup.dispatcher_address = dispatcher, self._tunnel.address
        if self._options.affinity != "none":
            # The first share of the cores is kept under later coordinators. An extra worker was not
            # counted when the cores were divided, and may use them all.
            lasting = self._context.lasting
            if not (self._is_extra or lasting.share):
                lasting.share = self._orders.locality.share
            cores = self._share_of_cores(*lasting.share or (0, 1))
            setup.context = msgspec.structs.replace(self._forks, cores=cores, is_confined=True)
        self._session.call(agents.WorkerStarting(self._rank, address))
        return setup

    def _find_dispatcher(self) -> DispatcherInfo | None:
        """The dispatcher that this rank's worker belongs to, or None if that is gone.

        Only TensorFlow's own readers need a dispatcher, so a worker starts without one too.
        """
        if not self._dispatcher or self._dispatcher.state in ("failed", "lost", "left"):
            return None
        # This call is made only for its error, which explains why a dispatcher can't be reached.
        routes.find(self._dispatcher, self._config.timeout)
        return self._dispatcher

    def _share_of_cores(self, index: int, count: int) -> list[int]:
        allowed = os.sched_getaffinity(0)
        # Only the host's first worker warns, so that it is said once.
        if index == 0 and count > len(allowed):
            _log.warning("%d workers have to share cores on %s.", count, socket.gethostname())
        return affinity.cores_for(self._options.affinity, allowed, index, count)

    def server_up(self, role: str, pid: int, up: Up, restarts: int, is_new: bool) -> None:
        """Point the gateway at a server that has come up, and tell the coordinator.

        `is_new` is false when the same process has only changed its port.
        """
        gateway, address = self._gateways[role], self._addresses[role]
        gateway.server = up
        journal = self._journal if role == DISPATCHER else None
        incarnation = journal.generation if journal else self._incarnation
        route = gateway.route(self._hosts)
        self._session.call(
            agents.ServerUp(self._rank, role, address, pid, route, restarts, incarnation)
        )
        if is_new and restarts:
            event = logs.event("restarted", role=role)
            _log.info("the %s is up again at %s (pid %d)", role, address, pid, extra=event)
        elif is_new and self._is_extra and role == WORKER:
            _log.info("joined as worker %s, at %s", self._rank, address, extra=logs.event("joined"))
            self._context.report(launch.Joined())
        else:
            _log.debug("%s up at %s (pid %d)", role, address, pid)

    def server_down(self, role: str, failure: str, restarts: int, final: bool) -> Outcome | None:
        """Report a server's failure, which is `final` if no restart follows. Returns an outcome if
        the agent is to end.
        """
        self._session.call(agents.ServerDown(self._rank, role, failure, restarts, final))
        # An extra agent has nothing else to do, and once it has ended a platform may replace it.
        if final and self._is_extra:
            return Outcome(1, f"The worker of {self.name} has reached --max-restarts.")
        return self._leaving

    def stop(self, outcome: Outcome) -> Outcome:
        """End this agent, and with it the service, unless the service can do without it."""
        if self._is_extra or self._in_trainer:
            return outcome
        try:
            is_fatal = self._session.call(agents.AgentStopping(self._context.rank, outcome))
        except DsrunError:
            # This raises if the outcome is a failure, since no coordinator is left to report that.
            outcome.exit_status()
        else:
            # The coordinator reports a failure that ends the service. Any other is logged here.
            if outcome.status == 1 and not is_fatal:
                _log.warning("%s", outcome.reason)
        return outcome


def _is_in_trainer(config: TfDataServiceConfig, context: RankContext) -> bool:
    """Whether this agent runs only a dispatcher, inside a trainer's process."""
    return (context.rank or 0) < 0 and config.dispatcher_side == "training"


def _generation(dispatcher: DispatcherInfo | None) -> str | None:
    """A dispatcher's id, which stays the same through restarts in which it recovers its state."""
    return dispatcher.incarnation if dispatcher else None
