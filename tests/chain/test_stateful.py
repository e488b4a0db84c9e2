"""Random valid and invalid calls against the compiled contract and `ContractModel` side by side.

Each call must succeed on both or fail on both with the same error. The invariants read only the
chain, so they would also catch a fault that the model shares.
"""

from collections import Counter
from dataclasses import dataclass

from hypothesis import HealthCheck, Phase, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import asdict

from bladenet.audit.contract import audit_contract
from bladenet.chain.dev_chain import GAS_PRICE
from bladenet.chain.events import extract_credits
from bladenet.chain.federation import FederationContract
from bladenet.chain.memory_settlement import InMemorySettlement
from bladenet.chain.rpc import RpcClient
from bladenet.chain.sender import TransactionSender
from bladenet.chain.statements import (
    create_admission_statement,
    create_closing_statement,
    create_removal_statement,
    create_withdrawal_statement,
)
from bladenet.consensus.header import Header
from bladenet.incentives.accounts import AccountStatus
from bladenet.incentives.contract_model import ContractRevertError
from bladenet.incentives.parameters import Admission, Claim, PayoutRule
from bladenet.primitives.signing import Domain, SigningKey, Statement, StatementKind, hash_words
from scripts.support.federations import ETHER, MILLI, sort_by_address
from tests.chain.chains import DeployedFederation, get_shared_chain_url
from tests.chain.harness import HostilePayee, NonPostingContract
from tests.support.size import FULL_SIZE

CALLS = 10_000 if FULL_SIZE else 500
SINK = b"\x51" * 20  # Receives withdrawals and pays no gas, so its balance counts them.

VALID_SIGNATURE_MODES = ["all", "bare majority"]
INVALID_SIGNATURE_MODES = ["half", "duplicates", "other federation", "other chain", "other height"]
signature_modes = st.sampled_from(VALID_SIGNATURE_MODES * 6 + INVALID_SIGNATURE_MODES)
actor_indices = st.integers(0, 8)  # Five founders, the buyer, a newcomer and two hostile contracts.


def limit_repeated_reverts(name):
    """Return a precondition that stops a rule from reverting repeatedly while nothing changes."""
    return precondition(lambda machine: machine.revert_counts[name] < 2)


@dataclass
class Actor:
    address: bytes
    key: SigningKey  # Sends its transactions; a contract cannot sign statements.
    contract: FederationContract
    payee: HostilePayee | None = None
    refuses: bool = False


class ContractStateMachine(RuleBasedStateMachine):
    def __init__(self, kind, outcomes):
        super().__init__()
        self.kind, self.outcomes = kind, outcomes
        self.rpc = RpcClient(get_shared_chain_url(kind))
        self.snapshot = self.rpc.request("evm_snapshot")
        self.f, self.revert_counts = None, Counter()

    @initialize(
        rule=st.sampled_from(PayoutRule),
        capped=st.sampled_from([True, True, False]),
        budget=st.sampled_from([10 * ETHER, 150 * MILLI, 7]),
        round_cap=st.sampled_from([40 * MILLI, ETHER, 3]),
        rounds=st.sampled_from([30, 4]),
        min_interval_seconds=st.sampled_from([0, 0, 0, 500]),
        posted_at_once=st.sampled_from([512, 3, 5]),
    )
    def deploy_contract(self, **choices):
        f = DeployedFederation(self.kind, members=5, **choices)
        f.contract = NonPostingContract(
            TransactionSender(f.rpc, simulate_first=False, gas_price=GAS_PRICE), f.address
        )
        memory = InMemorySettlement(f.deployment)
        memory.deploy_contract()
        self.contract_model, self.terms = memory.contract_model, f.terms
        deployment_events = list(f.contract.read_events())
        self.head, self.height, self.attempt = f.deployment.genesis, 0, 0
        self.last_final_at = self.rpc.get_timestamp(deployment_events[0].block)
        begun_at = self.rpc.get_timestamp(deployment_events[-1].block)
        self.deadline = begun_at + f.terms.min_interval_seconds + f.terms.round_seconds
        self.final_blocks, self.transferred_wei = [], Counter()
        self.actors = [
            Actor(k.address, k, f.contract) for k in (*f.members, f.buyer, f.create_funded_key())
        ]
        for refuses in (False, True):
            payee = HostilePayee(self.rpc, f.buyer, refuses=refuses)
            self.actors.append(
                Actor(payee.address, f.buyer, NonPostingContract(payee, f.address), payee, refuses)
            )
        self.f = f
        self.record_transfers(deployment_events)

    def call_both(self, name, on_chain, in_model):
        """Return the events and the model's result, or None if both reverted."""
        try:
            events, outcome = on_chain(), "ok"
        except ContractRevertError as error:
            events, outcome = [], error.name
        try:
            result, expected = in_model(self.rpc.get_timestamp()), "ok"
        except ContractRevertError as error:
            result, expected = None, error.name
        assert outcome == expected
        self.outcomes[name, outcome] += 1
        self.revert_counts = Counter() if outcome == "ok" else self.revert_counts + Counter([name])
        self.record_transfers(events)
        return (events, result) if outcome == "ok" else None

    def record_transfers(self, events):
        for event in events:
            values = asdict(event)
            if event.name in ("Funded", "Joined"):
                self.transferred_wei["in"] += values.get("amount", 0) + values.get("stake", 0)
            elif event.name in ("Withdrawn", "Refunded"):
                self.transferred_wei["out"] += sum(
                    values.get(k, 0) for k in ("credit", "stake", "amount")
                )

    def list_actors(self, *statuses):
        return [
            a for a in self.actors if self.contract_model.get_account(a.address).status in statuses
        ]

    def sign_statement(self, statement, how):
        """Return signatures of `statement`, and the members that they validly prove."""
        keys = sort_by_address(
            a.key for a in self.list_actors(AccountStatus.ACTIVE, AccountStatus.GONE) if not a.payee
        )
        active = [
            key
            for key in keys
            if self.contract_model.get_account(key.address).status == AccountStatus.ACTIVE
        ]
        half, domain = self.contract_model.active_members // 2, self.f.domain
        keys = {
            "bare majority": active[-half - 1 :],
            "half": active[:half],
            "duplicates": active[:1] * (half + 1),
        }.get(how, keys)
        if how == "other federation":
            domain = Domain(domain.chain_id, SINK)
        elif how == "other chain":
            domain = Domain(1, domain.contract)
        elif how == "other height":
            statement = Statement(statement.kind, statement.height + 1, 0, statement.content)
        signers = [] if how.startswith("other") else [key.address for key in keys]
        return [key.sign(domain, statement) for key in keys], signers

    @limit_repeated_reverts("fund")
    @rule(who=actor_indices, amount=st.sampled_from([50 * MILLI, 3 * ETHER + 1, 1, 0]))
    def fund(self, who, amount):
        actor = self.actors[who]
        self.call_both(
            "fund",
            lambda: actor.contract.fund(actor.key, amount),
            lambda now: self.contract_model.fund(actor.address, amount),
        )

    @limit_repeated_reverts("finalise")
    @rule(
        draw=st.randoms(use_true_random=True),
        hows=st.lists(signature_modes, min_size=1, max_size=3),
        fault=st.sampled_from([None] * 8 + ["omit", "repeat", "stranger", "shares", "attempt"]),
    )
    def finalise(self, draw, hows, fault):
        for how in hows:
            payees = sorted(
                a.address for a in self.list_actors(AccountStatus.ACTIVE, AccountStatus.GONE)
            )
            payees = {
                "omit": payees[1:],
                "repeat": [*payees, payees[-1]],
                "stranger": sorted([*payees, SINK]),
            }.get(fault, payees)
            max_share_ppm = 600_000 if fault == "shares" else 10**6 // len(payees)
            claims = tuple(
                Claim(
                    p,
                    draw.choice([0, 1, 1, 2, 3]),
                    *map(draw.randrange, (max_share_ppm, 2**20, 2**20, 12_000)),
                )
                for p in payees
            )
            attempt = self.attempt + (fault == "attempt")
            digests = (self.head, draw.randbytes(32), draw.randbytes(32))
            header = Header(self.height + 1, attempt, *digests, claims)
            self.submit_block(
                "finalise", header, *self.sign_statement(header.to_endorsement_statement(), how)
            )

    @limit_repeated_reverts("finalise again")
    @rule(back=st.integers(0, 2))
    def finalise_again(self, back):
        if back < len(self.final_blocks):
            assert not self.submit_block("finalise again", *self.final_blocks[-1 - back])

    def submit_block(self, name, header, signatures, signers):
        def apply_to_model(now):
            self.require_rounds_left()
            if (header.height, header.attempt) != (self.height + 1, self.attempt):
                raise ContractRevertError("NotCurrent")
            if now < self.last_final_at + self.terms.min_interval_seconds:
                raise ContractRevertError("TooEarly")
            self.contract_model.require_majority(signers)
            credits = self.contract_model.settle(header.claims)
            self.head, self.height, self.attempt = header.compute_digest(), header.height, 0
            self.last_final_at = now
            self.deadline = now + self.terms.min_interval_seconds + self.terms.round_seconds
            return credits

        done = self.call_both(
            name,
            lambda: self.f.contract.finalise_block(self.f.buyer, header, signatures),
            apply_to_model,
        )
        if done:
            events, credits = done
            self.check_settlement(events, credits)
            assert sum(credits.values()) <= self.terms.round_cap
            self.final_blocks.append((header, signatures, signers))
        return done

    def require_rounds_left(self):
        self.contract_model.require_open()
        if self.height == self.terms.rounds:
            raise ContractRevertError("AllRoundsDone")

    @rule(seconds=st.sampled_from([550, 700, 700, 4_000, 4_000, 90_000]))
    def advance_time(self, seconds):
        self.f.dev_chain.advance_time(seconds)
        if not self.contract_model.closed:
            self.revert_counts.clear()

    @limit_repeated_reverts("advance")
    @rule()
    def advance(self):
        def apply_to_model(now):
            self.require_rounds_left()
            if now < self.deadline:
                raise ContractRevertError("TooEarly")
            self.attempt += 1
            self.deadline = now + (self.attempt + 1) * self.terms.round_seconds

        self.call_both("advance", lambda: self.f.contract.advance(self.f.buyer), apply_to_model)

    @limit_repeated_reverts("admit")
    @rule(who=st.integers(4, 8), how=signature_modes, joins=st.booleans(), rich=st.booleans())
    def admit(self, who, how, joins, rich):
        price = 1000 * ETHER if rich else MILLI
        admission = Admission(self.actors[who].address, price, price)
        signatures, signers = self.sign_statement(create_admission_statement(admission), how)

        def apply_to_model(now):
            self.contract_model.require_open()
            self.contract_model.require_majority(signers, for_block=False)
            self.contract_model.admit(admission)

        self.call_both(
            "admit",
            lambda: self.f.contract.admit(self.f.buyer, admission, signatures),
            apply_to_model,
        )
        if joins:
            self.join(who, ETHER)

    @limit_repeated_reverts("join")
    @rule(who=st.integers(4, 8), stake=st.sampled_from([ETHER + 5, ETHER - 1]))
    def join(self, who, stake):
        actor = self.actors[who]
        self.call_both(
            "join",
            lambda: actor.contract.join(actor.key, stake),
            lambda now: self.contract_model.join(actor.address, stake),
        )

    @limit_repeated_reverts("remove")
    @rule(who=st.integers(3, 8), how=signature_modes)
    def remove(self, who, how):
        member = self.actors[who].address
        signatures, signers = self.sign_statement(create_removal_statement(member), how)

        def apply_to_model(now):
            self.contract_model.require_open()
            self.contract_model.require_majority(signers, for_block=False)
            self.contract_model.remove(member, now)

        self.call_both(
            "remove",
            lambda: self.f.contract.remove(self.f.buyer, member, signatures),
            apply_to_model,
        )

    @limit_repeated_reverts("resign")
    @rule(who=st.integers(3, 8))
    def resign(self, who):
        actor = self.actors[who]
        self.call_both(
            "resign",
            lambda: actor.contract.resign(actor.key),
            lambda now: self.contract_model.resign(actor.address, now),
        )

    @limit_repeated_reverts("slash")
    @rule(
        who=st.integers(2, 6),
        kind=st.sampled_from(
            [
                StatementKind.COMMITMENT,
                StatementKind.BALLOT,
                StatementKind.BALLOT,
                StatementKind.ENDORSEMENT,
            ]
        ),
        fault=st.sampled_from([None, None, "same content", "other signer", "other attempt"]),
    )
    def slash(self, who, kind, fault):
        offender, domain = self.actors[who].key, self.f.domain
        first = Statement(kind, 3, 1, hash_words(1))
        content = hash_words(1 if fault == "same content" else 2)
        second = Statement(kind, 3, 1 + (fault == "other attempt"), content)
        second_signer = self.actors[0].key if fault == "other signer" else offender
        proof = (first, offender.sign(domain, first)), (second, second_signer.sign(domain, second))

        def apply_to_model(now):
            self.contract_model.require_open()
            if fault or kind == StatementKind.ENDORSEMENT:
                raise ContractRevertError("NotAnOffence")
            self.contract_model.slash(offender.address, now)

        self.call_both("slash", lambda: self.f.contract.slash(self.f.buyer, *proof), apply_to_model)

    @limit_repeated_reverts("close")
    @rule(
        how=st.sampled_from([None] * 6 + INVALID_SIGNATURE_MODES + VALID_SIGNATURE_MODES),
        omits=st.booleans(),
    )
    def close(self, how, omits):
        closing = create_closing_statement()
        signatures, signers = self.sign_statement(closing, how) if how else ([], [])
        debtors = self.contract_model.list_debtors()[omits:]

        def apply_to_model(now):
            self.contract_model.require_open()
            if (
                self.height < self.terms.rounds
                and now < self.last_final_at + self.terms.stall_seconds
            ):
                if not signatures:
                    raise ContractRevertError("TooEarly")
                self.contract_model.require_majority(signers, for_block=False)
            return self.contract_model.close(debtors)

        if done := self.call_both(
            "close",
            lambda: self.f.contract.close(self.f.buyer, debtors, signatures),
            apply_to_model,
        ):
            self.check_settlement(*done)

    def check_settlement(self, events, credits):
        assert extract_credits(*events[:2]) == credits
        deferred = events[2].entries if events[2:] else ()
        assert deferred == self.contract_model.pack_deferred_entries()

    @precondition(lambda machine: machine.contract_model.deferred)
    @rule(who=actor_indices)
    def post(self, who):
        actor = self.actors[who]
        self.call_both(
            "post",
            lambda: actor.contract.post(actor.key),
            lambda now: self.contract_model.post_deferred_entries(),
        )

    @limit_repeated_reverts("relayed withdrawals")
    @rule(whose=st.lists(st.integers(0, 6), min_size=1, max_size=3), late=st.booleans())
    def withdraw_for(self, whose, late):
        keys, statement = (
            [self.actors[who].key for who in whose],
            create_withdrawal_statement(self.height + late),
        )
        requests = [key.sign(self.f.domain, statement) for key in keys]

        def apply_to_model(now):
            self.contract_model.require_posted()
            for key in () if late else keys:
                if any(self.contract_model.calculate_withdrawal(key.address, now)):
                    self.contract_model.withdraw(key.address, now)

        relay = self.f.contract.withdraw_for
        self.call_both("relayed withdrawals", lambda: relay(self.f.buyer, requests), apply_to_model)

    @limit_repeated_reverts("withdraw")
    @rule(who=actor_indices, to_itself=st.booleans())
    def withdraw(self, who, to_itself):
        actor = self.actors[who]
        to = actor.address if to_itself and actor.payee else SINK
        before = self.rpc.get_balance(to)

        def apply_to_model(now):
            self.contract_model.require_posted()
            if (
                actor.refuses
                and to != SINK
                and any(self.contract_model.calculate_withdrawal(actor.address, now))
            ):
                raise ContractRevertError("TransferFailed")
            return self.contract_model.withdraw(actor.address, now)

        name = "withdraw" if to == SINK else "withdraw to a hostile payee"
        done = self.call_both(
            name, lambda: actor.contract.withdraw_funds(actor.key, to), apply_to_model
        )
        assert self.rpc.get_balance(to) - before == (sum(done[1]) if done else 0)

    @invariant()
    def check_balance_covers_all_liabilities(self):
        contract, balance = self.f.contract, self.f.get_balance()
        accounts = {
            member: contract.read_account(member) for member in self.contract_model.accounts
        }
        in_escrow = contract.call_view("inEscrow")
        assert balance == self.transferred_wei["in"] - self.transferred_wei["out"]
        unposted = sum(entry.pay for entry in self.contract_model.deferred)
        assert balance == in_escrow + unposted + sum(a.credit + a.stake for a in accounts.values())
        assert (accounts, in_escrow) == (
            self.contract_model.accounts,
            self.contract_model.totals.in_escrow,
        )

    def teardown(self):
        try:
            if self.f:
                self.assert_all_funds_withdrawable()
        finally:
            self.rpc.request("evm_revert", self.snapshot)  # Keeps the chain small.

    def assert_all_funds_withdrawable(self):
        """Check that all funds can be withdrawn from any state, without any member's signature."""
        self.advance_time(self.terms.stall_seconds)
        while self.contract_model.deferred or not self.contract_model.closed:
            self.post(0) if self.contract_model.deferred else self.close(None, omits=False)
        for who in reversed(range(len(self.actors))):
            self.withdraw(who, to_itself=True)
            if self.actors[who].refuses:
                self.withdraw(who, to_itself=False)
        assert self.f.get_balance() == 0
        assert self.actors[7].payee.count_reentrant_withdrawals() == 0
        audit = audit_contract(self.f.url, self.f.address)
        assert (audit.findings, audit.totals) == ([], self.contract_model.totals)


def run_random_calls(kind, calls, steps):
    """Counts the outcomes of at least `calls` random calls, not counting each ending."""
    outcomes = Counter()

    class Machine(ContractStateMachine):
        def __init__(self):
            super().__init__(kind, outcomes)

        def teardown(self):
            self.outcomes = Counter()
            super().teardown()

    limits = settings(
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    while outcomes.total() < calls:
        sized = settings(limits, max_examples=(calls - outcomes.total()) // steps + 2)
        run_state_machine_as_test(seeded(outcomes.total())(Machine), settings=sized)
    print(f"{outcomes.total()} calls on {kind}:", sorted(outcomes.items()))
    return outcomes


def test_contract_and_model_agree_on_random_calls_on_anvil():
    outcomes = run_random_calls("anvil", CALLS, steps=50)
    succeeded = {name for name, outcome in outcomes if outcome == "ok"}
    assert succeeded >= {
        "fund",
        "finalise",
        "admit",
        "join",
        "remove",
        "resign",
        "slash",
        "withdraw",
        "post",
        "relayed withdrawals",
    }
    assert len({outcome for _, outcome in outcomes}) >= 10


def test_contract_and_model_agree_on_random_calls_on_ganache():
    assert run_random_calls("ganache", 500 if FULL_SIZE else 10, steps=30 if FULL_SIZE else 8)
