import pytest

from tests.stork.transfer.copying import MIB, content
from tests.stork.transfer.killing import RESUMABLE, share_moved_after_a_kill


@pytest.mark.parametrize(("protocol", "direction"), RESUMABLE)
def test_the_next_scheduler_goes_on_where_a_killed_one_stopped(storage, tmp_path, protocol, direction):
    # In so small a file, the 20% that is left is rounded up a long way: to whole parts of 16 MiB in S3.
    size, most = (44 * MIB, 0.7) if (protocol, direction) == ("s3", "up") else (12 * MIB, 0.4)
    assert (
        0.15
        < share_moved_after_a_kill(storage, tmp_path / "queue", protocol, direction, content(size))
        < most
    )
