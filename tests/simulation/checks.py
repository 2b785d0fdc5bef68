"""Stands for the early checks, where they have no room beside the serving ranks."""

from sparkfleet.cluster.put_off import PutOff
from sparkfleet.cluster.speedups import EIGHT_BITS, Verdict
from sparkfleet_runtime.errors import SparkfleetError


def values(deploy, cluster):
    world = deploy.world
    key = (deploy.lab.release, len(deploy.lab.hosts))

    def due():
        return [] if key in world.verdicts else ["engine"]

    def perform(hold):
        world.referee.checking(deploy)
        deploy.say("The check begins")
        for _ in range(world.random.choice((2, 5, 40))):
            hold.renew()
            deploy.sleep(4)
        hold.renew()
        if deploy.lab.release.endswith("-nan"):
            raise SparkfleetError("it fails the check engine, after the drain.")
        fails = world.random.random() < world.fails_in_eight_bits
        world.verdicts[key] = {EIGHT_BITS: "spark-1"} if fails else {}
        return world.verdicts[key]

    yield Verdict(cluster, world.verdicts.get(key), False, lambda: world.verdicts.get(key))
    yield PutOff(cluster, due(), due, perform)
