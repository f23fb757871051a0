"""Sharing as a user sees it, on this machine and on SSH hosts."""

import json
import sys

import pytest

from dagman._backends.worker.system import machine
from tests.backends.ssh.servers import Server, why_no_server
from tests.run.project import Project
from tests.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nested runs are told from /proc")
ALL = machine.usable_cpus()


@pytest.fixture
def new_project(tmp_path):
    """Its jobs each need the whole machine."""
    projects = []

    def make(name, nodes, settings=""):
        (tmp_path / name).mkdir()
        projects.append(project := Project(tmp_path / name))
        project.write("gate.sub", f"executable = gate.sh\narguments = $(JOB)\nrequest_cpus = {ALL}\nqueue\n")
        project.write("dagman.toml", settings)
        project.dag(nodes)
        return project

    yield make
    for project in projects:
        project.open("all")
    for project in projects:
        project.run("wait")


@pytest.fixture
def servers(tmp_path_factory):
    if reason := why_no_server():
        pytest.skip(reason)
    started = [Server(tmp_path_factory.mktemp("sshd")).start() for _ in range(2)]
    yield started
    for server in started:
        server.stop()


def test_a_job_that_submits_a_run_lends_it_its_slot_and_others_are_told_who_has_the_room(new_project):
    outer, inner, other = new_project("outer", "A"), new_project("inner", "B"), new_project("other", "C")
    clean = 'env -i PATH="$PATH" HOME="$HOME"'
    outer.write("gate.sh", f"#!/bin/sh\ncd ../inner && {clean} dag submit d.dag\n")
    outer.write("gate.sub", f"executable = gate.sh\ngetenv = true\nrequest_cpus = {ALL}\nqueue\n")
    outer.run("submit", "--detach", "d.dag")
    inner.await_start("B")
    other.run("submit", "--detach", "d.dag")
    until(lambda: "other runs have the room" in other.journal.read_text())
    until(lambda: f"{outer.folder}/d.dag of " in other.run("status"))
    assert '"dag pool" shows' in other.run("why", "C")
    until(lambda: f" busy: {ALL} of {ALL} CPUs" in other.run("pool"))
    assert not other.ran


def test_a_launch_leaves_a_host_whose_room_a_local_run_has(servers, new_project, monkeypatch):
    monkeypatch.setenv("DAGMAN_ACCOUNT", f"{servers[0].folder}/account")  # the first host is this machine
    local = new_project("local", "A")
    config = local.write("config", servers[0].client_settings("full") + servers[1].client_settings("free"))
    settings = f'backend = "ssh"\n[ssh]\nconfig_file = "{config}"\n[ssh.hosts.full]\n[ssh.hosts.free]\n'
    remote = new_project("remote", "B", settings)
    remote.write(
        "gate.sub", 'executable = gate.sh\narguments = B\ngetenv = true\nrank = Machine == "full"\nqueue\n'
    )
    local.run("submit", "--detach", "d.dag")
    local.await_start("A")
    remote.run("submit", "--detach", "d.dag")
    remote.await_records("Started")
    assert [record["host"] for record in remote.records("Started")] == ["free"]

    def shares():
        hosts = json.loads(remote.run("pool", "--json"))["hosts"]
        return [(host["state"], sum(run["cpus"] for run in host["runs"])) for host in hosts]

    until(lambda: shares() == [("busy", ALL), ("busy", ALL), ("busy", 1)])
