"""Real vLLM on a lab that many tests share."""


class Served:
    """One `serve.py`, with these members in the inventory or with all hosts."""

    def __init__(self, fleet, settings, members=None, **options):
        self.fleet, self.members, self._settings = fleet, members, settings
        fleet.members = members
        fleet.lab.variables = {}
        fleet.use(**settings)
        self.said = fleet.deploy("serve", **options).stdout
        self.variables = dict(fleet.lab.variables)
        self.launch = self._launch()

    def again(self):
        """Returns the fleet, serving as it did then. A start is dear, so ranks that do so already stay."""
        self.fleet.members = self.members
        self.fleet.lab.variables = dict(self.variables)
        request = {"model": self.launch["served_name"], "prompt": "Hi", "max_tokens": 1}
        if self._launch() != self.launch or not self.fleet.request(request, timeout=60):
            self.fleet.deploy("serve")
        return self.fleet

    def on(self, members, **settings):
        """Returns what one `serve.py` makes of it, with these hosts in the inventory and these settings."""
        return Served(self.fleet, self._settings | settings, members)

    def _launch(self):
        state = self.fleet.state()
        running = state["trial"] or state["current"]
        return {part: running[part] for part in ("release", "artifact", "args", "served_name", "addresses")}
