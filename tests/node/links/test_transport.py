"""Real gRPC and TLS on loopback, with no replica behind the links."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from bladenet.errors import BadInput
from bladenet.incentives.parameters import MAX_ACCOUNTS
from bladenet.node.links import link
from bladenet.node.links.identity import TlsIdentity
from bladenet.node.links.transport import Transport
from bladenet.node.replica.frames import MAX_FRAME_BYTES
from bladenet.primitives.signing import Domain, SigningKey
from tests.support.raw_client import send_raw_frames

DOMAIN = Domain(1, bytes(20))


class LinkEndpoint:
    def __init__(self, name, domain=DOMAIN):
        key = SigningKey.from_seed(0, name)
        self.address, self.identity = key.address, TlsIdentity.from_key(key, domain)
        self.transport, self.contact = Transport(self), self.identity.contact
        self.links, self.frames, self.errors = set(), [], []
        self.handle_connect, self.handle_disconnect = self.links.add, self.links.discard
        self.handle_protocol_error = self.errors.append

    def handle_frame(self, peer, frame):
        self.frames.append((peer, frame))

    def answer_probe(self, member, challenge):
        return member + challenge

    def allow_peers(self, *others):
        self.transport.set_allowed_peers({other.address: other.contact for other in others})

    def get_error_names(self):
        return {type(error).__name__ for error in self.errors}


def run_with_endpoints(test):
    """Runs a coroutine that gets `start(name, listens)`."""

    async def run_test():
        async with AsyncExitStack() as stack, asyncio.timeout(120):

            async def start_endpoint(name, listens=True):
                end = LinkEndpoint(name)
                port = await end.transport.start(end.identity, "127.0.0.1:0" if listens else None)
                end.contact = replace(end.contact, endpoint=port and f"127.0.0.1:{port}")
                stack.push_async_callback(end.transport.stop)
                return end

            await test(start_endpoint)

    def run_synchronously():
        asyncio.run(run_test())

    return run_synchronously


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@run_with_endpoints
async def test_a_probe_is_answered_for_members_only_and_replaces_no_link(start):
    hub, farm = await start("hub"), await start("farm", listens=False)
    hub.allow_peers(farm)
    farm.allow_peers(hub)
    await wait_until(lambda: hub.links and farm.links)
    challenge = bytes(32)
    for name in ("farm", "hub"):
        copy = await start(name, listens=False)
        reply = await copy.transport.send_probe(hub.address, hub.contact, challenge)
        assert reply == copy.address + challenge
    assert await copy.transport.send_probe(hub.address, hub.contact, b"short") == b""
    stranger = await start("stranger", listens=False)
    assert await stranger.transport.send_probe(hub.address, hub.contact, challenge) == b""
    assert hub.transport.send(farm.address, b"still linked")
    await wait_until(lambda: farm.frames)


@run_with_endpoints
async def test_a_member_that_only_dials_out_sends_and_receives(start):
    hub, farm = await start("hub"), await start("farm", listens=False)
    hub.allow_peers(farm)  # After the server has started, as for a late joiner.
    farm.allow_peers(hub)
    await wait_until(lambda: hub.links and farm.links)
    assert hub.transport.send(farm.address, b"down") and farm.transport.send(hub.address, b"up")
    await wait_until(lambda: hub.frames and farm.frames)
    assert (hub.frames, farm.frames) == ([(farm.address, b"up")], [(hub.address, b"down")])


@run_with_endpoints
async def test_a_member_that_leaves_loses_its_link_and_gets_no_other(start):
    hub, farm = await start("hub"), await start("farm", listens=False)
    hub.allow_peers(farm)
    farm.allow_peers(hub)
    await wait_until(lambda: hub.links and farm.links)
    hub.allow_peers()
    await wait_until(lambda: not (hub.links or farm.links))
    assert (
        await send_raw_frames(farm.identity, hub.address, hub.contact, [b"x"]) != grpc.StatusCode.OK
    )
    assert not hub.frames


@run_with_endpoints
async def test_non_members_and_members_of_other_federations_get_no_link(start):
    hub, member = await start("hub"), LinkEndpoint("member")
    hub.allow_peers(member)
    elsewhere = LinkEndpoint(
        "member", Domain(1, b"\1" * 20)
    )  # The same key, under another contract.
    for identity in (LinkEndpoint("stranger").identity, elsewhere.identity, None):
        status = await send_raw_frames(identity, hub.address, hub.contact, [b"x"])
        assert status == grpc.StatusCode.UNAVAILABLE
    assert not hub.frames
    assert (
        await send_raw_frames(member.identity, hub.address, hub.contact, [b"x"])
        == grpc.StatusCode.OK
    )
    assert hub.frames == [(member.address, b"x")]


@run_with_endpoints
async def test_member_cannot_impersonate_another_as_a_server(start):
    impostor, caller, absent = (
        await start("impostor"),
        LinkEndpoint("caller"),
        LinkEndpoint("absent"),
    )
    impostor.allow_peers(caller)
    misdirected = replace(absent.contact, endpoint=impostor.contact.endpoint)
    status = await send_raw_frames(caller.identity, absent.address, misdirected, [b"secret"])
    assert status == grpc.StatusCode.UNAVAILABLE and not impostor.frames


@run_with_endpoints
async def test_an_oversized_frame_is_refused_and_one_at_the_limit_is_not(start):
    hub, member = await start("hub"), LinkEndpoint("member")
    hub.allow_peers(member)
    frames = [bytes(MAX_FRAME_BYTES), bytes(MAX_FRAME_BYTES + 1), b"after"]
    await send_raw_frames(member.identity, hub.address, hub.contact, frames)
    assert [len(frame) for _, frame in hub.frames] == [MAX_FRAME_BYTES]


@run_with_endpoints
async def test_flood_bans_only_its_sender(start):
    hub, farm, flooder = (
        await start("hub"),
        await start("farm", listens=False),
        LinkEndpoint("flooder"),
    )
    hub.allow_peers(farm, flooder)
    farm.allow_peers(hub)
    flood = (bytes(MAX_FRAME_BYTES) for _ in range(10 * link.MAX_BURST_FRAMES))
    await send_raw_frames(flooder.identity, hub.address, hub.contact, flood)
    assert hub.get_error_names() == {"Flood"} and len(hub.frames) < link.MAX_BURST_FRAMES
    hub.frames.clear()
    status = await send_raw_frames(flooder.identity, hub.address, hub.contact, [b"again"])
    assert status == grpc.StatusCode.RESOURCE_EXHAUSTED
    await wait_until(lambda: farm.links)
    farm.transport.send(hub.address, b"honest")
    await wait_until(lambda: hub.frames)
    assert hub.frames == [(farm.address, b"honest")]


@run_with_endpoints
async def test_a_compressed_frame_is_not_inflated(start):
    hub, member = await start("hub"), LinkEndpoint("member")
    hub.allow_peers(member)
    packed = {"frames": [bytes(1000)], "compression": grpc.Compression.Gzip}
    status = await send_raw_frames(member.identity, hub.address, hub.contact, **packed)
    assert (status, hub.frames) == (grpc.StatusCode.UNIMPLEMENTED, [])


@run_with_endpoints
async def test_the_largest_federations_certificates_fit_in_a_handshake(start):
    """TLS has 64 KiB for the names of a server's roots, should gRPC ever send them."""
    hub, others = (
        await start("hub"),
        [LinkEndpoint(str(number)) for number in range(MAX_ACCOUNTS - 1)],
    )
    hub.allow_peers(*others)
    assert (
        await send_raw_frames(others[-1].identity, hub.address, hub.contact, [])
        == grpc.StatusCode.OK
    )


@run_with_endpoints
async def test_the_log_says_why_a_dial_fails(start):
    gone, farm = await start("gone"), await start("farm", listens=False)
    await gone.transport.stop()
    with capture_logs() as entries:
        farm.allow_peers(gone)
        await wait_until(lambda: entries)
    assert entries[0]["endpoint"] == gone.contact.endpoint
    assert "refused" in entries[0]["cause"]


@run_with_endpoints
async def test_two_nodes_cannot_share_a_port(start):
    first, second = await start("first"), LinkEndpoint("second")
    with pytest.raises(BadInput, match="in use"):
        await second.transport.start(second.identity, first.contact.endpoint)


def test_a_link_that_nobody_reads_holds_a_bounded_queue():
    few, many = link.Link(dialled=True), link.Link(dialled=True)
    frame = bytes(MAX_FRAME_BYTES)
    assert sum(few.send(frame) for _ in range(100)) == link.MAX_QUEUED_BYTES // MAX_FRAME_BYTES
    assert sum(many.send(b"x") for _ in range(5000)) == link.MAX_QUEUED_FRAMES
