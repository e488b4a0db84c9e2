"""A network of toy peers in this process, and ways for a peer to misbehave."""

from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from bladenet.bootstrap.federation_setup import create_setup
from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.ledger import LedgerState
from bladenet.consensus.messages import Verdict, sign_message
from bladenet.execution.jobs import run_job
from bladenet.experiments.components import resolve_components
from bladenet.models.task import create_serial_mapper
from bladenet.primitives.tensors import Tensors
from bladenet.roles import validator, worker
from bladenet.roles.peer import Peer, RoleHandlers
from bladenet.roles.peer_state import PeerState
from bladenet.runner.local_network import LocalNetwork
from bladenet.settings import Settings
from tests.support.toy import ToyTask


class ToyFederation:
    """Toy peers in this process. `handlers_for` maps an index to role handlers, or to None."""

    def __init__(self, task=None, handlers_for=lambda index: None, **settings):
        settings = Settings(**settings)
        components = resolve_components(settings, task=task or ToyTask())
        self.task, self.hostile = components.task, set(components.hostile_handlers)
        self.setup = setup = create_setup(settings, self.task, create_serial_mapper(self.task))
        self.genesis, self.domain = setup.genesis, setup.domain
        self.keys = {key.address: key for key in setup.keys}
        self.addresses = list(self.keys)
        peer_state = PeerState(
            LedgerState.from_genesis(setup.genesis, setup.domain, components.strategy), setup.model
        )
        self.peers = [
            Peer(
                key,
                peer_state.restrict_to(key.address),
                estimate.policy,
                handlers_for(index)
                or components.hostile_handlers.get(index, components.honest_handlers),
            )
            for index, (key, estimate) in enumerate(
                zip(setup.keys, setup.payout_plan.estimates, strict=True)
            )
        ]
        self.network = LocalNetwork(self.peers, self._start_job)
        self.decisions, self.rejections, self.blocks = [], [], []

    @property
    def ledger(self):
        return self.network.ledger

    @property
    def model(self):
        return self.network.peer_state.model

    def run_rounds(self, rounds=1):
        """Run `rounds` rounds, check that all peers agree, and return the last finalised block."""
        for _ in range(rounds):
            finalised = self.network.run_round()
            for peer in self.peers:
                assert peer.state.ledger.head == self.ledger.head
                assert peer.state.model.digest == self.ledger.get_model_digest(peer.key.address)
            self.blocks.append(finalised.final.block)
            self.decisions += self.ledger.decisions
            self.rejections += [error for _, error in self.network.rejections]
        return finalised

    def get_decisions_for(self, index):
        return [decision for decision in self.decisions if decision.worker == self.addresses[index]]

    def get_rejection_names(self):
        return {type(error).__name__ for error in self.rejections}

    def sign_modified(self, message, payload=None, sender=None):
        """Return `message` with another `payload` or `sender`, validly signed."""
        key = self.keys[sender or message.sender]
        return sign_message(
            key, self.domain, message.height, message.attempt, payload or message.payload
        )

    def _start_job(self, peer, job):
        future = Future()
        future.set_result(run_job(self.task, peer, job))
        return future


def assign_handlers(indices, handlers):
    return lambda index: handlers if index in indices else None


def make_tampering_worker(transform):
    """Return a worker handler that trains, and submits `transform(update)`."""

    def run_worker(context):
        trained = yield from worker.train_model(context)
        changed = transform(dict(calculate_update(trained.model, context.model)))
        yield from worker.submit_update(context, Tensors(changed), trained.data)

    return run_worker


def make_scaling_worker(factor):
    return make_tampering_worker(lambda update: update | {"slopes": update["slopes"] * factor})


def make_biased_validator(**fields):
    """Return a validator handler that sets `fields` in all its votes."""

    def appraise_updates(context, updates):
        return [
            replace(vote, **fields)
            for vote in (yield from validator.evaluate_updates(context, updates))
        ]

    return partial(validator.run_validator, evaluate=appraise_updates)


def do_nothing(*_):
    yield from ()


SILENT = RoleHandlers(do_nothing, do_nothing, do_nothing, do_nothing)
APPROVES_ALL = make_biased_validator(verdict=Verdict.YES, gain=10**6)
