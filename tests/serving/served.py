"""Real vLLM on a lab that many tests share."""


class Served:
    """A model's first deploy, to all hosts, which are bare or stopped."""

    def __init__(self, fleet, settings, **options):
        self.fleet = fleet
        if any(fleet.pids()):
            fleet.deploy("stop")
        fleet.members = None
        fleet.lab.variables = {}
        fleet.use(**settings)
        self.said = fleet.deploy("serve", **options).stdout
        self.variables = dict(fleet.lab.variables)
        self.launch = self._launch()

    def again(self):
        """Returns the fleet, serving as it did then. A start is dear, so ranks that do so already stay."""
        self.fleet.members = None
        self.fleet.lab.variables = dict(self.variables)
        request = {"model": self.launch["served_name"], "prompt": "Hi", "max_tokens": 1}
        if self._launch() != self.launch or not self.fleet.request(request, timeout=60):
            self.fleet.deploy("serve")
        return self.fleet

    def on(self, members, *args, check_engine=False):
        """Returns the fleet, after one `serve.py` with only these hosts in the inventory."""
        self.fleet.members = members
        self.fleet.lab.variables = dict(self.variables)
        skipped = ["backend", "all-reduce"]
        if not check_engine:
            skipped.append("engine")
        self.fleet.deploy("serve", *args, skip_checks=skipped)
        return self.fleet

    def _launch(self):
        state = self.fleet.state()
        running = state["trial"] or state["current"]
        return {part: running[part] for part in ("release", "artifact", "args", "served_name", "addresses")}
