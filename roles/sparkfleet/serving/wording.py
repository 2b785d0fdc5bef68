"""What a deploy says of serving when it ends."""

from sparkfleet.cluster.observed import Observed
from sparkfleet.remote.node import Node
from sparkfleet.serving import exam
from sparkfleet.serving.endpoint import endpoint
from sparkfleet_runtime.node.state import Deployment


def conclusion(seen: Observed, serving: Deployment, head: Node | None = None) -> str:
    """What was proved, what runs, and where it serves."""
    cluster = seen.cluster
    running = f"{cluster.name} runs {seen.described(serving).title}."
    if "profile" in serving:
        running += f" {cluster.name} remembers the profile {serving['profile']}."
    return "\n".join(filter(None, (exam.summary(serving), running, endpoint(cluster, serving, head))))
