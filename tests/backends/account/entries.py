"""Made-up members of an account."""

from dagman._backends.worker.account.entry import Bounds, Entry, PastUse, Portion, RunningJob, Want
from dagman._backends.worker.account.members import ACTIVE, AccountMember, total

NOW = 1000.0


def job(cpus=1, *, tag="1", started=NOW - 0.5, memory_mib=0, cards=()):
    return RunningJob(tag, 0, started, Portion(cpus, memory_mib, cards))


def want(cpus=1, *, jobs=1, waited=1.0, memory_mib=0, gpus=0, cards=()):
    return Want(NOW - waited, jobs, cpus, memory_mib, gpus, cards)


def member(name, *, uid=1, jobs=(), wants=(), used=0.0, mask=0b1111, limits=None, **fields):
    """On a machine with four CPUs and 1,000 MiB."""
    held = total(each.holds for each in jobs)
    bounds = Bounds(mask, 1000, limits or {}, {})
    size = Portion(min([mask.bit_count(), *bounds.cpu_limits.values()]), 1000)
    entry = Entry(name, 0, "", "", name, f"{name}.dag", "", bounds, size, claim=held, using=held)
    entry = entry._replace(jobs=tuple(jobs), wants=tuple(wants), past=PastUse(NOW, used))
    return AccountMember(name, uid, ACTIVE, entry._replace(**fields))
