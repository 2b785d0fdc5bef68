"""A certificate authority for tests."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

NAME = "llm.example.org"


class Issued(NamedTuple):
    certificate: x509.Certificate
    private: object

    @property
    def pem(self):
        return self.certificate.public_bytes(Encoding.PEM).decode()

    @property
    def key(self):
        return self.key_as()

    def key_as(self, form=PrivateFormat.PKCS8, encryption=None):
        return self.private.private_bytes(Encoding.PEM, form, encryption or NoEncryption()).decode()


def issue(names=(NAME,), by=None, days=(-1, 90), subject="server", private=None):
    """It is a CA's if it has no names, and self-signed without `by`. `days` count from now."""
    private = private or ec.generate_private_key(ec.SECP256R1())
    own_name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)])
    start, end = (datetime.now(UTC) + timedelta(days=count) for count in days)
    builder = x509.CertificateBuilder(
        issuer_name=by.certificate.subject if by else own_name,
        subject_name=own_name,
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=end,
    ).add_extension(x509.BasicConstraints(ca=not names, path_length=None), critical=True)
    if names:
        listed = [x509.IPAddress(ip_address(n)) if n[0].isdigit() else x509.DNSName(n) for n in names]
        builder = builder.add_extension(x509.SubjectAlternativeName(listed), critical=False)
    return Issued(builder.sign(by.private if by else private, hashes.SHA256()), private)


def authority(subject="root", by=None):
    return issue((), by, days=(-400, 400), subject=subject)
