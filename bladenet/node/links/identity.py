"""Self-signed TLS certificates: each member posts its own on the contract, from its address."""

from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from bladenet.consensus.messages import Record, decode_record, encode_record
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.node.config import split_address
from bladenet.primitives.protocol_errors import MalformedMessage
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.primitives.types import Address

CURVE = ec.SECP256R1()
# Valid at all times, so that no link depends on a clock. Leaving the federation ends it.
VALIDITY = (datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC))


class Contact(Record, frozen=True):
    """`certificate` is DER. A member with no `endpoint` can only dial out."""

    certificate: bytes
    endpoint: str | None

    @property
    def pem(self) -> bytes:
        """The certificate in PEM encoding."""
        certificate = x509.load_der_x509_certificate(self.certificate)
        return certificate.public_bytes(serialization.Encoding.PEM)


@dataclass(frozen=True, repr=False)
class TlsIdentity:
    """A node's TLS key and certificate.

    `contact` has no endpoint, since a node may learn its port only once it listens.
    """

    address: Address
    private_pem: bytes
    contact: Contact

    @staticmethod
    def from_key(key: SigningKey, domain: Domain) -> TlsIdentity:
        """Derive the identity for `domain` from `key`, so that no second secret is stored."""
        number = derive_random_number(key.secret, "tls", domain.chain_id, domain.contract)
        private = ec.derive_private_key(1 + number % (CURVE.group_order - 1), CURVE)
        certificate = _build_certificate(key.address, domain, private.public_key(), private)
        pem = private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        contact = Contact(certificate.public_bytes(serialization.Encoding.DER), None)
        return TlsIdentity(key.address, pem, contact)

    def encode_contact(self, endpoint: str | None = None) -> bytes:
        """Return the encoded contact with `endpoint`, as it is posted on the contract."""
        return encode_record(Contact(self.contact.certificate, endpoint))


def get_server_name(member: Address) -> str:
    """Return the DNS name in the certificate of `member`."""
    return f"{member.hex()}.bladenet.invalid"


def parse_contact(raw: bytes, member: Address, domain: Domain) -> Contact:
    """Decode the contact `raw`, and check that its certificate is for `member` and `domain`.

    All certificates become trust roots, so each must have exactly the form that this module makes.
    Another could vouch for further names, or keep the whole set from loading.
    """
    contact = decode_record(raw, Contact)
    try:
        if contact.endpoint is not None:
            split_address(contact.endpoint)
        certificate = x509.load_der_x509_certificate(contact.certificate)
        public = certificate.public_key()
        if not isinstance(public, ec.EllipticCurvePublicKey) or public.curve.name != CURVE.name:
            raise ValueError("the key is not on P-256")
        expected = _build_certificate(member, domain, public, ec.derive_private_key(1, CURVE))
        if certificate.tbs_certificate_bytes != expected.tbs_certificate_bytes:
            raise ValueError("the certificate is not for this member and federation")
        certificate.verify_directly_issued_by(certificate)
    except (ValueError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise MalformedMessage(f"the announced contact: {error}", member) from error
    return contact


def _build_certificate(
    member: Address,
    domain: Domain,
    public: ec.EllipticCurvePublicKey,
    signer: ec.EllipticCurvePrivateKey,
) -> x509.Certificate:
    name = x509.Name.from_rfc4514_string(
        f"CN=0x{member.hex()},OU=0x{domain.contract.hex()},O={domain.chain_id}"
    )
    return (
        x509.CertificateBuilder(name, name, public, 1, *VALIDITY)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(get_server_name(member))]), False)
        .sign(signer, hashes.SHA256(), ecdsa_deterministic=True)
    )
