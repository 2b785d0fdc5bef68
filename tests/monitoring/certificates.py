"""A certificate as an owner makes one."""

import subprocess


def self_signed(folder, name="llm.lab.example"):
    chain, key = folder / "tls.crt", folder / "tls.key"
    command = (
        f"openssl req -x509 -newkey ed25519 -nodes -days 90 -subj /CN=lab -addext subjectAltName=DNS:{name}"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", chain], check=True, capture_output=True)
    return chain, key
