"""The API's certificate and its private key, read and checked on the controller."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import SecretStr

from sparkfleet.site import files, secrets
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import some

CERTIFICATE, KEY = f"{PREFIX}tls_certificate", f"{PREFIX}tls_key"
_SOON = timedelta(days=14)
_LEAST_RSA_BITS = 2048
_A_CERTIFICATE = re.compile(r"BEGIN CERTIFICATE-")
_A_KEY = re.compile(r"BEGIN [A-Z ]*PRIVATE KEY-")


class NoFile(InputError):
    """Another machine may well have it."""


@dataclass(frozen=True)
class Certificate:
    """The first of a chain, which is the server's own."""

    names: list[str]  # of hosts, and addresses
    start: datetime
    end: datetime
    is_self_signed: bool

    def __str__(self) -> str:
        return f"{some(self.names) or 'no host'}, valid until {self.end:%Y-%m-%d}"

    def covers(self, host: str) -> bool:
        wildcard = "*." + host.lower().partition(".")[2]
        return host.lower() in self.names or wildcard in self.names

    def host_for(self, address: str, hostname: str, *aliases: str) -> str:
        """What a client must call the host at that address, in order to accept this certificate."""
        known = [address, *aliases, hostname]
        if is_address(address) and ip_address(address).is_loopback:
            known.insert(1, "localhost")
        # A wildcard leaves the first label open, and the host's own name is the likeliest.
        label = hostname.partition(".")[0].lower()
        listed = sorted(self.names, key=lambda name: (is_address(name), name == "localhost", "*" in name))
        candidates = [*known, *(name.replace("*", label) for name in listed)]
        return next(filter(self.covers, candidates), address)

    def invalidity(self) -> str | None:
        """Why clients refuse it just now."""
        now = datetime.now(UTC)
        if now > self.end:
            return f"expired on {self.end:%Y-%m-%d at %H:%M} UTC"
        if now < self.start:
            return f"is not valid before {self.start:%Y-%m-%d at %H:%M} UTC"
        return None

    def refusal(self) -> str | None:
        invalidity = self.invalidity()
        return invalidity and f"{CERTIFICATE} {invalidity}, so clients would refuse it. Give a valid one."

    def near_end(self) -> str | None:
        """One that is issued for a few days is not near its end all its life."""
        left = self.end - datetime.now(UTC)
        if timedelta(0) <= left < min(_SOON, (self.end - self.start) / 4):
            return f"expires on {self.end:%Y-%m-%d at %H:%M} UTC"
        return None


@dataclass(frozen=True)
class Pair:
    """Both are written anew in PEM, so that a node gets the same however the files were saved."""

    certificate: Certificate
    chain: str
    key: str = field(repr=False)


def is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def parse(chain: str) -> Certificate | None:
    """None if it is damaged."""
    try:
        return _described(x509.load_pem_x509_certificate(chain.encode()))
    except ValueError:
        return None


def read_certificate(value: Path | SecretStr) -> Certificate:
    return _described(_chain(_text(CERTIFICATE, value))[0])


def read_pair(settings: Settings) -> Pair:
    """Raises `InputError` for any mistake but that of its dates, on which the caller decides."""
    if not settings.tls_key:
        raise InputError(f"{CERTIFICATE} is set, and {KEY} is not. TLS needs both.")
    if not settings.tls_certificate:
        raise InputError(f"{KEY} is set, and {CERTIFICATE} is not. TLS needs both.")
    chain = _chain(_text(CERTIFICATE, settings.tls_certificate))
    key = _key(_text(KEY, settings.tls_key))
    _require_match(chain, key)

    certificate = _described(chain[0])
    if not certificate.names:
        raise InputError(
            f"{CERTIFICATE} has no subjectAltName, so most clients would refuse it. Have it issued with the "
            "API's name or address there."
        )
    plain = key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    secrets.hide(plain.decode())
    links = [link.public_bytes(Encoding.PEM).decode() for link in chain]
    return Pair(certificate, "".join(links), plain.decode())


def _text(setting: str, value: Path | SecretStr) -> str:
    if isinstance(value, SecretStr):
        text = value.get_secret_value()
    else:
        try:
            text = files.read_text(value, 1, "Name a PEM file.")
        except FileNotFoundError:
            raise NoFile(f"{setting}: {value} is no file on this machine. Check its name.") from None
        except InputError as error:
            if isinstance(error.__context__, UnicodeDecodeError):
                raise InputError(
                    f"{setting}: {value} is not PEM, which is plain text. Convert DER or PKCS #12 with "
                    "openssl, and save UTF-16 as UTF-8."
                ) from None
            raise InputError(f"{setting}: {error}") from None
    if text.startswith("$ANSIBLE_VAULT"):
        raise InputError(
            f"{setting} is still encrypted. Name its file in an Ansible inventory, or mark its text `!vault`."
        )
    return text


def _chain(text: str) -> list[x509.Certificate]:
    if not _A_CERTIFICATE.search(text):
        raise InputError(f"{CERTIFICATE} holds {_in_place_of_a_certificate(text)}")
    damaged = InputError(f"{CERTIFICATE} holds a certificate that is damaged or cut short. Copy it again.")
    try:
        chain = x509.load_pem_x509_certificates(text.encode())
        _described(chain[0])  # Its extensions are parsed only now.
    except (ValueError, x509.InvalidVersion, x509.DuplicateExtension):
        raise damaged from None
    if len(chain) != len(_A_CERTIFICATE.findall(text)):
        raise damaged
    return chain


def _in_place_of_a_certificate(text: str) -> str:
    if _A_KEY.search(text):
        return f"a private key, and no certificate. Is it swapped with {KEY}?"
    if "CERTIFICATE REQUEST" in text:
        return "a signing request. Give the certificate that was issued for it."
    return "no certificate in PEM. Give one with a line BEGIN CERTIFICATE."


def _key(text: str) -> PrivateKeyTypes:
    if not _A_KEY.search(text):
        raise InputError(f"{KEY} holds no private key in PEM. Give one with a line BEGIN PRIVATE KEY.")
    if "BEGIN OPENSSH" in text:
        raise InputError(f"{KEY} holds a key for SSH. Give the one that the certificate was issued for.")
    try:
        key = serialization.load_pem_private_key(text.encode(), password=None)
    except TypeError:
        raise InputError(
            f"{KEY} has a passphrase, which nobody can type when a rank starts. Take it off with "
            "`openssl pkey -in OLD -out NEW`, and then run `ansible-vault encrypt NEW`."
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{KEY} holds a key that is damaged or cut short. Copy it again.") from None
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size < _LEAST_RSA_BITS:
        raise InputError(
            f"{KEY} has {key.key_size} bits, which OpenSSL refuses. Use {_LEAST_RSA_BITS} or more."
        )
    return key


def _require_match(chain: list[x509.Certificate], key: PrivateKeyTypes) -> None:
    if _is_for(chain[0], key):
        return
    if any(_is_for(link, key) for link in chain):
        raise InputError(
            f"{CERTIFICATE} has its certificates in the wrong order. Put the server's own first."
        )
    raise InputError(
        f"{KEY} is not the key of {CERTIFICATE} ({_described(chain[0])}). Give the two that belong together."
    )


def _is_for(certificate: x509.Certificate, key: PrivateKeyTypes) -> bool:
    try:
        return certificate.public_key() == key.public_key()
    except (UnsupportedAlgorithm, ValueError):
        return False


def _described(certificate: x509.Certificate) -> Certificate:
    names = []
    with suppress(x509.ExtensionNotFound):
        alternatives = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names += [name.lower() for name in alternatives.get_values_for_type(x509.DNSName)]
        names += [str(address) for address in alternatives.get_values_for_type(x509.IPAddress)]
    return Certificate(
        # A name goes into a command that is printed to be pasted.
        names=[name for name in names if re.fullmatch(r"(\*\.)?[\w.:-]+", name)],
        start=certificate.not_valid_before_utc,
        end=certificate.not_valid_after_utc,
        is_self_signed=certificate.issuer == certificate.subject,
    )
