from sparkfleet.artifacts import progress

MIB = 1 << 20


def test_a_node_that_only_hashes_its_own_copy_does_not_flatter_the_estimate(monkeypatch):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    meter = progress.Meter({"head": 1000 * MIB, "peer": 1000 * MIB, "full": 0})

    def line(at, head, peer):
        now[0] = at
        return meter.line({"head": head * MIB, "peer": peer * MIB, "full": 0})

    assert line(1, 600, 950) is None
    assert line(2, 200, 900) == "head 80%, peer 10%; 50.0 MiB/s a node, 18 s left"
    line(4, 0, 800), line(8, 0, 760)
    assert line(14, 0, 700) == "head 100%, peer 30%; 10.0 MiB/s a node, 70 s left"
