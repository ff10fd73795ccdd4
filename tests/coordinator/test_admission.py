"""Who may use a connection that proves no key."""

import asyncio
import contextlib
import logging
import os
import socket
import types

import pytest

from dsrun.coordinator import admission
from dsrun.coordinator.admission import Admissions, Inquiries
from dsrun.coordinator.sessions import Changes, Peer
from dsrun.net import callers, refusals
from dsrun.net.messages.access import AwaitInquiries, Caller, Introduce, JudgeCallers, User

OWNER = callers.this_user()
NEIGHBOUR = User(OWNER.network, OWNER.uid + 1)
SERVICE_HOST, FORMER_HOST, SIDECAR = "198.51.100.2", "198.51.100.200", "127.0.0.6"
FAR_OWNER, FAR_NEIGHBOUR = User("far", 1), User("far", 2)


def admissions(allow=(), **kind):
    async def inquire(host, waiting):  # There, the source port is the user's id.
        return [[User("far", each.source[1])] for each in waiting] if host == SERVICE_HOST else None

    made = Admissions(allow, inquire, **{"keyed": True, **kind})
    introduce = dict(made.handlers())[Introduce]
    for host, user in (SERVICE_HOST, FAR_OWNER), (FORMER_HOST, User("gpu", 1)), (SIDECAR, OWNER):
        introduce(Peer(host, "", print), Introduce(user))
    return made


def reason(judging, host, user=None):
    here = user if user and user.network == OWNER.network else None
    caller = Caller((host, user.uid if user else 9), ("192.0.2.1", 1), here, host == "192.0.2.1")
    return asyncio.run(judging.judge([caller]))[0]


@pytest.mark.parametrize(
    ("host", "user", "by_default", "encrypted", "keyless"),
    [
        ("127.0.0.1", OWNER, "", "", ""),
        ("192.0.2.1", OWNER, "", "", ""),
        ("127.0.0.1", NEIGHBOUR, *[admission.OTHER_USER] * 3),
        ("::1", None, *[admission.OTHER_USER] * 3),
        (SIDECAR, OWNER, *[admission.FORWARDED] * 3),
        (SERVICE_HOST, FAR_OWNER, "", admission.PLAIN_TEXT, admission.NOT_ALLOWED),
        (
            SERVICE_HOST,
            FAR_NEIGHBOUR,
            admission.OTHER_USER,
            admission.PLAIN_TEXT,
            admission.NOT_ALLOWED,
        ),
        (FORMER_HOST, None, admission.OTHER_HOST, admission.PLAIN_TEXT, admission.NOT_ALLOWED),
        ("2001:db8::1", None, admission.OTHER_HOST, admission.PLAIN_TEXT, admission.NOT_ALLOWED),
    ],
)
def test_each_kind_of_caller(host, user, by_default, encrypted, keyless):
    kinds = [{}, {"encrypted": True}, {"keyed": False}]
    assert [reason(admissions(**k), host, user) for k in kinds] == [by_default, encrypted, keyless]
    assert [reason(admissions([host], **kind), host, user) for kind in kinds] == [""] * 3


@pytest.mark.parametrize("keyed", [True, False])
def test_a_neighbour_who_holds_the_key_gets_in(keyed):
    judging = admissions(keyed=keyed)
    dict(judging.handlers())[Introduce](Peer("127.0.0.1", "", print), Introduce(NEIGHBOUR))
    assert (reason(judging, "127.0.0.1", NEIGHBOUR) == "") == keyed


class Witnessed:
    """Inquiries, with witnesses that know the source ports of their own user's connections."""

    def __init__(self):
        self._inquiries = Inquiries(types.SimpleNamespace(agents={}), Changes())
        self._poll = dict(self._inquiries.handlers())[AwaitInquiries]

    async def add(self, peer, source, ports):
        async def answer():
            asked = {}
            while True:
                own = {(source[0], port): FAR_OWNER for port in ports}
                answers = {n: [own.get(c.source) for c in some] for n, some in asked.items()}
                asked = await self._poll(peer, AwaitInquiries([source[0]], source, answers, 60))

        await self._poll(peer, AwaitInquiries([source[0]], source, {}, 0))
        return ports and asyncio.create_task(answer())

    async def users_of(self, host, *ports):
        waiting = [Caller((host, port), ("192.0.2.1", 1)) for port in ports]
        return await asyncio.wait_for(self._inquiries.users_of(host, waiting), 2)


def test_a_witness_vouches_for_its_users_connections_while_it_lives():
    async def run():
        service, peer = Witnessed(), Peer(FORMER_HOST, "", print, 500)
        _held = await service.add(peer, (FORMER_HOST, 500), [7])
        assert await service.users_of(FORMER_HOST, 7, 8) == [[FAR_OWNER], []]
        assert await service.users_of(SERVICE_HOST, 7) is None
        peer.closed()
        assert await service.users_of(FORMER_HOST, 7) is None

    asyncio.run(run())


def test_a_frozen_witness_does_not_hold_up_another_on_its_host():
    async def run():
        service = Witnessed()
        await service.add(Peer(FORMER_HOST, "", print, 500), (FORMER_HOST, 500), [])
        _held = await service.add(Peer(FORMER_HOST, "", print, 501), (FORMER_HOST, 501), [7])
        assert await service.users_of(FORMER_HOST, 7) == [[FAR_OWNER]]

    asyncio.run(run())


@pytest.mark.parametrize(("seen_port", "found"), [(500, [[FAR_OWNER], []]), (61000, None)])
def test_behind_nat_a_witness_counts_only_where_ports_are_kept(seen_port, found):
    async def run():
        service = Witnessed()
        _held = await service.add(Peer(FORMER_HOST, "", print, seen_port), ("172.17.0.2", 500), [7])
        assert await service.users_of(FORMER_HOST, 7, 8) == found

    asyncio.run(run())


def test_plain_text_from_another_host_is_logged_once(caplog):
    judge = dict(admissions().handlers())[JudgeCallers]
    for uid, lines in (FAR_NEIGHBOUR.uid, 0), (FAR_OWNER.uid, 1), (FAR_OWNER.uid, 1):
        asyncio.run(judge(None, JudgeCallers([Caller((SERVICE_HOST, uid), ("192.0.2.1", 1))])))
        assert caplog.text.count("in plain text") == lines


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "::1"])
def test_the_kernel_names_a_connections_user_until_it_is_closing(host):
    family = socket.AF_INET6
    with socket.create_server(("", 0), family=family, dualstack_ipv6=True) as listener:
        own_port = "", 0  # Binding gives one that no other connection has.
        client = socket.create_connection((host, listener.getsockname()[1]), 10, own_port)
        with client, listener.accept()[0] as accepted:
            callers.identify([caller := callers.of(accepted)])
            assert caller.user.uid == os.geteuid()
            translated = behind_a_kubernetes_service(accepted)
            assert callers.users_of([translated]) == [caller.user]
            client.shutdown(socket.SHUT_WR)
            assert callers.users_of([caller, translated]) == [None, None]


@contextlib.contextmanager
def two_from_one_port():
    """Both ends of each. The kernel shares a source port among connections to different targets."""
    with contextlib.ExitStack() as stack:
        pairs, port = [], 0
        for _ in range(2):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
            client.bind(("127.0.0.1", port))  # The first gets a port that nothing else has.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            port = client.getsockname()[1]
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            client.connect(listener.getsockname())
            pairs.append((client, stack.enter_context(listener.accept()[0])))
        yield pairs


def behind_a_kubernetes_service(accepted):
    return Caller(callers.of(accepted).source, ("10.96.0.1", 5050))


def hang_up(sock, peer):
    sock.shutdown(socket.SHUT_WR)
    assert peer.recv(1) == b""


@pytest.mark.parametrize("closers", ["", "server", "server client", "client server"])
def test_another_connection_from_its_port_does_not_hide_a_translated_caller(closers):
    with two_from_one_port() as ((client, server), (_, accepted)):
        ends = {"client": (client, server), "server": (server, client)}
        for closer in closers.split():
            hang_up(*ends[closer])
        assert callers.users_of([behind_a_kubernetes_service(accepted)]) == [OWNER]


def test_a_caller_that_is_closing_is_not_taken_for_another_from_its_port():
    with two_from_one_port() as (_, (client, accepted)):
        asked = [callers.of(accepted), behind_a_kubernetes_service(accepted)]
        hang_up(client, accepted)
        assert callers.users_of(asked) == [None, None]


def test_a_flood_of_refusals_is_counted_whole_and_logged_in_part(caplog):
    now = [0.0]
    counted = refusals.Refusals(lambda: now[0])
    with caplog.at_level(logging.WARNING):
        for number in range(1000):
            counted.note(f"10.0.0.{number // 10}", "no key")
        assert len(caplog.messages) == len(set(caplog.messages)) == refusals.MOST_LINES
        now[0] += refusals.PERIOD_S
        counted.note("10.0.0.1", "no key")
    assert counted.total == 1001
    assert "909 other refusal(s)" in caplog.messages[-1]
