"""An order for changes that a plan would otherwise run side by side."""

from collections.abc import Callable
from functools import partial

from gevent.lock import Semaphore


class Agenda:
    """Each step runs once, after all that were added before it, and none runs after a failure.

    A plan runs the changes of single nodes in parallel, which would stop two lone hosts at once.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._done = 0
        self._failure: Exception | None = None
        self._running = Semaphore()

    def add(self, step: Callable[[], object]) -> Callable[[], None]:
        """Returns its action, which several changes may share."""
        self._steps.append(step)
        return partial(self._run_until, len(self._steps))

    def _run_until(self, count: int) -> None:
        with self._running:
            while self._done < count:
                if self._failure:
                    raise self._failure
                try:
                    self._steps[self._done]()
                except Exception as error:
                    self._failure = error
                    raise
                self._done += 1
