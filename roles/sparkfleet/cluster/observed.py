"""What a cluster's nodes say that they are doing."""

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.described import Described, label_of_release
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.serving import control, decide, trial
from sparkfleet_runtime.node.serving.decide import Verdict
from sparkfleet_runtime.node.state import Deployment, Label, Launch


class Observed:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        surveys = each(cluster.nodes, lambda node: node.call(control.survey))
        self.surveys = dict(zip(cluster.nodes, surveys, strict=True))
        self.reports = {node: survey["watch"] for node, survey in self.surveys.items()}
        # As the last controller left it.
        states = [survey["state"] for survey in surveys]
        self.stored = decide.merged(states, cluster.name, len(cluster.members))
        # They have moved in from another cluster, or have come back to this one.
        self.strangers = [node for node in cluster.nodes if self._is_stranger(node)]
        self._own = [node for node in cluster.nodes if node not in self.strangers]
        # The inventory's order may have changed since the ranks started.
        self.head = next((node for node in self._own if self.reports[node]["rank"] == 0), None)
        self.verdict = self._verdict()
        # With what the nodes have made of that controller's trial.
        self.state = decide.settled(self.stored, self.verdict) if self.verdict else self.stored
        self.active = state.active(self.state)
        self.agreed = all(survey["state"] == self.state and not survey["damage"] for survey in surveys)

    @property
    def phase(self) -> str:
        if not (self.head and self.active) or self.reports[self.head]["token"] != self.active["token"]:
            return "waiting"
        return self.reports[self.head]["phase"]

    @property
    def is_serving(self) -> bool:
        ranked = [node for node in self._own if self.reports[node]["rank"] is not None]
        return self.phase == "serving" and all(self.surveys[node]["running"] for node in ranked)

    @property
    def is_outdated(self) -> bool:
        return any(survey["outdated"] for survey in self.surveys.values())

    @property
    def unproved(self) -> Deployment | None:
        """The trial that a deploy left behind, unless it was proved."""
        is_proved = self.verdict and self.verdict["outcome"] == "proved"
        return None if is_proved else self.stored["trial"]

    @property
    def profile(self) -> str:
        """The one that the nodes remember. An open trial's counts, so that a plain deploy sees it through."""
        is_open = self.verdict and self.verdict["outcome"] == "open"
        deployment = self.state["trial"] if is_open else self.state["current"]
        return state.profile_of(deployment) if deployment else state.NO_PROFILE

    def has_stopped(self, node: Node) -> bool:
        """Whether that node's own state says so, once its trial has failed."""
        own = self.surveys[node]["state"]
        return own["wanted"] == "stopped" or bool(own["terms"] and own["terms"]["otherwise"] == "stopped")

    def endpoints(self) -> dict[Node, Deployment]:
        """Each node that takes requests, with its launch. A stranger may do so for another cluster."""
        found = {self.head: self.active} if self.head and self.active and self.is_serving else {}
        for node in self.strangers:
            own = self.reports[node]
            launch = state.find(self.surveys[node]["state"], own["token"])
            if launch and own["phase"] == "serving":
                found[node] = launch
        return found

    def placement(self, launch: Launch) -> dict[str, Node | None]:
        """Which node has each address of the launch, in the order of the ranks."""
        addresses = launch["addresses"]
        # Hosts that were cloned from one disk have the same address when each is alone.
        nodes = sorted(self.cluster.nodes, key=lambda node: self.reports[node]["rank"] is None)
        nodes.sort(key=lambda node: node in self.strangers)
        owned = each(nodes, lambda node: node.call(control.own_addresses, addresses))
        owners: dict[str, Node | None] = dict.fromkeys(addresses)
        for node, own in zip(nodes, owned, strict=True):
            # A node runs one rank, whatever other addresses it has.
            if own and not owners[own[0]]:
                owners[own[0]] = node
        return owners

    def unplaced(self, launch: Launch) -> list[str]:
        """The launch's addresses that no node has."""
        return [address for address, node in self.placement(launch).items() if not node]

    def described(self, deployment: Deployment) -> Described:
        label = deployment.get("label") or self._label_of(deployment["release"])
        return Described(state.launch_part(deployment), state.selection_part(deployment), label)

    def story(self) -> str | None:
        """What has become of a trial that a deploy left behind."""
        tried, before = self.stored["trial"], self.stored["current"]
        if not tried:
            return None
        switch = self.described(tried).switch_from(self.described(before) if before else None)
        if not self.verdict:
            return f"{switch} is not on record as ended. Only rank 0 knows more."
        if self.verdict["outcome"] == "open":
            return f"{switch} is on trial. The nodes finish or undo it by themselves."
        if self.verdict["outcome"] == "proved":
            return f"{switch} was proved, and the nodes have kept it."
        back = "No rank runs."
        if self.active:
            back = f"The nodes went back to {self.described(self.active).title}."
        return f"{switch} failed and was undone: {self.verdict['reason']}. {back}"

    def _label_of(self, release: str) -> Label:
        """For a launch that an older sparkfleet recorded. Its release knows what it was built from."""
        for node in self.cluster.nodes:
            if record := node.call(releases.record_of, release):
                return label_of_release(record)
        return Label(sources={}, patches={})

    def _is_stranger(self, node: Node) -> bool:
        own = self.surveys[node]["state"]
        return bool(own["serial"]) and not decide.shares_launch(own, self.stored)

    def _verdict(self) -> Verdict | None:
        """None if there is no trial, or if its judge may be among the nodes that were not reached."""
        if not self.stored["trial"]:
            return None
        token = self.stored["trial"]["token"]
        for verdict in each(self.cluster.nodes, lambda node: node.call(trial.look, token)):
            if verdict:
                return verdict
        return decide.forgotten(token) if self.cluster.complete or self.head else None
