"""One look at a cluster, in the terms of those who use its endpoint."""

from functools import cached_property
from ipaddress import ip_address

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.remote.node import Node
from sparkfleet.serving import certificate, endpoint
from sparkfleet.site.access import keys_of
from sparkfleet.site.vaulted import Secret
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving import api, keys
from sparkfleet_runtime.node.state import Deployment, Label


class Sighting:
    """An attribute raises `SparkfleetError` if the nodes that were reached cannot tell."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._seen = Observed(cluster)

    @property
    def tokens(self) -> list[str]:
        """Of the launch that is meant to run, and of an open trial. Each switch makes a new one.

        Undoing a trial restarts the ranks too, although the launch on record stays the same.
        """
        launches = (self._launch, self._seen.state["trial"])
        if self._seen.state["wanted"] != "running":
            return []
        return [launch["token"] for launch in launches if launch]

    @property
    def serves(self) -> bool:
        if self.tokens and not (self._seen.head or self._cluster.complete):
            raise self._unreached()
        return self._seen.state["wanted"] == "running" and self._seen.is_serving

    @property
    def url(self) -> str | None:
        if not (self._launch and self.address):
            return None
        presented = certificate.on(self._head) if self._launch.get("tls") else None
        host = endpoint.host_for(self._head, self.address, presented) if presented else self.address
        return endpoint.url_of(self._launch, host)

    @property
    def address(self) -> str | None:
        if not self._launch:
            return None
        # Only an API that listens on every address needs rank 0 to tell.
        if not ip_address(self._launch["api_host"]).is_unspecified:
            return self._launch["api_host"]
        return endpoint.address_of(self._head, self._launch)

    @property
    def port(self) -> int | None:
        return self._launch["api_port"] if self._launch else None

    @property
    def is_loopback(self) -> bool | None:
        return not api.is_public(self._launch) if self._launch else None

    @property
    def served_name(self) -> str | None:
        return self._launch["served_name"] if self._launch else None

    @property
    def release(self) -> str | None:
        return self._launch["release"] if self._launch else None

    @property
    def model(self) -> str | None:
        return self._launch["artifact"] if self._launch else None

    @property
    def model_name(self) -> str | None:
        return self._label.get("model") if self._label else None

    @property
    def model_source(self) -> str | None:
        return self._label.get("model_source") if self._label else None

    @property
    def profile(self) -> str | None:
        return self._launch.get("profile") if self._launch else None

    @property
    def api_key(self) -> Secret | None:
        """A node hands out only the hash of its main key, against which this run's keys are held."""
        digest = self._launch and self._seen.surveys[self._head]["key"]
        if not digest:
            return None
        matching = [key for key in keys_of(self._cluster.settings).values() if keys.digest(key) == digest]
        if not matching:
            raise SparkfleetError(
                "The endpoint has a key that this run lacks. Open the vault or set SPARKFLEET_API_KEY; "
                "if the key has changed, run deploys/serve.py first."
            )
        return Secret("the API key", matching[0])

    @property
    def _launch(self) -> Deployment | None:
        if not self._cluster.nodes:
            raise self._unreached()
        return self._seen.state["current"]

    @property
    def _label(self) -> Label | None:
        return self._launch.get("label") if self._launch else None

    @cached_property
    def _head(self) -> Node:
        assert self._launch
        head = self._seen.head or self._seen.placement(self._launch)[self._launch["addresses"][0]]
        if not head:
            raise self._unreached()
        return head

    def _unreached(self) -> SparkfleetError:
        reasons = " ".join(self._cluster.unreachable.values())
        return SparkfleetError(f"Its rank 0 was not reached. {reasons or 'Check --limit and the inventory.'}")
