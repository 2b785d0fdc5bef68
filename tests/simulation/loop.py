"""Virtual time. One thing runs at a time, in an order that only the seed decides."""

import heapq
import itertools

import gevent
from gevent.hub import Waiter
from greenlet import getcurrent, greenlet


class Ended(BaseException):
    """Unwinds a process of a node that was killed or lost its power."""


class Loop:
    def __init__(self):
        self.now = 0.0
        self._queue = []
        self._order = itertools.count()
        self._main = getcurrent()
        self._hub = gevent.get_hub()

    def later(self, seconds, function):
        """The function must not sleep."""
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), function))

    def spawn(self, function):
        """For the nodes' code. A plain greenlet is several times faster than one of gevent's."""
        self.later(0, greenlet(function, self._main).switch)

    def spawn_in_gevent(self, function):
        """For the controller's code, which spawns and joins greenlets of its own."""

        def start():
            gevent.spawn(function)
            self._run_gevent()

        self.later(0, start)

    def sleep(self, seconds, alarms=None):
        """Whoever calls the function that is added to `alarms` ends the sleep early."""
        sleeper = getcurrent()
        waiter = Waiter() if isinstance(sleeper, gevent.Greenlet) else None
        asleep = True

        def wake():
            nonlocal asleep
            if not asleep:
                return
            asleep = False
            if waiter:
                self._hub.loop.run_callback(waiter.switch, None)
                self._run_gevent()
            else:
                sleeper.switch()

        self.later(seconds, wake)
        if alarms is not None:
            alarms.append(wake)
        if waiter:
            waiter.get()
        else:
            self._main.switch()

    def run(self, seconds, until=None):
        """Returns whether `until` came true in that time."""
        end = self.now + seconds
        while not (until and until()):
            if not self._queue or self._queue[0][0] > end:
                self.now = end
                return False
            self.now, _, function = heapq.heappop(self._queue)
            function()
        return True

    def run_out(self):
        while self._queue:
            self.now, _, function = heapq.heappop(self._queue)
            function()

    def _run_gevent(self):
        """Time may pass only when every greenlet of gevent waits again."""
        while self._hub.loop._callbacks:
            gevent.sleep(0)
