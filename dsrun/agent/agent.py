"""An agent: runs one rank's servers, and lives as long as its session with the coordinator.

The servers are the rank's worker and, on some ranks, TensorFlow's dispatcher; those two are the
*roles*. The agent polls the coordinator for *orders*, which say what to run. It imports no
framework, so it outlives a server's crash and can say what happened.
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
    """What a rank keeps from one coordinator to the next."""

    ports: dict[str, int] = dataclasses.field(default_factory=dict)  # By role.
    share: tuple[int, int] | None = None  # Of its host's cores.
    is_leaving: bool = False


@dataclasses.dataclass(frozen=True)
class RankContext:
    """What an agent is told about the process that it runs in.

    An *extra* worker has no rank until the coordinator gives one. An agent that runs only a
    dispatcher has a negative rank.
    """

    rank: int | None
    options: ServiceOptions
    address: tuple[str, int] | None = None  # Of its one server, where the platform fixes that.
    to_coordinator: Callable[[socket.socket], None] | None = None  # Where they share a port.
    verbose: bool = False
    # Tells whoever has started the agent how far it has come.
    report: Callable[[Message], None] = lambda report: None
    leads: bool = False  # Its process runs the coordinator.
    # For one that leads. Returns True if the coordinator has ended, to go on in another rank.
    resign: Callable[[], bool] = lambda: False
    is_extra: bool = False  # The service was ready without it.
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
        # A service can be back before this agent has noticed its end. It then has another id.
        is_over = outcome.status != 1 or not may_return or context.lasting.is_leaving
        if is_over or (joined and joined == running_id(config)):
            return outcome.exit_status()
        _log.warning("%s Waiting %g s for it to come back.", outcome.reason, config.timeout)
        if not wait_for_return(config, is_lasting=bool(context.options.work_dir)):
            return outcome.exit_status()
        config = reread(config)


def serve(config: TfDataServiceConfig, context: RankContext, events: EventQueue) -> Outcome:
    """Run the agent, and return why it ended. Raises if the coordinator is lost."""
    if not _is_in_trainer(config, context):
        logs.stop_blocking()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # Each trainer and worker takes a few.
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
        self._is_loaded = False
        self._dispatcher: DispatcherInfo | None = None  # That this rank's worker belongs to.
        self._tunnel: Tunnel | None = None  # To that dispatcher.
        self._journal: Journal | None = None
        self._incarnation = ""  # Of the worker's latest process.
        self._leaving: Outcome | None = None
        self._was_signalled = False

    def register(self) -> None:
        """Register with the coordinator, open the servers' ports, and start importing the
        framework.
        """
        context, options = self._context, self._options
        own = [host for _, host in network.own_addresses(options.interfaces)]
        self._hosts = [context.address[0], *own] if context.address else own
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
        has_port = place.runs_dispatcher or bool(context.address and context.leads)
        if has_port:
            self._open_gateway(DISPATCHER, own, access)
        if self._rank >= 0:
            self._open_gateway(WORKER, own, access)
        if place.runs_dispatcher:
            self._journal = Journal(None if self._in_trainer else options.work_dir, place.group)
            self._cleanup.callback(self._journal.close)
            self._proxy = Proxy(self._find_worker, self._config, self.refusals)
            self._cleanup.callback(self._proxy.close)
        if context.rank is None:
            self.name = f"rank {self._rank}"
            logs.set_rank(self._rank)
        self._forks = forking.context_here(self._find_pool())
        self._cleanup.callback(self._supervisor.close)
        self._usage = UsageMonitor(self._supervisor.process_of, self._events.fail)
        self._cleanup.callback(self._usage.close)
        if not (callers.can_tell_users() and (inner_port.can_guard() or not place.has_tensorflow)):
            _log.warning("The kernel of %s %s.", socket.gethostname(), inner_port.UNGUARDED)
        _log.debug("registered; importing the framework", extra=logs.event("loading"))
        context.report(launch.Registered())
        threads.start("import", self._await_imports, self._events.fail)

    def _open_gateway(self, role: str, hosts: list[str], access: Access) -> None:
        """Listen for a role's server, on the port that it had before if that is free."""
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
                questions, orders.questions = orders.questions, {}
                if orders != known:
                    self._events.put(known := orders)
        except DsrunError:
            self._session.close()  # Or a call on it would wait just as long.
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
        outcome = Outcome(128 + number, f"{self.name} got {number.name}")
        is_repeated, self._was_signalled = self._was_signalled, True
        # SIGTERM takes only this rank out, as when its host shuts down. Ctrl-C stops the service.
        if is_repeated or (number == signal.SIGINT and not self._is_extra):
            return self.stop(outcome)
        return self._leave(outcome, Leave())

    def _leave(self, outcome: Outcome, how: Leave) -> Outcome | None:
        """Begin to take this rank out of the service. Returns None if its worker must first serve
        what it holds.
        """
        context = self._context
        context.lasting.is_leaving = True
        if context.leads or self._in_trainer:
            return outcome if context.resign() else self.stop(outcome)
        if not self._session.call(agents.AskToLeave(self._rank, how.is_patient)):
            return self.stop(outcome)
        if not self._leaving:
            _log.info("leaving, once the trainers have read what this worker holds")
        self._leaving = outcome
        return None

    def _follow_orders(self) -> None:
        """Start or end servers as the latest orders require, once the framework is loaded."""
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
            # A dispatcher without the former's journal gives out the same task numbers again.
            self._addresses.pop(WORKER, None)
            if self._dispatcher:
                self._supervisor.start(WORKER)
            else:
                self._supervisor.end(WORKER)

    def setup_for(self, role: str, after_failed_start: bool) -> Setup:
        """All that a role's server needs for its next start. A worker's start is announced to the
        coordinator.
        """
        assert self._orders.locality
        advertise, gateway = self._orders.locality.advertise, self._gateways[role]
        dispatcher = self._find_dispatcher() if role == WORKER else None
        if dispatcher and self._config.dispatcher_side == "training":
            # The trainer reads with TensorFlow, which tries no other address than this one.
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
            # One port for all restarts: a worker that is ending must not find it in other hands.
            self._tunnel = self._tunnel or Tunnel(dispatcher, self._config, self.refusals)
            self._tunnel.server, setup.dispatcher_address = dispatcher, self._tunnel.address
        if self._options.affinity != "none":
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
        routes.find(self._dispatcher, self._config.timeout)  # Which says if it can't be reached.
        return self._dispatcher

    def _share_of_cores(self, index: int, count: int) -> list[int]:
        allowed = os.sched_getaffinity(0)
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
        if final and self._is_extra:  # It has nothing else to do, and a platform may replace it.
            return Outcome(1, f"The worker of {self.name} has reached --max-restarts.")
        return self._leaving

    def stop(self, outcome: Outcome) -> Outcome:
        """End this agent, and with it the service, unless the service can do without it."""
        if self._is_extra or self._in_trainer:
            return outcome
        try:
            is_fatal = self._session.call(agents.AgentStopping(self._context.rank, outcome))
        except DsrunError:
            outcome.exit_status()  # Nobody else is left to report a failure.
        else:
            if outcome.status == 1 and not is_fatal:
                _log.warning("%s", outcome.reason)
        return outcome


def _is_in_trainer(config: TfDataServiceConfig, context: RankContext) -> bool:
    """Whether this agent runs only a dispatcher, inside a trainer's process."""
    return (context.rank or 0) < 0 and config.dispatcher_side == "training"


def _generation(dispatcher: DispatcherInfo | None) -> str | None:
    return dispatcher.incarnation if dispatcher else None
