"""Our own EIP-712 code, against eth_account's."""

import pytest
from eth_account.messages import encode_typed_data

from bladenet.chain.wallet import Account
from bladenet.primitives.signing import (
    Domain,
    SigningKey,
    Statement,
    StatementKind,
    hash_words,
    recover_signer,
)


@pytest.mark.parametrize("kind", StatementKind)
def test_statements_are_signed_as_a_wallet_signs_them(kind):
    key, domain = SigningKey.from_seed(kind, "wallet"), Domain(11_155_111, hash_words(kind)[:20])
    statement = Statement(kind, 2**32 - 1, 7, hash_words(kind, 1))
    fields = {"kind": "uint8", "height": "uint32", "attempt": "uint32", "content": "bytes32"}
    message = encode_typed_data(
        {
            "name": "bladenet",
            "version": "1",
            "chainId": domain.chain_id,
            "verifyingContract": domain.contract,
        },
        {"Statement": [{"name": name, "type": type_} for name, type_ in fields.items()]},
        {name: getattr(statement, name) for name in fields},
    )
    reference = Account.sign_message(message, key.secret)
    compact = reference.r.to_bytes(32) + ((reference.v - 27) << 255 | reference.s).to_bytes(32)
    assert key.sign(domain, statement) == compact
    assert recover_signer(domain, statement, compact) == key.address
    assert Account.from_key(key.secret).address.lower() == f"0x{key.address.hex()}"
