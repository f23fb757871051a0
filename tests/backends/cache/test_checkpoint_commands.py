"""Which checkpoint a job goes on from after a command, and that none is left behind."""

from tests.results.conftest import lab  # noqa: F401
from tests.run.conftest import project  # noqa: F401
from tests.waiting import until

# It saves its argument, and then notes what it has found and waits.
SAVING = """#!/bin/sh
[ -e state ] || { echo "$1" >state; exit 85; }
echo "$1 from $(cat state)" >>FOLDER/found
until [ -e FOLDER/all.open ]; do [ -e FOLDER/found ] || exit 9; sleep 0.05; done
"""


def test_a_job_goes_on_only_with_the_same_parameters_and_a_stop_leaves_only_the_last(project):  # noqa: F811
    folder, expected = project.folder, []

    def then_finds(line):
        expected.append(line)
        until(lambda: len((folder / "found").read_text().splitlines()) == len(expected))
        assert (folder / "found").read_text().splitlines() == expected

    def relaunch(edit):
        for words in (["hold", "d.dag", "A"], ["edit", "d.dag", "A", edit], ["release", "d.dag", "A"]):
            project.run(*words)

    project.write("found")
    project.write("save.sh", SAVING.replace("FOLDER", str(folder)))
    project.write(
        "save.sub",
        "executable = save.sh\narguments = one\ncheckpoint_exit_code = 85\ncheckpoint_destination = saved\nqueue\n",
    )
    project.write("d.dag", "JOB A save.sub\n")
    manager = project.start()
    then_finds("one from one")
    relaunch("arguments=two")
    then_finds("two from two")
    until(lambda: "A starts afresh" in project.said)
    project.run("rerun", "--yes", "d.dag", "A")
    then_finds("two from two")
    assert len(list(folder.glob("saved/*/*.tar"))) == 3
    project.run("stop", "d.dag")
    assert manager.wait() == 1
    assert len(list(folder.glob("saved/*"))) == 1


def test_a_held_job_that_is_given_up_keeps_its_checkpoint_for_the_next_run(lab):  # noqa: F811
    lab.write(
        "d.dag",
        "JOB A {\nshell = [ -e state ] && exit 0; touch state; exit 85\ncheckpoint_exit_code = 85\n"
        "transfer_checkpoint_files = state\ntransfer_output_files = missing\ncheckpoint_destination = saved\n}\n",
    )
    lab.submit()
    assert lab.code == 1 and len(list(lab.folder.glob("saved/*/*.tar"))) == 1
    lab.edit("d.dag", "missing", "state")
    lab.submit()
    assert lab.code == 0 and not list(lab.folder.glob("saved/*"))
