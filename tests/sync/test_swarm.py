"""The schedule, played out with every move taking one tick."""

from itertools import combinations, pairwise
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from sparkfleet.artifacts.routes import find_routes
from sparkfleet.artifacts.swarm import Kind, Swarm, streams_for
from sparkfleet.cluster.values import Network

NODES = list("abcd")
FILES = {f"file {number}": 1 << 30 for number in range(60)}
SWITCH = list(combinations(NODES, 2))
RING = ["ab", "bc", "cd", "da"]


def routes(cables):
    return {(x, y): [f"{x}'s address"] for a, b in cables for x, y in ((a, b), (b, a))}


def play(swarm):
    ticks = []
    while moves := list(swarm.start()):
        ticks.append(moves)
        for move in moves:
            assert move.kind is not Kind.PULL or move.sizes.keys() <= swarm.held[move.sender]
        for move in moves:
            swarm.held[move.node].update(move.sizes)
            swarm.end(move)
    return ticks


def test_on_a_switch_each_node_passes_files_on_while_it_receives():
    ticks = play(Swarm(NODES, FILES, routes(SWITCH), "a"))
    assert len(ticks) == len(FILES) // streams_for(FILES.values()) + 3
    hops = {(move.sender, move.node) for moves in ticks for move in moves}
    assert hops == {("", "a"), ("a", "b"), ("b", "c"), ("c", "d")}


def test_a_failed_node_is_passed_by():
    swarm = Swarm(NODES, FILES, routes(RING), "a")
    swarm.failed.add("b")
    play(swarm)
    assert [node for node in NODES if swarm.lacking(node)] == ["b"]


def test_small_files_share_a_move():
    (moves,) = play(Swarm(["a"], dict.fromkeys(FILES, 1000), {}, "a"))
    assert len(moves) == 1


@settings(deadline=None)
@given(size=st.integers(1, 8), data=st.data())
def test_any_joined_nodes_get_each_missing_file_exactly_once(size, data):
    nodes = list("abcdefgh"[:size])
    node = st.sampled_from(nodes)
    extra = data.draw(st.lists(st.tuples(node, node)))
    copies = data.draw(st.lists(st.tuples(node, st.sampled_from("xyz"), st.booleans())))
    cables = [*pairwise(data.draw(st.permutations(nodes))), *extra]
    swarm = Swarm(nodes, dict.fromkeys("xyz", 1 << 30), routes(cables), "a")
    for node, file, verified in copies:
        (swarm.held if verified else swarm.unverified)[node].add(file)
    moves = [move for moves in play(swarm) for move in moves if move.kind is not Kind.ADOPT]

    present = {(node, file) for node, file, _ in copies}
    missing = [(node, file) for node in nodes for file in "xyz" if (node, file) not in present]
    assert sorted((move.node, file) for move in moves for file in move.sizes) == missing
    entered = {file for move in moves if move.kind is Kind.ENTER for file in move.sizes}
    assert entered == set("xyz") - {file for _, file in present}
    assert all((move.sender, move.node) in routes(cables) for move in moves if move.kind is Kind.PULL)


def test_rendezvous_addresses_serve_only_where_the_fabric_leaves_nodes_apart():
    nodes = [SimpleNamespace(name=name, facts={"ssh_address": f"{name} ssh"}) for name in NODES]
    fabric = {(x, y): [f"{y} fabric"] for x, y in routes(RING)}
    ring = Network(None, {name: f"{name} rendezvous" for name in NODES}, fabric)
    assert find_routes(nodes, ring)["a", "b"] == ["a fabric"]
    assert find_routes(nodes, ring)["a", "c"] == []
    assert find_routes(nodes[::2], ring)["a", "c"] == ["a rendezvous"]
    assert find_routes(nodes, None)["a", "b"] == ["a ssh"]
