from dagman._backends.batch.memory_fit import ENOUGH_JOBS, MemoryFit
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Launch, Stopped
from dagman.job import Job, Resources


def launch(node, memory_mib=16384, **fields):
    return Launch(node, Job("/bin/true", (), "/", resources=Resources(1, memory_mib)), node, **fields)


def asked(fit, launch):
    return fit.fitted(launch, lambda notice: None).job.resources.memory_mib


def killed(tag):
    return Stopped(0, tag, HoldCode.OUT_OF_RESOURCES, "killed", MEMORY_SUBCODE)


def test_like_jobs_are_lowered_once_enough_have_succeeded():
    fit = MemoryFit()
    for number in range(ENOUGH_JOBS):
        assert asked(fit, launch(f"align_{number}")) == 16384
        fit.heard(Ended(0, f"align_{number}", 0, peak_memory_kib=(2000 - number) * 1024))
    assert [asked(fit, launch(node)) for node in ("align_99", "merge_1")] == [3200, 16384]


def test_a_request_is_never_raised_nor_lowered_by_little_nor_made_up():
    launches = [launch("a", memory_mib, earlier_memory_mib=1000) for memory_mib in (0, 500, 2000, 4000)]
    assert [asked(MemoryFit(), each) for each in launches] == [0, 500, 2000, 1664]


def test_a_kill_is_forgiven_only_under_a_request_that_may_have_been_lowered():
    fit, guessed = MemoryFit(), launch("a", earlier_memory_mib=10)
    assert (asked(fit, guessed), fit.heard(killed("a")).how) == (256, "evicted")
    assert (asked(fit, guessed), fit.heard(killed("a"))) == (16384, killed("a"))
    later = MemoryFit()
    later.adopt(guessed)
    assert later.heard(killed("a")).how == "evicted"
    assert asked(MemoryFit(), launch("a", earlier_memory_mib=10, history={"NumJobStarts": "1"})) == 16384
