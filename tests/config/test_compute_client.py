"""What a user's program asks of a service."""

import msgspec

from dsrun.net.messages.status import GetStatus
from tests.parsers.damage import example
from tests.support.coordinators import answering


def test_the_status_is_asked_for_again_where_the_coordinator_leaves_meanwhile():
    kind, asked = GetStatus.reply_type(), []
    status = msgspec.convert(example(msgspec.inspect.type_info(kind)), kind, str_keys=True)

    def leave_once(peer, _):
        asked.append(peer)
        if len(asked) == 1:
            peer.close()
        return status

    with answering(GetStatus.handled_by(leave_once)) as config:
        assert config.compute_client().status() == msgspec.to_builtins(status)
    assert len(asked) == 2
