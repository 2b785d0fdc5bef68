"""Certificates and keys as people have them, right and wrong."""

import ssl

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat

from sparkfleet.site import certificates, secrets
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import InputError
from tests.access.issuing import NAME, authority, issue

CA = authority()
OURS, OTHER = issue(by=CA), issue(by=CA)
CHAIN = OURS.pem + CA.pem
LOCKED = BestAvailableEncryption(b"sesame")
WEAK = issue(private=rsa.generate_private_key(65537, 1024))
MISTAKES = {
    "no key": (CHAIN, None, "sparkfleet_tls_key is not. TLS needs both"),
    "no certificate": (None, OURS.key, "sparkfleet_tls_certificate is not. TLS needs both"),
    "swapped": (OURS.key, CHAIN, "Is it swapped"),
    "the certificate twice": (CHAIN, CHAIN, "holds no private key"),
    "another key": (CHAIN, OTHER.key, "is not the key of"),
    "the CA first": (CA.pem + OURS.pem, OURS.key, "Put the server's own first"),
    "passphrase": (CHAIN, OURS.key_as(encryption=LOCKED), "has a passphrase"),
    "old passphrase": (CHAIN, OURS.key_as(PrivateFormat.TraditionalOpenSSL, LOCKED), "has a passphrase"),
    "ssh": (CHAIN, OURS.key_as(PrivateFormat.OpenSSH), "a key for SSH"),
    "der": (OURS.certificate.public_bytes(Encoding.DER), OURS.key, "is not PEM"),
    "utf-16": (CHAIN.encode("utf-16"), OURS.key, "is not PEM"),
    "empty": ("", OURS.key, "no certificate in PEM"),
    "request": (OURS.pem.replace("CERTIFICATE", "CERTIFICATE REQUEST"), OURS.key, "a signing request"),
    "chain cut short": (CHAIN[:-100], OURS.key, "cut short"),
    "key cut short": (CHAIN, OURS.key[:-60], "cut short"),
    "no names": (CA.pem, CA.key, "no subjectAltName"),
    "weak": (WEAK.pem, WEAK.key, "has 1024 bits"),
    "huge": (CHAIN + " " * (2 << 20), OURS.key, "too large"),
    "encrypted": (CHAIN, "$ANSIBLE_VAULT;1.1;AES256\n3132\n", "still encrypted"),
}


def in_files(folder, chain, key):
    given = {}
    for name, content in (("tls_certificate", chain), ("tls_key", key)):
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            given[name] = str(folder / name)
    return Settings(**given)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_without_the_key(tmp_path, name):
    chain, key, part = MISTAKES[name]
    with pytest.raises(InputError, match=part) as refusal:
        certificates.read_pair(in_files(tmp_path, chain, key))
    assert OURS.key.splitlines()[1] not in str(refusal.value)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"Bag Attributes\n    friendlyName: café\n{text}\n\n",
        lambda text: text.strip().replace("\n", " "),
        lambda text: OURS.key_as(PrivateFormat.TraditionalOpenSSL) + CHAIN,
    ],
    ids=["on Windows", "with remarks", "folded by YAML", "both in one"],
)
def test_the_nodes_get_the_same_however_it_was_saved(tmp_path, saved):
    as_text = Settings(tls_certificate=saved(CHAIN), tls_key=saved(OURS.key))
    for settings in (as_text, in_files(tmp_path, saved(CHAIN), saved(OURS.key))):
        pair = certificates.read_pair(settings)
        assert (pair.chain, pair.key) == (CHAIN, OURS.key)
    (tmp_path / "both").write_text(pair.key + pair.chain)
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tmp_path / "both")
    assert OURS.key.splitlines()[1] not in secrets.masked(f"{pair} {OURS.key}")


@pytest.mark.parametrize(
    ("days", "said"),
    [
        ((-60, 30), None),
        ((-80, 10), "expires on"),
        ((-1, 5), None),
        ((-5, 1), "expires on"),
        ((-90, -1), "expired on"),
        ((1, 90), "is not valid before"),
    ],
)
def test_its_dates_are_told_when_they_matter(days, said):
    found = certificates.parse(issue(days=days).pem)
    told = found.invalidity() or found.near_end()
    assert told.startswith(said) if said else told is None


@pytest.mark.parametrize(
    ("names", "address", "host"),
    [
        ([NAME, "192.0.2.11"], "192.0.2.11", "192.0.2.11"),
        (["192.0.2.99", NAME], "192.0.2.11", NAME),
        ([NAME, "Spark-1"], "192.0.2.11", "spark-1"),
        (["*.example.org"], "192.0.2.11", "spark-a1.example.org"),
        ([NAME, "localhost"], "127.0.0.1", "localhost"),
        (["localhost", NAME], "192.0.2.11", NAME),
    ],
)
def test_the_url_has_a_host_that_the_certificate_covers(names, address, host):
    assert certificates.parse(issue(names).pem).host_for(address, "spark-a1", "spark-1") == host
