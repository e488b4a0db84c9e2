"""A gRPC client that sends whatever it is given to one of the test's own nodes."""

import asyncio
from contextlib import suppress

import grpc
from grpc import aio

from bladenet.node.links.identity import get_server_name
from bladenet.node.links.transport import METHOD, SERVICE


async def send_raw_frames(identity, member, contact, frames, compression=None):
    """Send `frames` and return the call's status. With no `identity`, show no certificate."""
    client_credentials = (identity.private_pem, identity.contact.pem) if identity else ()
    credentials = grpc.ssl_channel_credentials(contact.pem, *client_credentials)
    options = [
        ("grpc.ssl_target_name_override", get_server_name(member)),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
    ]
    async with aio.secure_channel(contact.endpoint, credentials, options) as channel:
        call = channel.stream_stream(f"/{SERVICE}/{METHOD}")(compression=compression)
        with suppress(aio.AioRpcError, asyncio.InvalidStateError):
            await call.initial_metadata()
            for frame in frames:
                await call.write(frame)
            await call.done_writing()
        with suppress(aio.AioRpcError):
            while await call.read() is not aio.EOF:
                pass
        return await call.code()
