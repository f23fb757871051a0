"""Launches that wait on a host because other runs have its room. One moves if another host is free for it.
Otherwise it stays, since only a waiting job earns its run a share of that host."""

from collections.abc import Collection

from dagman._backends.pools.host import Host
from dagman._backends.pools.machine import Offer
from dagman._backends.worker.pool.packing import Amount, fits, minus
from dagman.backend import Launch

# A move costs a job its place in line, and the next host may be as full. So each stay is longer than the last.
_FIRST_STAY_SECONDS, _STAY_FACTOR = 1.0, 4
_MOST_REMEMBERED = 10_000


class Crowding:
    def __init__(self) -> None:
        self._stays: dict[tuple[int, int], float] = {}  # how long each job that was moved stays next

    def relieve(self, hosts: Collection[Host], now: float) -> None:
        crowded = [host for host in hosts if host.is_crowded(now)]
        free = {host: host.free for host in hosts if host.takes_launches and host not in crowded}
        for host in crowded if free else ():
            moving = []
            for placed in host.kept_waiting():
                job = placed.launch.cluster, placed.launch.process
                stay = self._stays.get(job, _FIRST_STAY_SECONDS)
                if now - placed.placed_at >= stay and _reserve(placed.launch, free):
                    self._stays[job] = _STAY_FACTOR * stay
                    moving.append(placed.tag)
            host.recall("withdraw", moving)
        while len(self._stays) > _MOST_REMEMBERED:
            del self._stays[next(iter(self._stays))]


def _reserve(launch: Launch, free: dict[Host, Amount]) -> bool:
    for host, room in free.items():
        offer = host.machine.offer(launch) if host.machine and room[0] > 0 else None
        if isinstance(offer, Offer) and fits(offer.need, room):
            free[host] = minus(room, offer.need)
            return True
    return False
