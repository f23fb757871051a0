"""Which files Chirp reaches."""

import json

import pytest

from dagman._backends.worker.chirp.mailbox import Answerer
from dagman._backends.worker.chirp.submit_folder import SubmitFolder
from dagman._backends.worker.protocol import Shape, line


@pytest.fixture
def shape(tmp_path):
    for name in ("dag/job", "dag-beside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_text(name)
    (tmp_path / "dag/job/link").symlink_to("../../dag-beside")
    return Shape("", str(tmp_path / "dag/job"), {}, site_folder=str(tmp_path / "dag"))


@pytest.mark.parametrize(
    "call",
    [
        ("read", "../../dag-beside/file", 0, 9),
        ("read", "link/file", 0, 9),
        ("open", "link/new", "wc", 0o644),
        ("unlink", "link/file"),
        ("rmall", "../../dag"),
        ("rename", "file", "link/new"),
        ("link", "link/file", "new"),
        ("symlink", "../../dag-beside/file", "new"),
        ("chmod", "link", 0o777),
        ("getdir", "/"),
    ],
    ids=str,
)
def test_no_path_or_link_leads_out(shape, call):
    with pytest.raises(PermissionError):
        SubmitFolder(shape).call(call[0], call[1:])


def test_limit_directory_access_takes_the_place_of_the_usual_folders(shape, tmp_path):
    assert SubmitFolder(shape).call("getdir", [".."]) == b"job\n\n"
    folder = SubmitFolder(shape._replace(chirp_folders=[str(tmp_path / "dag-beside")]))
    assert folder.call("read", ["link/file", 4, 99]) == b"beside"
    with pytest.raises(PermissionError):
        folder.call("stat", ["file"])


def test_a_request_that_is_fetched_twice_appends_once(shape, tmp_path):
    answerer, request = Answerer(SubmitFolder(shape)), line(("id", "write", ("file", None))) + b"!"
    assert [json.loads(answerer.answer(request)) for _ in range(2)] == [["id", 0, 0]] * 2
    assert (tmp_path / "dag/job/file").read_text() == "dag/job!"
