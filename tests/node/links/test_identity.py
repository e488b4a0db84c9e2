import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.consensus.messages import encode_record
from bladenet.node.links.identity import VALIDITY, Contact, TlsIdentity, parse_contact
from bladenet.primitives.protocol_errors import MalformedMessage
from bladenet.primitives.signing import Domain, SigningKey

DOMAIN = Domain(1, bytes(20))
KEY = SigningKey.from_seed(0, "a")
IDENTITY = TlsIdentity.from_key(KEY, DOMAIN)


def test_a_restart_makes_the_same_certificate_and_so_costs_no_announcement():
    announced = TlsIdentity.from_key(KEY, DOMAIN).encode_contact("farm.example:7445")
    contact = parse_contact(announced, KEY.address, DOMAIN)
    assert contact == Contact(IDENTITY.contact.certificate, "farm.example:7445")


def test_a_certificate_serves_one_member_in_one_federation():
    other_contract, other_chain = Domain(1, b"\1" * 20), Domain(2, bytes(20))
    thief = SigningKey.from_seed(0, "b").address
    for member, domain in (
        (thief, DOMAIN),
        (KEY.address, other_contract),
        (KEY.address, other_chain),
    ):
        with pytest.raises(MalformedMessage, match="not for this member"):
            parse_contact(IDENTITY.encode_contact(), member, domain)


def test_ca_certificate_is_rejected():
    private = serialization.load_pem_private_key(IDENTITY.private_pem, None)
    name = x509.load_der_x509_certificate(IDENTITY.contact.certificate).subject
    authority = (
        x509.CertificateBuilder(name, name, private.public_key(), 1, *VALIDITY)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(private, hashes.SHA256())
    )
    contact = Contact(authority.public_bytes(serialization.Encoding.DER), None)
    with pytest.raises(MalformedMessage):
        parse_contact(encode_record(contact), KEY.address, DOMAIN)


@pytest.mark.parametrize(
    "endpoint", ["unix:/run/x", "a:1,b:2", "host", "a:70000", "a:1\n", "a/b:1"]
)
def test_an_endpoint_is_a_host_and_a_port_and_nothing_else(endpoint):
    with pytest.raises(MalformedMessage, match="host and a port"):
        parse_contact(IDENTITY.encode_contact(endpoint), KEY.address, DOMAIN)


@settings(max_examples=400)
@given(st.data())
@pytest.mark.filterwarnings("ignore::cryptography.utils.CryptographyDeprecationWarning")
def test_modified_certificate_raises_malformed_message(data):
    raw = bytearray(IDENTITY.contact.certificate)
    for index in data.draw(st.sets(st.integers(0, len(raw) - 1), min_size=1, max_size=2)):
        raw[index] ^= data.draw(st.integers(1, 255))
    with pytest.raises(MalformedMessage):
        parse_contact(encode_record(Contact(bytes(raw), None)), KEY.address, DOMAIN)


@given(st.binary(max_size=1024))
def test_random_contact_bytes_raise_malformed_message(raw):
    with pytest.raises(MalformedMessage):
        parse_contact(raw, KEY.address, DOMAIN)
