"""Links between members: one gRPC stream in both directions, over mutual TLS.

Whoever can dial does, so a member behind a firewall takes part through its own connections.
"""

import asyncio
import ssl
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Mapping
from typing import Any, Protocol

import grpc
import structlog
from grpc import aio

from bladenet.errors import BadInput
from bladenet.node.config import is_loopback, split_address
from bladenet.node.links.identity import Contact, TlsIdentity, get_server_name
from bladenet.node.links.link import MAX_FRAMES_PER_SECOND, Link, TokenBucket
from bladenet.node.replica.frames import CHALLENGE_BYTES, MAX_FRAME_BYTES
from bladenet.primitives.protocol_errors import Flood, NotAMember, ProtocolError
from bladenet.primitives.types import Address

log = structlog.get_logger()

SERVICE, METHOD = "bladenet.v1.Node", "Link"
PROBE_METHOD = "Probe"
PROBE_TIMEOUT_SECONDS = 10
WELCOME_METADATA = ("bladenet-link", "open")
DIAL_TIMEOUT_SECONDS = 20
REDIAL_RANGE_SECONDS = (0.25, 10.0)  # Initial and maximum backoff.
STOP_GRACE_SECONDS = 2  # gRPC prints a traceback for each link that it has to cancel.
BAN_SECONDS = 30  # After a peer exceeds the rate limit.
PING_INTERVAL_MS = 10_000  # A link whose ping goes unanswered for twice this long is dropped.
MAX_CAUSE_CHARACTERS = 300  # The remote peer controls the text of a dial error.

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # By default either end may compress, and a small frame would then inflate in our memory.
    ("grpc.compression_enabled_algorithms_bitset", 1 << grpc.Compression.NoCompression),
    ("grpc.keepalive_time_ms", PING_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", 2 * PING_INTERVAL_MS),
    ("grpc.http2.ping_timeout_ms", 2 * PING_INTERVAL_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second node would silently share the port.
    ("grpc.http2.min_ping_interval_without_data_ms", PING_INTERVAL_MS // 2),
    ("grpc.max_concurrent_streams", 2),
    ("grpc.max_connection_idle_ms", 1000 * DIAL_TIMEOUT_SECONDS),
    ("grpc.server_handshake_timeout_ms", 1000 * DIAL_TIMEOUT_SECONDS),
]


class TransportListener(Protocol):
    """Receives the events of a `Transport`."""

    def handle_connect(self, peer: Address) -> None:
        """Handle a new link with `peer`."""

    def handle_disconnect(self, peer: Address) -> None:
        """Handle the loss of the last link with `peer`."""

    def handle_frame(self, peer: Address, frame: bytes) -> None:
        """Handle `frame` from the authenticated `peer`."""

    def handle_protocol_error(self, error: ProtocolError) -> None:
        """Handle `error`, for which a link was rejected or closed."""

    def answer_probe(self, member: Address, challenge: bytes) -> bytes:
        """Return the reply to `challenge` from a process that has the key of `member`."""


class _Stream(Protocol):
    async def read(self) -> Any: ...

    async def write(self, message: bytes, /) -> None: ...


class Transport:
    """Keeps links to the allowed peers.

    A pair may have two links, one dialled from each end. Frames go out over the newer.
    """

    def __init__(self, listener: TransportListener) -> None:
        self._listener = listener
        self._contacts: dict[Address, Contact] = {}
        self._links: defaultdict[Address, list[Link]] = defaultdict(list)
        self._diallers: dict[Address, asyncio.Task[None]] = {}
        self._token_buckets: defaultdict[Address, TokenBucket] = defaultdict(TokenBucket)
        self._banned_until: defaultdict[Address, float] = defaultdict(float)
        self._server: aio.Server | None = None
        self._new_roots: deque[grpc.ServerCertificateConfiguration] = deque(maxlen=1)

    async def start(self, identity: TlsIdentity, listen: str | None) -> int | None:
        """Use `identity`, and return the port bound for `listen`, or None if it only dials out."""
        self._identity = identity
        if listen is None:
            return None
        methods: dict[str, Any] = {
            METHOD: grpc.stream_stream_rpc_method_handler(self._accept_stream),
            PROBE_METHOD: grpc.unary_unary_rpc_method_handler(self._answer_probe),
        }
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        self._server = aio.server(handlers=handlers, options=_SERVER_OPTIONS)
        credentials = grpc.dynamic_ssl_server_credentials(
            self._build_certificate_config(), self._pop_certificate_config, True
        )
        try:
            port = self._server.add_secure_port(listen, credentials)
        except RuntimeError as error:
            raise BadInput(
                f"cannot listen on {listen}: it is in use, or not this host's"
            ) from error
        await self._server.start()
        return port

    async def stop(self) -> None:
        """Close all links and stop the server."""
        diallers = list(self._diallers.values())
        self.set_allowed_peers({})
        if self._server:
            await self._server.stop(STOP_GRACE_SECONDS)
        await asyncio.gather(*diallers, return_exceptions=True)

    def set_allowed_peers(self, contacts: Mapping[Address, Contact]) -> None:
        """Allow links with the peers in `contacts` only, and dial those that have an endpoint."""
        before, self._contacts = self._contacts, dict(contacts)
        for peer in before.keys() | contacts.keys():
            if before.get(peer) != contacts.get(peer):
                for link in self._links[peer]:
                    link.ended.set()
                if dialler := self._diallers.pop(peer, None):
                    dialler.cancel()
                if peer in contacts and contacts[peer].endpoint:
                    self._diallers[peer] = asyncio.create_task(self._run_dial_loop(peer))
        if before != self._contacts:
            self._new_roots.append(self._build_certificate_config())

    def send(self, peer: Address, frame: bytes) -> bool:
        """Queue `frame` for `peer`, and return False if there is no link or its queue is full."""
        return bool(self._links[peer]) and self._links[peer][-1].send(frame)

    async def send_probe(self, member: Address, contact: Contact, challenge: bytes) -> bytes:
        """Return the reply of `member` at `contact` to `challenge`, or no bytes on any failure.

        It opens no link, so it does not replace the link of another process with the same key.
        """
        async with self._open_channel(member, contact) as channel:
            call: Any = channel.unary_unary(f"/{SERVICE}/{PROBE_METHOD}")
            try:
                return bytes(await call(challenge, timeout=PROBE_TIMEOUT_SECONDS))
            except aio.AioRpcError:
                return b""

    def _build_certificate_config(self) -> grpc.ServerCertificateConfiguration:
        identity = self._identity
        roots = b"".join(contact.pem for contact in (identity.contact, *self._contacts.values()))
        return grpc.ssl_server_certificate_configuration(
            [(identity.private_pem, identity.contact.pem)], roots
        )

    def _pop_certificate_config(self) -> Any:
        """Called by gRPC's thread before each handshake. None keeps the last configuration."""
        return self._new_roots.pop() if self._new_roots else None

    async def _accept_stream(
        self, _: AsyncIterator[bytes], context: aio.ServicerContext[Any, Any]
    ) -> None:
        peer = await self._authenticate_caller(context, self._contacts, b"")
        await context.send_initial_metadata([WELCOME_METADATA])
        await self._run_link(peer, Link(dialled=False), context)

    async def _answer_probe(
        self, challenge: bytes, context: aio.ServicerContext[Any, Any]
    ) -> bytes:
        contacts = self._contacts | {self._identity.address: self._identity.contact}
        member = await self._authenticate_caller(context, contacts, challenge)
        if len(challenge) != CHALLENGE_BYTES:
            detail = f"the challenge has {len(challenge)} bytes, not {CHALLENGE_BYTES}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, detail)
        return self._listener.answer_probe(member, challenge)

    async def _authenticate_caller(
        self,
        context: aio.ServicerContext[Any, Any],
        contacts: Mapping[Address, Contact],
        request: bytes,
    ) -> Address:
        """Return the caller among `contacts`, and charge `request` to its rate limit."""
        [pem] = context.auth_context()["x509_pem_cert"]
        certificate = ssl.PEM_cert_to_DER_cert(pem.decode())
        peer = next(
            (p for p, contact in contacts.items() if contact.certificate == certificate), None
        )
        if peer is None:
            self._listener.handle_protocol_error(NotAMember("the certificate is not a member's"))
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "not a member")
        if not self._check_rate_limit(peer, request):
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many frames")
        return peer

    async def _run_dial_loop(self, peer: Address) -> None:
        first, longest = REDIAL_RANGE_SECONDS
        pause, last_cause = first, None
        while True:
            if not self._links[peer] and time.monotonic() >= self._banned_until[peer]:
                began = time.monotonic()
                if (cause := await self._dial_peer(peer)) and cause != last_cause:
                    log.info("cannot dial", endpoint=self._contacts[peer].endpoint, cause=cause)
                last_cause = cause
                lasted = time.monotonic() - began > DIAL_TIMEOUT_SECONDS + longest
                pause = first if lasted else min(1.5 * pause, longest)
            else:
                pause = 1.0
            await asyncio.sleep(pause)

    async def _dial_peer(self, peer: Address) -> str | None:
        """Returns once the link has ended, or with the reason why there was none."""
        async with self._open_channel(peer, self._contacts[peer]) as channel:
            call: Any = channel.stream_stream(f"/{SERVICE}/{METHOD}")()
            try:
                async with asyncio.timeout(DIAL_TIMEOUT_SECONDS):
                    if WELCOME_METADATA not in tuple(await call.initial_metadata()):
                        return str(await call.details())[:MAX_CAUSE_CHARACTERS]
            except TimeoutError:
                return f"no answer within {DIAL_TIMEOUT_SECONDS} s"
            await self._run_link(peer, Link(dialled=True), call)
        return None

    def _open_channel(self, peer: Address, contact: Contact) -> aio.Channel:
        """The peer's certificate is the only root, so nobody else can answer in its place."""
        identity = self._identity
        assert contact.endpoint
        host, _ = split_address(contact.endpoint)
        options = [
            *_OPTIONS,
            ("grpc.ssl_target_name_override", get_server_name(peer)),
            ("grpc.use_local_subchannel_pool", 1),  # Or a redial would inherit the last back-off.
            ("grpc.enable_retries", 0),
            # A proxy from the environment cannot reach our loopback.
            ("grpc.enable_http_proxy", int(not is_loopback(host))),
        ]
        credentials = grpc.ssl_channel_credentials(
            contact.pem, identity.private_pem, identity.contact.pem
        )
        return aio.secure_channel(f"dns:///{contact.endpoint}", credentials, options)

    async def _run_link(self, peer: Address, link: Link, stream: _Stream) -> None:
        links = self._links[peer]
        for older in links:
            if older.dialled == link.dialled:
                older.ended.set()
        links.append(link)
        parts = (self._read_frames(peer, stream), link.drain_queue(stream.write), link.ended.wait())
        tasks = [asyncio.create_task(part) for part in parts]
        try:
            self._listener.handle_connect(peer)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            links.remove(link)
            if not links:
                self._listener.handle_disconnect(peer)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read_frames(self, peer: Address, stream: _Stream) -> None:
        while (frame := await stream.read()) is not aio.EOF and self._check_rate_limit(peer, frame):
            self._listener.handle_frame(peer, frame)

    def _check_rate_limit(self, peer: Address, frame: bytes) -> bool:
        if time.monotonic() < self._banned_until[peer]:
            return False
        if self._token_buckets[peer].charge_frame(frame):
            self._banned_until[peer] = time.monotonic() + BAN_SECONDS
            detail = f"over {MAX_FRAMES_PER_SECOND} frames a second; shut out for {BAN_SECONDS} s"
            self._listener.handle_protocol_error(Flood(detail, peer))
            return False
        return True
