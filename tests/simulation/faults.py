"""What may go wrong. All but damage and a replaced host end by themselves."""

from tests.simulation.host import LAYOUT


def _lasting(world, longest, undo, harms_ranks=False):
    seconds = world.random.choice((world.random.uniform(1, 8), world.random.uniform(8, longest)))
    world.trace("fault", f"lasts {seconds:.0f} s")
    world.loop.later(seconds, undo)
    world.loop.later(seconds, world.referee.look)
    world.referee.struck(seconds, harms_ranks)


def kill_controllers(world, host):
    for deploy in world.running_deploys:
        deploy.kill()


def pause_controllers(world, host):
    for deploy in world.running_deploys:
        deploy.pause(world.random.choice((5, 40, 200)))


def cut_ssh(world, host):
    host.has_ssh = False
    _lasting(world, 90, lambda: setattr(host, "has_ssh", True))


def cut_power(world, host):
    host.power_off()
    _lasting(world, 60, host.power_on, harms_ranks=True)


def cut_all_power(world, host):
    for other in world.lab.hosts:
        cut_power(world, other)


def kill_watchdog(world, host):
    if host.watchdog:
        host.watchdog.kill()
    # One that is killed while it starts a rank cannot know whether it did.
    is_starting = not (world.serving and world.serving.tokens)
    world.referee.struck(harms_ranks=is_starting)


def replace_agent(world, host):
    host.storage.put(str(LAYOUT.agent), b"")


def fill_disk(world, host):
    host.storage.is_full = True
    _lasting(world, 120, lambda: setattr(host.storage, "is_full", False))


def damage_record(world, host):
    names = [
        name for name in host.storage.names if name.startswith(str(LAYOUT.root)) and name.endswith(".json")
    ]
    if not names:
        return
    name = world.random.choice(sorted(names))
    data = host.storage.names[name].data
    # Past the number of the format, since a higher one is refused and not mended.
    at = world.random.randint(20, max(20, len(data) - 1))
    flipped = data[:at] + bytes(byte ^ 1 for byte in data[at : at + 1]) + data[at + 1 :]
    world.trace("fault", name)
    host.storage.put(name, world.random.choice((None, b"", data[:at], flipped)))
    world.referee.damage.append(host)
    world.referee.struck()


def partition(world, host):
    """One way or both, from one peer or from all. A collective may outlive a short one."""
    others = [other for other in world.lab.hosts if other is not host]
    peers = world.random.choice((others, others[:1], others[-1:]))
    outward = [(host, peer) for peer in peers]
    inward = [(peer, host) for peer in peers]
    pairs = world.random.choice((outward, inward, outward + inward))
    for source, target in pairs:
        source.cut_from.add(target)
    for meeting in world.meetings:
        meeting.is_broken |= bool(pairs) and world.random.random() < 0.5
    # No watchdog sees a cut between two workers, so the start that follows the hang may fail too.
    heads = [meeting.head.host for meeting in world.meetings]
    if any(source not in heads and target not in heads for source, target in pairs):
        world.referee.engine_failures += 1

    def heal():
        for source, target in pairs:
            source.cut_from.discard(target)

    _lasting(world, 90, heal, harms_ranks=True)


def jump_clock(world, host):
    host.clock_offset += world.random.choice((-86400, -3600, -30, 30, 3600, 86400))
    world.referee.struck()


def kill_rank(world, host):
    if host.rank:
        host.rank.end("was ended by signal 9")
    world.referee.struck(harms_ranks=True)


def freeze_rank(world, host):
    if host.rank:
        host.rank.is_frozen = True
    world.referee.struck(harms_ranks=True)


def spoil_next_rank(world, host):
    host.next_rank_is_wrong = True


def break_nft(world, host):
    host.failing.add("nft")
    _lasting(world, 150, lambda: host.failing.discard("nft"))


def break_systemctl(world, host):
    host.failing.add("systemctl")
    _lasting(world, 90, lambda: host.failing.discard("systemctl"))


def replace_host(world, host):
    if host in world.lab.hosts:
        world.replace_host(host, world.random.choice((host.address, None)))


# The last two are no faults, and must not be taken for any.


def overload(world, host):
    world.overloaded_until = world.loop.now + world.random.uniform(10, 120)


def compile_kernels(world, host):
    """A request of a new shape makes one rank compile, and the others wait."""
    meeting, rank = world.serving, host.rank
    if (
        not (meeting and meeting.tokens and rank in meeting.ranks.values() and meeting.is_stepping)
        or world.compiled_until > world.loop.now
    ):
        return
    seconds = world.random.uniform(5, 40)
    meeting.compiles_until = world.loop.now + seconds
    world.compiled_until = meeting.compiles_until + 30
    if world.random.random() < 0.5:
        rank.runs_compiler = True
        world.loop.later(seconds, lambda: setattr(rank, "runs_compiler", False))
        return
    for delay in range(0, int(seconds), 3):
        world.loop.later(delay, lambda: setattr(host, "cache_time", host.wall_time()))


WEIGHTS = {
    kill_controllers: 8,
    pause_controllers: 4,
    cut_ssh: 3,
    cut_power: 8,
    cut_all_power: 2,
    kill_watchdog: 4,
    replace_agent: 2,
    fill_disk: 4,
    damage_record: 6,
    partition: 5,
    jump_clock: 4,
    kill_rank: 5,
    freeze_rank: 5,
    spoil_next_rank: 1,
    break_nft: 3,
    break_systemctl: 3,
    replace_host: 1,
    overload: 4,
    compile_kernels: 2,
}
# A disk that has room again, or a partition that has healed, leaves no sign of why a rank failed.
_MAY_COUNT = (kill_rank, freeze_rank, partition, fill_disk, kill_watchdog)


def strike(world, fault, host):
    world.trace("fault", f"{fault.__name__} on {host.name}")
    for deploy in world.running_deploys:
        deploy.is_disturbed = True
    if fault in _MAY_COUNT:
        world.referee.engine_failures += 1
    fault(world, host)
