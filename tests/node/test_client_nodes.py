"""Model fairness between real daemons."""

import asyncio

import pytest
from msgspec.structs import replace

from bladenet.audit.node import audit_node
from bladenet.audit.run import audit_run
from bladenet.chain.events import MemberProfile
from bladenet.chain.rpc import RpcClient
from bladenet.errors import BadInput
from bladenet.node.contract.watcher import read_contract_state
from bladenet.node.disk_storage import BlockHistory
from bladenet.node.links.identity import TlsIdentity, parse_contact
from bladenet.node.links.transport import Transport
from bladenet.node.membership import deployment
from bladenet.node.membership.clients import create_client_contact, get_certificate_domain
from bladenet.node.membership.governance import Governance
from bladenet.node.membership_request import MembershipRequest
from bladenet.node.replica.frames import ChunkRequest, ChunkResponse, decode_frame, encode_frame
from bladenet.primitives.signing import SigningKey
from bladenet.primitives.tensors import Tensors
from bladenet.storage.model_directory import read_weights
from bladenet.storage.run_directory import RunDirectory
from tests.chain.chains import get_shared_chain_url
from tests.support.nodes import TINY_SETTINGS, NodeCluster, invoke_cli, wait_until, write_rows
from tests.support.runs import read_summary, write_peers

MODEL_FAIR_SETTINGS = {
    "incentive": "model-fair",
    "contribution": "dynamic",
    "proving_gain": -1,
    "rounds": 2,
}


@pytest.mark.parametrize(
    ("stewards", "certificate_of", "cause"),
    [(3, "d", "name the stewards"), ("a,b,c", "e", "application of d has no sound certificate")],
)
def test_creation_requires_named_aggregators_and_valid_client_certificates(
    stewards, certificate_of, cause
):
    keys = {name: SigningKey.from_seed(0, name) for name in "abcde"}
    founders = [
        MembershipRequest(
            1,
            f"0x{key.address.hex()}",
            MemberProfile(name, 9, 2),
            ("x",),
            {},
            create_client_contact(key),
        )
        for name, key in keys.items()
    ]
    founders[3] = replace(founders[3], contact=create_client_contact(keys[certificate_of]))
    with pytest.raises(BadInput, match=cause):
        deployment.build_shared_settings(
            MODEL_FAIR_SETTINGS | {"budget": 1, "fair": {"stewards": stewards}}, founders
        )


@pytest.mark.full
def test_daemons_give_each_client_the_same_model_as_a_local_run(tmp_path):
    sets = [
        f"--set={k}={v}"
        for k, v in (TINY_SETTINGS | MODEL_FAIR_SETTINGS | {"round_seconds": 600}).items()
    ]
    data = write_peers(tmp_path / "data", "abcde")
    write_rows(data / "b.csv", 1, rows=120)  # So that the two parties' portions differ.
    options = ["--data", data, "--label", "broken", *sets, "--set=contribution=size"]
    for transport in ("local", "grpc"):
        invoke_cli("run", *options, "--transport", transport, "--out", tmp_path / transport)
    local, grpc = (read_summary(tmp_path / transport) for transport in ("local", "grpc"))
    assert grpc["members"] == local["members"]
    assert len({client["model_digest"] for client in grpc["members"][:2]}) == 2
    assert audit_run(RunDirectory(tmp_path / "grpc")).findings == []


class TensorRequester:
    """Links with the aggregators under a client's key, and requests `digests` from each."""

    def __init__(self, digests):
        self.digests, self.responses, self.transport = digests, {}, Transport(self)

    async def fetch_tensors(self, key, federation_file, contacts):
        self.expected_count, self.done = len(self.digests) * len(contacts), asyncio.Event()
        domain = get_certificate_domain(
            key.address, federation_file.genesis, federation_file.domain
        )
        await self.transport.start(TlsIdentity.from_key(key, domain), None)
        self.transport.set_allowed_peers(
            {m: parse_contact(c, m, federation_file.domain) for m, c in contacts.items()}
        )
        await asyncio.wait_for(self.done.wait(), 180)
        await self.transport.stop()
        return {Tensors.from_bytes(data).digest for data in self.responses.values() if data}

    def handle_connect(self, peer):
        for digest in self.digests:
            self.transport.send(peer, encode_frame(ChunkRequest(digest, 0)))

    def handle_disconnect(self, peer):
        pass

    def handle_frame(self, peer, raw):
        if isinstance(chunk := decode_frame(raw), ChunkResponse):
            self.responses[peer, chunk.tensors] = chunk.data
            if len(self.responses) == self.expected_count:
                self.done.set()


@pytest.mark.full
def test_client_node_needs_no_ether_and_can_fetch_only_its_own_models(tmp_path):
    with NodeCluster(tmp_path, get_shared_chain_url()) as hosts:
        aggregators = [hosts.add_node() for _ in range(3)]
        clients = [hosts.add_node(wei=0) for _ in range(2)]
        hosts.create_federation(
            **MODEL_FAIR_SETTINGS,
            round_seconds=600,
            fair={"stewards": [n.name for n in aggregators]},
        )
        with pytest.raises(BadInput, match="takes in nobody"):
            Governance(hosts.url, hosts.federation_file, aggregators[0].key).admit_member(
                clients[0].membership_request, tmp_path / "petition"
            )
        hosts.start_nodes()
        hosts.wait_for_height(2, timeout_seconds=900)
        ledger = BlockHistory(aggregators[0].directory.store).replay_to_head().ledger
        blocks = [final.block for final in aggregators[0].directory.store.iter_blocks()]
        stored = {bytes.fromhex(f.stem) for f in aggregators[0].directory.path.glob("tensors/*")}
        contacts = read_contract_state(RpcClient(hosts.url), hosts.federation_file).contacts
        for client in clients:
            me, directory = client.key.address, client.directory
            wait_until(
                lambda me=me, model=directory.model: (
                    (model / "model.safetensors").exists()
                    and read_weights(model).digest == ledger.client_model_digests[me]
                )
            )
            client.stop()
            own = {
                entry.model
                for b in blocks
                for entry in b.body.client_model_digests
                if entry.client == me
            }
            held = {bytes.fromhex(file.stem) for file in directory.path.glob("tensors/*")}
            assert held == own | {ledger.genesis.model}
            requester = TensorRequester(stored | {block.header.model for block in blocks})
            assert (
                asyncio.run(requester.fetch_tensors(client.key, hosts.federation_file, contacts))
                == own
                < stored
            )
            assert (
                BlockHistory(directory.store, me).replay_to_head().model.digest
                == ledger.client_model_digests[me]
            )
            assert audit_node(directory).findings == []
        assert audit_node(aggregators[0].directory).findings == []
