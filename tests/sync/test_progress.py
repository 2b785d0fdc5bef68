from sparkfleet.artifacts import progress

MIB = 1 << 20


def test_the_estimate_follows_the_recent_rate_of_the_node_that_will_end_last(monkeypatch):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    meter = progress.Meter({"head": 1000 * MIB, "peer": 1000 * MIB, "full": 0})

    def line(at, head, peer):
        now[0] = at
        return meter.line({"head": head * MIB, "peer": peer * MIB, "full": 0})

    assert line(1, 600, 1000) is None
    line(2, 400, 950)
    assert line(4, 100, 850) == "head 90%, peer 15%; 50.0 MiB/s a node, 17 s left"
    line(20, 0, 800)
    assert line(30, 0, 700) == "head 100%, peer 30%; 10.0 MiB/s a node, 70 s left"
