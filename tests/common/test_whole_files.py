import os

import pytest

from dagman.common.whole_files import replace_file, replacing


def test_a_write_that_breaks_off_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(str(path)) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "old")


def test_a_draft_that_a_crash_left_does_not_lend_its_mode(tmp_path):
    (tmp_path / "file.tmp").touch(0o644)
    replace_file(str(tmp_path / "file"), ["é", b"\xff"], mode=0o600, durable=True)
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "file").read_bytes() == b"\xc3\xa9\xff"


def test_of_two_writers_at_once_the_last_to_finish_wins_whole(tmp_path):
    path = str(tmp_path / "file")
    with replacing(path, many_writers=True) as slow:
        slow.write(b"slow")
        replace_file(path, ["quick and long"], many_writers=True)
    assert (tmp_path / "file").read_text() == "slow"


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        replace_file(path := str(tmp_path / "absent" / "file"), [])
    assert caught.value.filename == path
