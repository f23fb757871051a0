"""The short form of `benchmarks/stork_campaign.py`."""

import time

import pytest

from benchmarks.stork_campaign import MIB, Campaign
from tests.campaign.disk import Disk, NoDisk
from tests.stork.queue.support import kill_scheduler
from tests.stork.servers import storage  # noqa: F401


def go_down_briefly(_, proxies):
    """Other tests use the servers themselves, so only the way to them goes down."""
    for proxy in proxies:
        proxy.go_down()
    time.sleep(0.2)
    for proxy in proxies:
        proxy.come_up()


@pytest.fixture
def campaign(storage, tmp_path):  # noqa: F811
    made = Campaign(storage, tmp_path, seed=2)
    yield made
    kill_scheduler(made.queue.folder)


def test_every_file_arrives_through_faults_outages_and_kills(campaign):
    counts = campaign.run(files=150, kills=6, restart_server=go_down_briefly, longest_life=1, timeout=240)
    assert len({(file.source, file.destination) for file in campaign.files}) >= 25
    assert counts["kills"] == 6
    assert counts["proxy_faults"] > 0
    assert counts["restarts"] > 0


def test_and_through_power_cuts(storage, tmp_path):  # noqa: F811
    try:
        disk = Disk(tmp_path, 256 * MIB)
    except NoDisk as error:
        pytest.skip(str(error))
    campaign = Campaign(storage, tmp_path, seed=3, disk=disk)
    campaign.destinations = {"file": campaign.destinations["file"]}
    try:
        counts = campaign.run(
            files=120, kills=8, restart_server=go_down_briefly, longest_life=0.6, timeout=240
        )
    finally:
        campaign.queue.close()
        kill_scheduler(campaign.queue.folder)
        disk.unmount()
    assert counts["power_cuts"] == 4


def test_the_campaign_notices_a_wrong_file_and_a_leftover(campaign):
    file = campaign.prepare_file("a", "file", "file")
    campaign.queue.wait(campaign.queue.submit([campaign.request("a", "file", "file")]))
    campaign.destinations["file"].put("a", b"wrong")
    campaign.destinations["file"].put("stray", b"")
    campaign.check_the_end()
    assert campaign.wrong == [f"{file} has 5 wrong bytes", "stray is left on file"]
