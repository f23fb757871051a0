"""Remote inputs and outputs, on real servers."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dagman._backends.stork import remote_files
from dagman.results.files.remote import RemoteFiles
from dagman.views.forecasting.forecast import forecast, forecast_lines
from tests.results.lab import job
from tests.stork.queue.support import Web, kill_scheduler
from tests.stork.servers import storage  # noqa: F401
from tests.waiting import until

COPY = '[ dap_type = transfer; src_url = "$(from)"; dest_url = "$(to)"; max_retry = 0 ]'


@pytest.fixture(autouse=True)
def no_scheduler_is_left(lab):
    lab.write("copy.stork", COPY)
    yield
    for log in lab.folder.rglob("scheduler.log"):
        kill_scheduler(log.parent)


@pytest.fixture
def web():
    with closing(Web().start()) as server:
        yield server


def copy(name, source, destination):
    return f'DATA {name} copy.stork\nVARS {name} from="{source}" to="{destination}"\n'


def test_a_replaced_download_is_fetched_again_and_its_secrets_stay_out_of_the_journal(lab, web):
    url = web.offer("hunter1/in.txt", b"one").replace("//", "//ana:hunter2@") + "?token=hunter3"
    lab.write("d.dag", copy("get", url, "in.txt") + job("use", "cat in.txt > out") + "PARENT get CHILD use\n")
    assert [lab.submit(), lab.submit(changed="redo")] == ["get use", ""]
    web.offer("hunter1/in.txt", b"two")
    assert lab.reasons()["get"] == f"its input http://{web.host}/.../in.txt changed"
    assert [lab.submit(), lab.read("out"), lab.submit()] == ["get use", "two", ""]
    assert "hunter" not in lab.read("d.dag.run/journal")


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_file_that_is_replaced_while_its_reader_runs_has_changed_whatever_its_time(lab, storage, protocol):  # noqa: F811
    store = storage.store(protocol)
    for name in ("in", "untouched"):
        store.put(name, b"1")

    def replace():
        until((lab.folder / "read").exists)
        store.put("in", b"22")
        if protocol != "s3":
            os.utime(store.folder / "in", (1e9, 1e9))
        lab.write("replaced")

    reader = "touch read; until test -e replaced; do sleep 0.02; done"
    nodes = job("a", reader, f"dag_inputs = {store.url('in')}")
    lab.write("d.dag", nodes + job("b", "true", f"dag_inputs = {store.url('untouched')}"))
    with ThreadPoolExecutor() as threads:
        threads.submit(replace)
        lab.submit()
    assert lab.code == 0 and lab.reasons().keys() == {"a"} and lab.reasons()["a"].endswith("/in changed")


def test_a_write_in_the_second_of_the_last_one_is_read_or_noticed(lab, storage):  # noqa: F811
    store = storage.store("ftp")
    lab.write("rewrite.sh", f"cd {store.folder}; printf 2 > in")
    lab.write("d.dag", job("a", "sh rewrite.sh", f"dag_inputs = {store.url('in')}"))
    store.put("in", b"1")
    lab.submit()
    assert store.get("in") == b"2" and lab.reasons()["a"].endswith("/in changed")


def test_what_a_later_node_uploads_or_deletes_has_not_changed(lab, storage):  # noqa: F811
    store = storage.store("s3")
    for name in ("tree/log", "scratch/part"):
        store.put(name, b"1")
    lab.write("remove.stork", f'[ dap_type = remove; url = "{store.url("scratch/*")}" ]')
    lab.write("new", "22")
    inputs = ", ".join(map(store.url, ("tree/log", "tree/", "scratch/part")))
    nodes = job("a", "true", f"dag_inputs = {inputs}") + copy("up", "new", store.url("tree/log"))
    lab.write("d.dag", f"{nodes}DATA tidy remove.stork\nPARENT a CHILD up tidy\n")
    assert [lab.submit(), lab.code, lab.reasons()] == ["a tidy up", 0, {}]


def test_jobs_that_succeeded_are_repeated_only_if_a_remote_input_was_replaced(lab, web):
    shell = "echo $(Process) >> processes; test $(Process) = 0"
    lab.write("a.sub", f"shell = {shell}\ndag_inputs = {web.offer('in', b'one')}\nqueue 2\n")
    lab.write("d.dag", "JOB a a.sub\nTOLERANCE a 0 WAIT\n")
    lab.submit()
    lab.submit()
    assert lab.read("processes").count("0") == 1
    web.offer("in", b"two")
    lab.submit()
    assert lab.read("processes").count("0") == 2


def test_a_silent_server_holds_up_neither_other_nodes_nor_the_end_of_the_run(lab, web, monkeypatch):
    may_answer, ask = threading.Event(), RemoteFiles.ask_before_reading

    def ask_slowly(*arguments):
        may_answer.wait()
        return ask(*arguments)

    monkeypatch.setattr(RemoteFiles, "ask_before_reading", ask_slowly)
    nodes = job("a", "sleep 600", f"dag_inputs = {web.offer('in')}") + job("b", "exit 7")
    lab.write("d.dag", f"{nodes}ABORT-DAG-ON b 7\n")
    try:
        lab.submit()
    finally:
        may_answer.set()
    assert lab.code == 7


def test_a_link_that_was_not_asked_about_first_is_known_by_what_its_job_fetched(lab, storage):  # noqa: F811
    store = storage.store("http")
    for path in (store.folder / "in", store.folder / "older"):
        store.put(path.name, path.name.encode())
        os.utime(path, (1e9 - len(path.name),) * 2)
    shell = f"cp in out; test ! -e {store.folder}/older || mv {store.folder}/older {store.folder}/in"
    files = f"transfer_input_files = {store.url('in')}?ticket=1", "transfer_output_files = out"
    store.put("untouched", b"1")
    os.utime(store.folder / "untouched", (1e9, 1e9))
    mirrored = "dag_mirror_folder = true", "should_transfer_files = YES"  # as Python's nodes are
    declared = f"dag_inputs = {store.url('untouched')}?ticket=hunter2"
    lab.write("d.dag", job("a", shell, *files) + job("b", "test -s untouched", declared, *mirrored))
    assert (lab.submit(), lab.code, lab.read("out")) == ("a b", 0, "in")
    assert lab.reasons(changed="redo").keys() == {"a"}
    assert (lab.submit(), lab.read("out"), lab.reasons(changed="redo")) == ("a", "older", {})
    assert "hunter" not in lab.read("d.dag.run/journal")


def test_a_link_cannot_be_checked_unless_all_its_readers_fetched_one_file(lab, web):
    web.offer("in", b"one")
    link = f"{web.url('in')}?ticket=1"
    lab.write("a.sub", f"shell = true\ndag_inputs = {link}\nqueue\ntransfer_input_files = {link}\nqueue\n")
    lab.write("d.dag", "JOB a a.sub\n")
    lab.submit()
    assert "was not asked before the job" in lab.reasons(changed="redo")["a"]
    assert (lab.submit(changed="redo"), lab.reasons(changed="redo")) == ("a", {})  # it was asked this time


def test_a_server_that_was_silent_before_the_job_vouches_for_nothing(lab, web, monkeypatch):
    monkeypatch.setattr(RemoteFiles, "ask_before_reading", lambda *_: {})
    lab.write("d.dag", job("a", "true", f"dag_inputs = {web.offer('in')}"))
    lab.submit()
    assert "was not asked before the job" in lab.reasons(changed="redo")["a"]


def test_a_server_that_cannot_be_asked_is_not_taken_for_unchanged(lab, web):
    lab.write("d.dag", job("a", "true", f"dag_inputs = {web.offer('in')}") + job("b", "false"))
    lab.submit()
    web.close()
    assert lab.submit() == "b" and "a: its input http://" in lab.said and "cannot be checked" in lab.said
    assert "cannot be checked" in lab.reasons(changed="redo")["a"]


@pytest.mark.parametrize("protocol", ["s3", "sftp", "ftp", "webdav"])
def test_files_and_folders_of_each_protocol(lab, storage, protocol):  # noqa: F811
    store = storage.store(protocol)
    for name in ("one", "other", "tree/deep/leaf"):
        store.put(name, b"1")
    reads = {"one": "one", "other": "other", "tree": "tree/", "star": "o*"}
    lab.write(
        "d.dag", "".join(job(name, "true", f"dag_inputs = {store.url(path)}") for name, path in reads.items())
    )
    lab.submit()
    assert lab.reasons() == {}
    store.put("one", b"2")
    store.put("tree/deep/new", b"2")
    assert lab.reasons().keys() == {"one", "tree", "star"}


@pytest.mark.parametrize("protocol", ["s3", "sftp"])
def test_many_files_of_a_folder_take_one_listing(storage, protocol, monkeypatch):  # noqa: F811
    store, alone, listed = storage.store(protocol), RemoteFiles(storage.site), RemoteFiles(storage.site)
    urls = [store.url(f"f{number}") for number in range(20)]
    for number in range(20):
        store.put(f"f{number}", b"x" * number)
    alone.ask([key := alone.key(urls[7])])
    monkeypatch.delattr(remote_files, "stat")
    listed.ask(list(map(listed.key, urls)))
    assert len(listed.answers) == 20 and listed.answers[key] == alone.answers[key]


def test_an_upload_that_is_gone_is_made_again_unless_the_run_removed_it(lab, storage):  # noqa: F811
    store = storage.store("webdav")
    lab.write("in", "1")
    lab.write("remove.stork", f'[ dap_type = remove; url = "{store.url("passing")}" ]')
    nodes = copy("keep", "in", store.url("kept")) + copy("up", "in", store.url("passing"))
    nodes += copy("down", store.url("passing"), "back") + "DATA tidy remove.stork\n"
    lab.write("d.dag", f"{nodes}PARENT up CHILD down\nPARENT down CHILD tidy\n")
    assert [lab.submit(), lab.code, lab.submit()] == ["down keep tidy up", 0, ""]
    (store.folder / "kept").unlink()
    assert lab.submit() == "keep"
    lab.remove("back")
    assert [lab.submit(), lab.code, lab.submit()] == ["down tidy up", 0, ""]


def test_space_that_was_released_is_reserved_again_for_a_node_that_needs_it(lab):
    lab.write("in", "1")
    lab.write(
        "reserve.stork", '[ dap_type = reserve; dest_host = "room"; reserve_size = 1 MB; reserve_id = "L" ]'
    )
    lab.write(
        "fetch.stork", '[ dap_type = transfer; src_url = "in"; dest_url = "room/in"; reserve_id = "L" ]'
    )
    lab.write("release.stork", '[ dap_type = release; reserve_id = "L" ]')
    nodes = "".join(f"DATA {name} {name}.stork\n" for name in ("reserve", "fetch", "release"))
    lab.write("d.dag", f"{nodes}PARENT reserve CHILD fetch\nPARENT fetch CHILD release\n")
    lab.submit()
    lab.write("in", "2")
    assert [lab.submit(), lab.read("room/in"), lab.submit()] == ["fetch release reserve", "2", ""]


def kept(lab):
    return sorted(path.read_text() for path in lab.folder.glob("d.files/kept/**/*") if path.is_file())


@pytest.mark.parametrize("protocol", ["s3", "sftp", "ftp", "webdav"])
def test_a_file_on_a_server_is_kept_unless_the_workflow_made_it(lab, storage, protocol):  # noqa: F811
    store = storage.store(protocol)
    for name, content in (("mine", b"a week of work"), ("same", b"1"), ("tree/extra", b"extra")):
        store.put(name, content)
    lab.write("tree/in", "1")
    lab.write(
        "sync.stork",
        f'[ dap_type = sync; src_url = "tree/"; dest_url = "{store.url("tree/")}"; replace_newer = true ]',
    )
    nodes = (copy(name, "tree/in", store.url(name)) for name in ("mine", "same"))
    lab.write("d.dag", "".join(nodes) + "DATA sync sync.stork\n")
    lab.submit()
    assert (lab.code, store.get("mine"), kept(lab)) == (0, b"1", ["a week of work", "extra"])
    assert "which this workflow did not make" in lab.said
    store.put("same", b"edited")
    lab.write("tree/in", "22")
    lab.submit()
    assert (lab.code, store.get("same"), kept(lab)) == (0, b"22", ["a week of work", "edited", "extra"])


def test_so_is_one_that_a_jobs_output_replaces(lab, storage):  # noqa: F811
    store = storage.store("webdav")
    store.put("out", b"mine")
    remap = f'transfer_output_remaps = "out = {store.url("out")}"'
    lab.write("d.dag", job("a", "echo one > out", "transfer_output_files = out", remap))
    lab.submit()
    lab.edit("d.dag", "one", "three")
    assert (lab.submit(), store.get("out"), kept(lab)) == ("a", b"three\n", ["mine"])


PLUG_IN = """#!/bin/sh
sed 's/.*Name = "\\(.*\\)"; Url = "shelf:..\\(.*\\)".*/\\1 \\2/' "$2" | while read -r file name; do
    [ "$5" = -upload ] || (cd {}; cp "$name" "$file")
done
sed 's/Url =/TransferSuccess = true; TransferUrl =/' "$2" >"$4"
"""


def fetch_by_plug_in(lab, url):
    lab.write("shelf.sh", PLUG_IN.format(lab.folder / "store"))
    lab.write("store/in", "1")
    lines = "transfer_plugins = shelf = shelf.sh", f"transfer_input_files = {url}"
    sent = "transfer_output_files = out, sent", 'transfer_output_remaps = "sent = shelf://sent"'
    lab.write("d.dag", job("a", "cp in out; touch sent", *lines, *sent) + job("b", "true 1"))
    assert (lab.submit(), lab.code) == ("a b", 0)


def test_what_a_jobs_own_plug_in_fetches_is_never_taken_for_unchanged(lab):
    fetch_by_plug_in(lab, "shelf://in")
    assert (lab.submit(answer="y"), lab.code, lab.was_asked) == ("", "declined", False)
    assert "a: its input shelf://in" in lab.said and "its own plug-in fetches it" in lab.said
    assert "fsspec" not in lab.said and "--redo-changed" in lab.said
    dry_run = forecast(lab.options(), str(lab.folder))[0]
    assert not dry_run["would_run"] and "a would run with --redo-changed" in "".join(forecast_lines(dry_run))
    lab.write("store/in", "2")
    assert (lab.submit(changed="redo"), lab.read("out")) == ("a", "2")
    lab.write("store/in", "3")
    lab.edit("d.dag", "true 1", "false")
    assert (lab.submit(), lab.read("out")) == ("a b", "3")
    lab.edit("d.dag", "false", "true 2")
    assert (lab.submit(), lab.code) == ("b", 0) and "its own plug-in fetches it" in lab.said


def test_a_local_file_that_a_plug_in_fetches_is_an_input(lab):
    fetch_by_plug_in(lab, f"shelf://{lab.folder}/store/in")
    lab.write("store/in", "2")
    assert (lab.submit(), lab.read("out")) == ("a", "2")
