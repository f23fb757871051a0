"""No file is destroyed, or laid open, by what a job brings in and sends out."""

import os
from itertools import product

import pytest

from dagman._backends.worker.files import urls
from dagman._backends.worker.files.scratch import FEW_BYTES
from dagman.backend import Ended, HoldCode, Stopped
from dagman.job import Supervision, Transfer
from stork.urls import Url
from tests.backends.local.test_transfer import server  # noqa: F401
from tests.stork.servers import storage  # noqa: F401

ODD_NAMES = ["run#1", "run#2", "what?", "a%20b", "a b", "100%", "a*", "ab", "é+&;=", os.fsdecode(b"caf\xe9")]


def write(driver, files):
    for name, text in files.items():
        (driver.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (driver.folder / name).write_text(f"{text}\n")


def assert_held(last, code, *words):
    assert (type(last), last.code) == (Stopped, code), last
    assert all(word in last.reason for word in words), last.reason


@pytest.mark.parametrize("scheme", ["http", "HTTPS", "davs", "webdav", "ftp", "sftp", "ssh", "s3"])
def test_stork_reads_a_name_in_a_url_as_it_was_meant(scheme):
    for name in ODD_NAMES:
        assert Url.parse(urls.below(f"{scheme}://host/out/", f"sub/{name}")).path == f"/out/sub/{name}"


@pytest.mark.parametrize("protocol", ["webdav", "s3", "sftp", "ftp", "file"])
def test_odd_names_reach_a_real_server_and_come_back(storage, driver, monkeypatch, protocol):  # noqa: F811
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store, names = storage.store(protocol), ODD_NAMES[:-1]
    base = f"file://{store.base}" if protocol == "file" else store.base
    transfer = Transfer(sandbox=True, destination=base, remaps=(("ab", f"{base}/sub#1/"),))
    ended = driver.run("\n".join(f"printf %s '{name}' >'{name}'" for name in names), transfer=transfer)
    assert (type(ended), ended.code) == (Ended, 0), ended
    wanted = {"sub#1/ab" if name == "ab" else name: name.encode() for name in names}
    assert {name: store.get(name) for name in store.names()} == wanted
    ended = driver.run(
        f"cp -r . {driver.path('seen')}", transfer=Transfer(sandbox=True, inputs=(f"{base}/",))
    )
    assert (type(ended), ended.code) == (Ended, 0), ended
    assert {name: (driver.folder / "seen" / name).read_bytes() for name in wanted} == wanted


def test_a_name_that_xrootd_would_cut_is_not_sent(driver):
    transfer = Transfer(sandbox=True, destination="root://127.0.0.1:1//out")
    assert_held(driver.run("echo 1 >'a?1'", transfer=transfer), HoldCode.OUTPUT_TRANSFER, "without ?")


def test_a_member_of_an_archive_arrives_under_its_own_name():
    assert urls.last_name("zip://d/a.csv::https://h/all.zip?x=1") == "a.csv"
    assert urls.last_name("tar://d/::s3://b/all.tar") == ""
    assert urls.shown("zip://a::https://me:secret@h/all.zip?secret") == "zip://a::https://h/all.zip"


def test_a_name_goes_before_the_query_and_a_hash_is_part_of_it():
    assert urls.below(urls.for_upload("https://h/run#1/?key=k"), "a?") == "https://h/run%231/a%3F?key=k"
    assert [urls.last_name(f"{start}/a?1") for start in ("https://h", "s3://b", "file://")] == [
        "a",
        "a?1",
        "a?1",
    ]
    assert urls.shown("https://me:secret@h/a?key=secret") == "https://h/a"


@pytest.mark.parametrize(
    ("files", "inputs", "name"),
    [
        ({"p/r": 1, "q/r": 2}, ("p/", "q/"), "r"),
        ({"p/d/r": 1, "q/d/r": 2}, ("p/d", "q/d"), "d/r"),
        ({"p/r": 1, "q/r/s": 2}, ("p/", "q/"), "r"),
        ({"p/job1.sh": 1}, ("p/",), "job1.sh"),
        ({"p/stdin": 1}, ("p/",), "stdin"),
        ({"p/.job.ad": 1}, ("p/",), ".job.ad"),
        ({"r": 1}, ("r", "http://me:secret@127.0.0.1:1/r?secret"), "r"),
        ({}, ("http://127.0.0.1:1/get?id=1", "http://127.0.0.1:1/get?id=2"), "get"),
    ],
)
def test_inputs_that_would_share_a_name_keep_the_job_from_starting(driver, files, inputs, name):
    write(driver, {"stdin": 0, **files})
    transfer = Transfer(sandbox=True, inputs=inputs)
    last = driver.run(f": >{driver.path('ran')}", transfer=transfer, input=str(driver.folder / "stdin"))
    assert_held(last, HoldCode.INPUT_TRANSFER, f"both become {name} in the sandbox")
    assert "secret" not in last.reason
    assert not (driver.folder / "ran").exists()


def test_urls_that_differ_only_after_a_hash_are_refused(driver):
    inputs = ("http://127.0.0.1:1/run#1", "http://127.0.0.1:1/run#2")
    assert_held(driver.run(transfer=Transfer(sandbox=True, inputs=inputs)), HoldCode.INPUT_TRANSFER, "%23")


def test_a_folder_at_a_url_is_checked_once_it_has_come(driver, server):  # noqa: F811
    write(driver, {"far/r": 1, "far/run#1": 2, "near/r": 3})
    transfer = Transfer(sandbox=True, inputs=(f"{server.url}/far/",))
    assert driver.run(f"ls -A >{driver.path('listing')}", transfer=transfer).code == 0
    assert set(driver.lines("listing")) == {".job.ad", ".machine.ad", "job1.sh", "r", "run#1"}
    last = driver.run(transfer=transfer._replace(inputs=(*transfer.inputs, "near/r")))
    assert_held(last, HoldCode.INPUT_TRANSFER, "near/r", "far/r")


def test_one_file_may_come_twice_and_folders_merge(driver):
    write(
        driver,
        {"p/same": 1, "q/same": 1, "p/d/a": 2, "q/d/b": 3, "run.sh": "#!/bin/sh\ncat same d/* >result"},
    )
    transfer = Transfer(sandbox=True, inputs=("p/", "q/", "run.sh", "p/same"))
    assert driver.run(executable=str(driver.folder / "run.sh"), transfer=transfer).code == 0
    assert driver.lines("result") == ["1", "2", "3"]


@pytest.mark.parametrize(
    "fields",
    [
        {"outputs": ("p/", "q/", "other")},
        {"remaps": (("a", "b"),)},
        {"remaps": (("a", "here/b"),)},
    ],
)
def test_outputs_that_would_share_a_name_hold_the_job_and_not_the_others(driver, fields):
    (driver.folder / "here").symlink_to(".")
    script = "mkdir p q; echo 1 | tee a >p/b; echo 2 | tee b >q/b; echo 3 >other"
    assert_held(
        driver.run(script, transfer=Transfer(sandbox=True, **fields)), HoldCode.OUTPUT_TRANSFER, "both become"
    )
    assert (driver.lines("b"), driver.lines("other")) == (["1"], ["3"])


def test_streams_that_would_share_a_name_at_the_destination_hold_the_job(driver):
    streams = {"output": str(driver.folder / "out/log"), "error": str(driver.folder / "err/log")}
    last = driver.run("echo 1; echo 2 >&2", transfer=Transfer(sandbox=True, destination="there"), **streams)
    assert_held(last, HoldCode.OUTPUT_TRANSFER, "there/log")


@pytest.mark.parametrize("destination", [None, "."])
def test_an_output_may_replace_only_an_empty_stream(driver, destination):
    fields = {
        "transfer": Transfer(sandbox=True, destination=destination),
        "output": str(driver.folder / "log"),
    }
    assert isinstance(driver.run(f"echo file >log; head -c {FEW_BYTES} /dev/zero >more", **fields), Ended)
    assert driver.lines("log") == ["file"]
    assert_held(driver.run("echo file >log; echo said", **fields), HoldCode.OUTPUT_TRANSFER, "log")
    assert destination or driver.lines("log") == ["said"]


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (
            "mkdir out; echo new >out/data",
            {"inputs": ("in/data",), "outputs": ("out/",), "destination": "in"},
        ),
        ("mkdir in; echo new >in/data", {"inputs": ("in/",), "outputs": ("in",)}),
        ("echo new >data", {"inputs": ("link",), "destination": "in"}),
    ],
)
def test_an_output_does_not_overwrite_another_file_that_the_job_reads(driver, script, fields):
    write(driver, {"in/data": "old"})
    (driver.folder / "link").symlink_to("in/data")
    assert_held(
        driver.run(script, transfer=Transfer(sandbox=True, **fields)),
        HoldCode.OUTPUT_TRANSFER,
        "the job reads",
    )
    assert driver.lines("in/data") == ["old"]


@pytest.mark.parametrize(("mine", "script"), [("r/mine", "echo 1 >r"), ("r", "mkdir r; echo 1 >r/a")])
def test_an_output_that_cannot_take_its_place_does_not_keep_back_the_others(driver, mine, script):
    write(driver, {mine: "mine"})
    last = driver.run(f"{script}; echo 2 >z", transfer=Transfer(sandbox=True, outputs=("r", "z")))
    assert_held(last, HoldCode.OUTPUT_TRANSFER, "cannot transfer")
    assert (driver.lines(mine), driver.lines("z")) == (["mine"], ["2"])


def test_an_input_that_is_changed_at_once_and_keeps_its_size_comes_back(driver):
    write(driver, {"data": "old"})
    script = 'touch now; [ -n "$(find now -newer data)" ] && echo new >data'
    assert driver.run(script, transfer=Transfer(sandbox=True, inputs=("data",))).code == 0
    assert driver.lines("data") == ["new"]


def test_a_stream_does_not_truncate_what_the_job_reads(driver):
    write(driver, {"data": "kept"})
    (driver.folder / "link").symlink_to("data")
    os.link(driver.folder / "data", driver.folder / "hard")
    program = driver.launch("true").job.executable
    readers = {"transfer": Transfer(sandbox=True, inputs=("data",))}, {"input": str(driver.folder / "data")}
    for reads, stream, way in product(readers, ("output", "error"), ("data", "link", "hard", "job1.sh")):
        last = driver.run(executable=program, **reads, **{stream: str(driver.folder / way)})
        assert_held(last, HoldCode.CANNOT_OPEN_OUTPUT, f"`{stream}`", "which the job reads")
        assert (driver.lines("data"), driver.lines("job1.sh")) == (["kept"], ["#!/bin/sh", "true"])


def test_checkpoint_files_that_would_share_a_name_hold_the_job(driver):
    write(driver, {"p/state": 1})
    transfer = Transfer(sandbox=True, checkpoint_files=("state", str(driver.folder / "p/state")))
    last = driver.run(
        "echo 2 >state; exit 85", transfer=transfer, supervision=Supervision(checkpoint_exit_code=85)
    )
    assert_held(last, HoldCode.OUTPUT_TRANSFER, "state in the checkpoint")


def test_what_is_private_stays_private(driver):
    script = f"""[ -e state ] || {{ : >state; exit 85; }}
        umask 077; mkdir keys; echo secret >keys/key
        find {driver.path("backend")} -mindepth 1 ! -name checkpoints ! -name '*.jsonl' \
            \\( ! -perm -o=r -prune -o -print \\) >open"""
    transfer = Transfer(sandbox=True, outputs=("keys", "open"), checkpoint_files=("state",))
    assert driver.run(script, transfer=transfer, supervision=Supervision(checkpoint_exit_code=85)).code == 0
    assert driver.lines("open") == []
    assert [(driver.folder / name).stat().st_mode & 0o777 for name in ("keys", "keys/key")] == [0o700, 0o600]
