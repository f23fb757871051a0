"""Real servers behind a connection that breaks, stalls, trickles and damages."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dagman.common.transfer_errors import Cancelled, HostDown, NoSpace, TransientError
from stork.transfer.driver_cache import BorrowedDrivers
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB, REMOTE, Transfer, content, copy, sha256
from tests.stork.transfer.scripted import Server, reply
from tests.waiting import until

SIZE = 4 * MIB
BOTH_WAYS = [(protocol, way) for protocol in (*REMOTE, "https") for way in ("down", "up")]


@pytest.fixture
def prepare(pool, here, storage):
    """A transfer of `size` bytes through a proxy, the proxy, and the stores at its two ends."""

    def prepared(protocol, direction, size=SIZE, **options):
        store = storage.store(protocol, proxied=True)
        source, destination = (store, here) if direction == "down" else (here, store)
        source.put("a", content(size))
        return (
            Transfer(pool, source.url("a"), destination.url("b"), **options),
            store.proxy,
            source,
            destination,
        )

    return prepared


@pytest.mark.parametrize("kind", ["cut", "close"])
@pytest.mark.parametrize(("protocol", "direction"), BOTH_WAYS)
def test_a_broken_connection_is_never_taken_for_the_end(prepare, protocol, direction, kind):
    transfer, proxy, _, destination = prepare(protocol, direction, size=50_000)
    proxy.inject(Fault(kind, 20_000, direction))
    with pytest.raises(TransientError):
        transfer.run()
    assert (proxy.faults, destination.get("b")) == (1, None)
    transfer.run()
    assert (destination.names(), destination.get("b")) == (["b"], content(50_000))


def test_sftp_requests_that_cannot_be_sent_are_not_the_end_of_the_file(prepare):
    transfer, proxy, _, destination = prepare("sftp", "down", size=12 * MIB)
    with pytest.raises(TransientError):
        transfer.run(lambda position, size, moved: moved or proxy.inject(Fault("close", 0, "up")))
    assert destination.get("b") is None


@pytest.mark.parametrize("protocol", [*REMOTE, "https"])
def test_a_cut_download_resumes(prepare, protocol):
    transfer, proxy, _, destination = prepare(protocol, "down", checksum=sha256(content(SIZE)))
    proxy.inject(Fault("close", 3 * MIB, "down"))
    with pytest.raises(TransientError):
        transfer.run()
    assert destination.get("b") is None
    before = proxy.bytes["down"]
    transfer.run()
    assert proxy.bytes["down"] - before < SIZE / 2
    assert (destination.names(), destination.get("b")) == (["b"], content(SIZE))


@pytest.mark.parametrize(("protocol", "size"), [("ftp", SIZE), ("sftp", SIZE), ("s3", 40 * MIB)])
def test_a_cut_upload_resumes_and_is_verified_whole(prepare, protocol, size):
    transfer, proxy, _, destination = prepare(protocol, "up", size, verify_checksum=True)
    proxy.inject(Fault("close", int(size * 0.9), "up"))
    with pytest.raises(TransientError):
        transfer.run()
    before = proxy.bytes["up"]
    transfer.run()
    assert proxy.bytes["up"] - before < size * 0.7
    assert (destination.names(), destination.get("b")) == (["b"], content(size))


@pytest.mark.parametrize("protocol", ["file", *REMOTE])
def test_a_source_that_changed_between_attempts_starts_over(prepare, here, storage, pool, protocol):
    store = storage.store(protocol)
    store.put("a", content(SIZE))
    transfer = Transfer(pool, store.url("a"), here.url("b"))
    transfer.stop_at(3 * MIB)
    # It changes at the same size, and only where the resumed part would not show it.
    changed = b"new" + content(SIZE)[3:]
    store.put("a", changed)
    assert transfer.run().moved == SIZE
    assert (here.names(), here.get("b")) == (["b"], changed)


@pytest.mark.parametrize("protocol", ["file", "http", "webdav", "ftp", "sftp"])
def test_a_source_that_is_rewritten_during_an_attempt_is_not_mixed(here, storage, pool, protocol):
    store = storage.store(protocol)
    store.put("a", content(12 * MIB))

    def rewrite(position, size, moved):
        if position == moved > 0:
            with open(store.folder / "a", "r+b") as file:
                file.write(content(12 * MIB, seed=1))
            os.utime(store.folder / "a", (1e9, 1e9))

    with pytest.raises(TransientError, match="changed while"):
        Transfer(pool, store.url("a"), here.url("b")).run(rewrite)
    assert here.get("b") is None


def test_a_partial_file_with_a_torn_end_is_not_built_on(prepare):
    transfer, _, _, destination = prepare("http", "down")
    transfer.stop_at(2 * MIB)
    with open(destination.folder / destination.names()[0], "ab") as partial:
        partial.write(bytes(1000))  # as a power cut can leave it
    transfer.run()
    assert destination.get("b") == content(SIZE)


def test_damage_deep_in_a_resumed_file_is_found_by_its_checksum(prepare):
    transfer, _, _, destination = prepare("http", "down", checksum=sha256(content(SIZE)))
    transfer.stop_at(3 * MIB)
    with open(destination.folder / destination.names()[0], "r+b") as partial:
        partial.write(b"rot")
    with pytest.raises(TransientError, match="sha256"):
        transfer.run()
    assert destination.names() == []
    transfer.run()
    assert destination.get("b") == content(SIZE)


@pytest.mark.parametrize(("protocol", "direction"), BOTH_WAYS)
def test_damage_on_the_way_is_found_and_tried_again(prepare, protocol, direction):
    transfer, proxy, _, destination = prepare(protocol, direction, verify_checksum=True)
    proxy.inject(Fault("damage", MIB // 2, direction))
    with pytest.raises(TransientError):
        transfer.run()
    assert destination.get("b") is None
    transfer.run()
    assert (destination.names(), destination.get("b")) == (["b"], content(SIZE))


@pytest.mark.parametrize("size", [50_000, SIZE])
def test_s3_uploads_are_checked_without_being_asked(prepare, size):
    transfer, proxy, _, destination = prepare("s3", "up", size)
    proxy.inject(Fault("damage", 20_000, "up"))
    with pytest.raises(TransientError, match=r"damaged|Digest"):
        transfer.run()
    assert destination.get("b") is None


def test_a_download_for_s3_that_was_damaged_is_not_published(pool, storage):
    source, destination = storage.store("http", proxied=True), storage.store("s3")
    source.put("a", content(SIZE))
    source.proxy.inject(Fault("damage", MIB, "down"))
    os.utime(source.folder / "a", (1e9, 1e9))  # one of this second is read twice anyway
    with pytest.raises(TransientError, match="checksum differs"):
        copy(pool, source.url("a"), destination.url("b"), verify_checksum=True)
    assert destination.names() == []


def test_an_s3_upload_that_has_expired_starts_over(prepare):
    transfer, _, _, destination = prepare("s3", "up")
    transfer.stop_at(2 * MIB)
    destination.delete()
    transfer.run()
    assert (destination.names(), destination.get("b")) == (["b"], content(SIZE))


def give_up_only_when(monkeypatch, is_waiting_for_server):
    """With limits so short, the watchdog would otherwise also end a transfer that our own machine holds up."""
    give_up = BorrowedDrivers._give_up
    monkeypatch.setattr(
        BorrowedDrivers,
        "_give_up",
        lambda loan, reason: is_waiting_for_server(loan) and give_up(loan, reason),
    )


def in_background(attempt):
    executor = ThreadPoolExecutor(1)
    running = executor.submit(attempt.run)
    executor.shutdown(wait=False)
    return running


@pytest.mark.parametrize(("protocol", "direction"), [*BOTH_WAYS, ("ssh", "down"), ("ssh", "up")])
@pytest.mark.parametrize("ender", ["watchdog", "cancel"])
def test_a_stalled_transfer_can_be_ended(prepare, storage, monkeypatch, protocol, direction, ender):
    def is_waiting_for_server(loan):
        source, destination = loan._ends  # the source is read from within the destination's write
        return source.depth if direction == "down" else destination.depth and not source.depth

    if protocol == "ssh":
        storage.configure(ssh={"ssh_command": "ssh"})
    size = 12 * MIB  # more than the sockets hold
    transfer, proxy, _, destination = prepare(protocol.replace("ssh", "sftp"), direction, size)
    proxy.inject(Fault("stall", MIB, direction))
    attempt = transfer.attempt()
    running = in_background(attempt)
    until(lambda: proxy.faults)
    if ender == "cancel":
        attempt.cancel()
    else:  # only now, since a loaded machine can take this long to connect
        give_up_only_when(monkeypatch, is_waiting_for_server)
        attempt._loan._options = transfer.options._replace(stall_seconds=0.15)
    error = running.exception(timeout=60)
    assert type(error) is (Cancelled if ender == "cancel" else TransientError)
    assert ender == "cancel" or ("no answer for 0.15 s" in str(error) and not error.url.is_local)
    assert destination.get("b") is None


@pytest.mark.parametrize("protocol", ["https", "ftp", "sftp"])
def test_a_server_that_accepts_and_never_greets_is_down(prepare, monkeypatch, protocol):
    transfer, proxy, _, _ = prepare(protocol, "down", size=1, stall_seconds=0.2)
    proxy.inject(Fault("stall", 0, "down"))
    give_up_only_when(monkeypatch, lambda _: proxy.faults)
    with pytest.raises(HostDown, match="no answer"):
        transfer.run()


@pytest.mark.parametrize("protocol", ["http", "ftp", "sftp", "s3"])
def test_a_trickle_is_ended(prepare, protocol):
    transfer, proxy, _, _ = prepare(protocol, "down", trickle_seconds=0.5)
    proxy.inject(Fault("trickle", MIB, "down", rate=100))
    with pytest.raises(TransientError, match=r"under 65536 bytes moved in 0.5 s"):
        transfer.run()


def test_a_slow_and_healthy_transfer_outlasts_both_limits(bare_pool, serve, target, let_pass):
    def traffic():
        return sum(end.driver.traffic for loan in bare_pool._loans for end in loan._ends)

    class Slow(Server):
        def talk(self, connection):
            connection.recv(MIB)
            connection.sendall(reply(200, content_length=30_000))
            for start in range(0, 30_000, 2000):
                let_pass(bare_pool, 0.4)
                before = traffic()
                connection.sendall(content(30_000)[start : start + 2000])
                until(lambda before=before: traffic() >= before + 2000 or not bare_pool._loans)

    limits = {"stall_seconds": 1, "trickle_seconds": 1, "trickle_bytes": 1000}
    copy(bare_pool, f"http://127.0.0.1:{serve(Slow()).port}/a", target, **limits)
    assert target.read_bytes() == content(30_000)


def test_time_spent_under_a_bandwidth_cap_is_no_stall(prepare, pool, let_pass):
    transfer, _, _, destination = prepare("http", "down", size=10, stall_seconds=0.5, trickle_seconds=0.5)
    transfer.run(lambda *_: [let_pass(pool, 1) for _ in range(3)])
    assert destination.get("b") == content(10)


def test_restart_in_ends_an_attempt(prepare):
    transfer, proxy, _, _ = prepare("http", "down", restart_in=0.1)
    proxy.inject(Fault("trickle", 0, "down"))
    with pytest.raises(TransientError, match="restart_in"):
        transfer.run()


@pytest.mark.parametrize("protocol", REMOTE)
def test_a_connection_that_died_while_idle_costs_no_attempt(prepare, protocol):
    earlier = set(threading.enumerate())
    transfer, proxy, _, _ = prepare(protocol, "down", size=10)
    transfer.run()
    proxy.cut_all()
    time.sleep(0.06)  # the pool trusts a connection that was used a moment ago
    until(lambda: not any("paramiko" in repr(one) for one in set(threading.enumerate()) - earlier))
    assert transfer.run().size == 10


@pytest.mark.parametrize("protocol", ["file", "webdav", "ftp", "sftp"])
def test_a_full_disk_is_told_apart_and_loses_nothing(pool, here, storage, protocol):
    store = storage.store(protocol)
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m,mode=777", "tmpfs", store.folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small disk can be mounted only by root")
    storage.callback(subprocess.run, ["umount", "--lazy", store.folder])
    here.put("a", content(SIZE))
    transfer = Transfer(pool, here.url("a"), store.url("b"))
    with pytest.raises((NoSpace, TransientError) if protocol == "webdav" else NoSpace):  # nginx may say 500
        transfer.run()
    assert store.get("b") is None
    subprocess.run(["mount", "-o", "remount,size=16m", store.folder], check=True)
    assert transfer.run().moved < SIZE or protocol == "webdav"
    assert store.get("b") == content(SIZE)
