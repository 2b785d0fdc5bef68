"""The TLS certificate that a cluster's nodes hold. Reading it needs no vault."""

from collections.abc import Iterator

from sparkfleet.cluster.observed import Observed
from sparkfleet.site import certificates
from sparkfleet.site.certificates import CERTIFICATE, Certificate
from sparkfleet_runtime.node.serving import tls

RENEW = f"Renew {CERTIFICATE}, and run deploys/access.py"


def described(held: tls.Held | None) -> Certificate | None:
    return certificates.parse(held["chain"]) if held else None


def certificate_troubles(seen: Observed) -> Iterator[str]:
    if not (seen.head and seen.active and seen.active.get("tls")):
        return
    found = described(seen.surveys[seen.head]["certificate"])
    if not found:
        yield f"{seen.head}: the TLS certificate is lost or damaged. deploys/access.py restores it."
    elif warning := found.invalidity() or found.near_end():
        yield f"The TLS certificate {warning}. {RENEW}."
