"""A private authority, and the certificate that it gives the deployment's broker."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFE = timedelta(days=3650)
PEM = serialization.Encoding.PEM
_USES = """digital_signature content_commitment key_encipherment data_encipherment key_agreement
    key_cert_sign crl_sign encipher_only decipher_only""".split()


def new_authority() -> bytes:
    """Its key and its certificate, as PEM."""
    key, name = ec.generate_private_key(ec.SECP256R1()), _name("turnlog authority")
    draft = _draft(name, key, "key_cert_sign").issuer_name(name)
    return _bundle(key, draft.sign(key, hashes.SHA256()))


def certificate_of(bundle: bytes) -> str:
    return x509.load_pem_x509_certificate(bundle).public_bytes(PEM).decode()


def issue(authority: bytes, hosts: list[str]) -> bytes:
    """A server's key and its certificate, as PEM."""
    signer = serialization.load_pem_private_key(authority, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    draft = (
        _draft(_name("turnlog broker"), key, "digital_signature")
        .issuer_name(x509.load_pem_x509_certificate(authority).subject)
        .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    )
    return _bundle(key, draft.sign(signer, hashes.SHA256()))


def _draft(name: x509.Name, key: ec.EllipticCurvePrivateKey, use: str) -> x509.CertificateBuilder:
    """With the extensions that Python 3.13 insists on."""
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # for laptops whose clock is behind
        .not_valid_after(now + LIFE)
        .add_extension(x509.BasicConstraints(use == "key_cert_sign", None), True)
        .add_extension(x509.KeyUsage(**{each: each == use for each in _USES}), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _bundle(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(PEM)
