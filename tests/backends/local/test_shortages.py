"""A host that is out of something: jobs wait, nothing leaks, and no wait is for ever."""

import errno
import os
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dagman._backends.worker.client import links
from dagman._backends.worker.system import machine
from dagman._backends.worker.system.processes import LINUX
from dagman.backend import Ended, HoldCode, Started, Stopped, Waiting
from dagman.job import Transfer
from tests.backends.local.pools import pid_in, records_of

linux_only = pytest.mark.skipif(not LINUX, reason="needs prlimit")


@pytest.fixture
def in_the_pool(monkeypatch):
    """Has the pool run some code as it starts, and be impatient."""

    def patch(code=""):
        impatience = "from worker.job import shortages as s; s.IDLE_SECONDS = s.BUSY_FILE_SECONDS = 0.5"
        # On a busy machine, word of a slow start could come before that of a shortage.
        impatience += "; from worker.job import execution; execution._SLOW_START_SECONDS = 3600"
        monkeypatch.setattr(
            links, "_BOOT", links._BOOT.replace("; main()", f"; {impatience}\n{code}\nmain()")
        )

    return patch


def test_a_job_says_what_keeps_it_from_starting_and_takes_that_back(pool, in_the_pool):
    in_the_pool("execution._SLOW_START_SECONDS = 0")
    driver = pool()
    hook = driver.launch(driver.gate("go")).job.executable
    launch = driver.launch("true", attributes={"PreCmd": f'"{hook}"'})
    driver.submit(launch)
    try:
        assert driver.wait_for(launch, Waiting).reason == "its +PreCmd is running"
    finally:
        driver.open_gate("go")
    assert driver.last(launch).code == 0
    assert [event.reason for event in driver.seen[launch.tag] if isinstance(event, Waiting)][1:] == [""]


def limit_descriptors(driver, count):
    assert driver.run(universe="script").code == 0  # or the pid below is 0, which means this process
    resource.prlimit(records_of(driver).pid, resource.RLIMIT_NOFILE, (count, count))


@linux_only
@pytest.mark.parametrize("limit", [40, 41, 42])
def test_out_of_descriptors_jobs_wait_and_the_pool_still_answers(pool, tmp_path, in_the_pool, limit):
    in_the_pool()
    driver = pool(cpus=200, scratch=str(tmp_path / "scratch"))
    limit_descriptors(driver, limit)
    launches = [driver.launch(driver.gate("gate")) for _ in range(60)]
    driver.submit(*launches)
    assert "Too many open files" in driver.wait_for(launches[15], Waiting).reason
    assert len(list(tmp_path.glob("scratch/*/*"))) < limit // 3
    driver.restart(*launches)
    driver.backend.cancel([launches[-1].tag])
    assert driver.last(launches[-1]).how == "cancelled"
    driver.open_gate("gate")
    assert {type(driver.last(launch)) for launch in launches[:-1]} == {Ended}
    assert len(driver.lines("gate.ran")) == 59


@linux_only
def test_with_too_few_descriptors_for_any_job_all_are_held(pool, in_the_pool):
    in_the_pool()
    driver = pool(cpus=50)
    limit_descriptors(driver, 14)
    launches = [driver.launch() for _ in range(50)]
    driver.submit(*launches)
    for last in map(driver.last, launches):
        assert (type(last), last.subcode, "ulimit -n" in last.reason) == (Stopped, errno.EMFILE, True)


@pytest.mark.parametrize(
    ("call", "number", "advice"),
    [
        ("posix_spawn", errno.EAGAIN, "ulimit -u"),
        ("posix_spawn", errno.ENOMEM, "memory"),
        ("pwrite", errno.ENOSPC, "`scratch`"),
    ],
)
def test_a_shortage_is_waited_for_only_while_a_job_could_end_it(driver, in_the_pool, call, number, advice):
    short = driver.folder / "short"
    in_the_pool(
        f"import os\ndef fail(*a, real=os.{call}, **k):\n"
        f"    if os.path.exists({str(short)!r}): raise OSError({number}, os.strerror({number}))\n"
        f"    return real(*a, **k)\nos.{call} = fail"
    )
    first, second = (
        driver.launch(f"{driver.gate('gate')}; sleep 1.5; rm {driver.path('short')}"),
        driver.launch(),
    )
    driver.submit(first)
    driver.wait_for(first, Started)
    short.touch()
    driver.submit(second)
    assert os.strerror(number) in driver.wait_for(second, Waiting).reason
    driver.open_gate("gate")
    assert isinstance(driver.last(second), Ended)
    short.touch()
    stopped = driver.run()
    assert (type(stopped), stopped.subcode, advice in stopped.reason) == (Stopped, number, True)
    short.unlink()
    assert isinstance(driver.run(), Ended)


@pytest.mark.skipif(not LINUX, reason="only Linux refuses to run such a file")
def test_a_program_that_stays_open_for_writing_is_held(driver, in_the_pool):
    in_the_pool()
    path = shutil.copy("/bin/true", driver.folder)
    with open(path, "ab"):
        stopped = driver.run(executable=path)
    assert (stopped.code, f"{path} is open for writing" in stopped.reason) == (HoldCode.CANNOT_START, True)


@pytest.fixture
def small_disk(tmp_path):
    (path := tmp_path / "small").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "none", path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def test_outputs_wait_for_room_unless_they_can_never_fit(small_disk, driver):
    transfer = Transfer(sandbox=True, destination=str(small_disk))
    (small_disk / "other").write_bytes(bytes(900_000))
    launch = driver.launch("head -c 500000 /dev/zero >result", transfer=transfer)
    driver.submit(launch)
    driver.wait_for(launch, Waiting)
    (small_disk / "other").unlink()
    assert isinstance(driver.last(launch), Ended)
    assert (
        "larger than the whole disk"
        in driver.run("head -c 2000000 /dev/zero >large", transfer=transfer).reason
    )
    assert os.listdir(small_disk) == ["result"]


def test_a_pool_works_on_after_its_package_is_removed(driver, monkeypatch):
    copy = shutil.copytree(Path(links.__file__).parents[1], driver.folder / "lib/worker")
    monkeypatch.setattr(links, "__file__", str(copy / "client/links.py"))
    assert driver.run(f"rm -r {driver.path('lib')}").code == 0
    assert driver.run("echo x >made", transfer=Transfer(sandbox=True)).code == 0
    assert driver.lines("made") == ["x"]


def test_where_no_socket_can_have_a_name_a_pool_is_followed_by_its_records(driver, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no sockets here")

    monkeypatch.setattr(socket.socket, "bind", refuse)
    assert driver.run("exit 4").code == 4
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    pid_in(driver, "gate.ran")
    driver.restart(launch, meanwhile=lambda: driver.open_gate("gate"))
    assert (driver.last(launch).code, len(driver.lines("gate.ran"))) == (0, 1)


@pytest.mark.parametrize("unusable", ["/absent", sys.executable, ""])
def test_an_unusable_tmpdir_and_home_do_not_matter(driver, monkeypatch, unusable):
    for name in ("TMPDIR", "HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, unusable)
    assert machine.scratch_base(None) == "/tmp"
    assert driver.run(': >"$TMPDIR/file"').code == 0


def test_a_service_keeps_no_job_out(pool):
    driver = pool(cpus=1)
    service = driver.launch(executable="/bin/sleep", arguments=["600"])
    service.is_service = True
    driver.submit(service)
    driver.wait_for(service, Started)
    assert driver.run(executable="/bin/sleep", arguments=["0"]).code == 0
