"""vLLM's API on rank 0, behind our guard."""

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving.api import DRAIN_FILE
from sparkfleet_runtime.node.serving.client import NoAnswer
from tests.simulation.rank import flaw_of

_GUARD_DRAINS_FOR = 10


class Engine:
    def __init__(self, process):
        self._process, self._host, self._world = process, process.host, process.world

    def complete(self, layout, launch, timeout):
        self._generate(timeout)

    def warm_up(self, layout, launch, timeout):
        self._generate(timeout)

    def speed(self, layout, launch, timeout):
        self._generate(timeout)
        return {"first_token_seconds": 0.1, "tokens_per_second": 30.0}

    def answers(self, layout, launch, timeout):
        meeting = self._generate(timeout)
        flaw = flaw_of(meeting.launch)
        if flaw == "nan":
            raise SparkfleetError("the model answers with NaN or infinite logprobs")
        is_wrong = flaw == "wrong" or any(rank.is_wrong for rank in meeting.ranks.values())
        return [[{"yes": -3.0 if is_wrong else -0.2, "no": -4.0}]]

    def noise(self, layout, launch, recorded, timeout):
        self._generate(timeout)
        return 0.0

    def sit(self, layout, launch, exam, timeout):
        """Its faults are too slight for the known answers, and show only in the logprobs."""
        self._generate(timeout)
        return [{"name": "answers", "passed": "chat", "detail": "5 of 5 right"}]

    def progress_marks(self, layout, launch, timeout):
        meeting = self._reply(timeout)
        if self._world.is_overloaded and meeting.is_stepping:
            meeting.tokens += 1
        return [f"vllm:generation_tokens_total {meeting.tokens}"]

    def running_requests(self, layout, launch, timeout):
        self._reply(timeout)
        return 8 if self._world.is_overloaded else 0

    def _meeting(self):
        rank = self._host.rank
        if not (rank and rank.number == 0 and rank.meeting and rank.meeting.is_complete) or rank.ended:
            raise NoAnswer("did not answer: connection refused")
        return rank.meeting

    def _reply(self, timeout):
        """To a request that runs no model. A busy server is slow even with those."""
        meeting = self._meeting()
        delay = self._world.random.uniform(0, 2.5) if self._world.is_overloaded else 0
        if meeting.head.is_frozen or delay > timeout:
            self._process.sleep(timeout)
            raise NoAnswer("did not answer: timed out")
        if delay:
            self._process.sleep(delay)
        return meeting

    def _generate(self, timeout):
        meeting = self._meeting()
        flag = self._host.storage.names.get(str(DRAIN_FILE))
        if flag and self._host.wall_time() - flag.version / 1e9 < _GUARD_DRAINS_FOR:
            raise SparkfleetError("answered 503: The cluster is switching releases.")
        deadline = self._world.loop.now + timeout
        self._process.sleep(0.1)
        # Under load a new request queues behind long ones. Clients find a new engine only once it is warm.
        while not meeting.is_stepping or (self._world.is_overloaded and meeting.tokens):
            if meeting.head.ended:
                raise NoAnswer("did not answer: connection reset")
            if self._world.loop.now >= deadline:
                raise NoAnswer("did not answer: timed out")
            self._process.sleep(min(1, timeout))
        meeting.tokens += 1
        return meeting
