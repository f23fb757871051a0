"""Remote inputs and outputs, on real servers."""

from contextlib import closing

import pytest

from dagman._backends.stork import remote_files
from dagman.results.remote import RemoteFiles
from tests.results.lab import job
from tests.stork.queue.support import Web, kill_scheduler
from tests.stork.servers import storage  # noqa: F401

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
    assert [lab.submit(), lab.submit()] == ["get use", ""]
    web.offer("hunter1/in.txt", b"two")
    assert lab.reasons()["get"] == f"its input http://{web.host}/.../in.txt changed"
    assert [lab.submit(), lab.read("out"), lab.submit()] == ["get use", "two", ""]
    assert "hunter" not in lab.read("d.dag.run/journal")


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


def test_the_urls_of_a_jobs_own_plug_in_count_by_name(lab):
    script = """for file in $(grep -o 'LocalFileName = "[^"]*' "$2" | cut -d'"' -f2); do touch "$file"; done
sed 's/Url =/TransferSuccess = true; TransferUrl =/' "$2" >"$4"
"""
    lab.write("shelf.sh", f"#!/bin/sh\n{script}")
    (lab.folder / "shelf.sh").chmod(0o755)
    lines = "transfer_plugins = shelf = shelf.sh\ntransfer_output_files = out\n"
    lines += 'transfer_output_remaps = "out = shelf://b/out"\ntransfer_input_files = shelf://{}/in'
    lab.write("d.dag", job("A", "touch out", lines.format("a")))
    assert [lab.submit(), lab.submit()] == ["A", ""]
    lab.write("d.dag", job("A", "touch out", lines.format("other")))
    assert lab.submit() == "A"
