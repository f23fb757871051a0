"""Each next step that a command prints, followed to the letter."""

import re
import subprocess

import pytest

from dagman.views.why.advice import remedy
from tests.waiting import until
from tests.warm.dag import run_dag_command

NEEDS_INPUT = "executable = /bin/cat\ninput = absent\noutput = out\n"


@pytest.fixture(autouse=True)
def beside_another_dag(project):
    """So that a command that leaves out the DAG file does not work by luck."""
    (project.folder / "other.dag.run").mkdir()
    project.write("other.dag.run/journal")
    project.write("present", "mended")


@pytest.fixture
def prompt_notices(project):
    project.constants["dagman.run.stalls._NOTICE_SECONDS"] = 0.5


def follow(project, said, verb, number=""):
    """Run the quoted command, with `number` for its N."""
    command = re.search(rf'"(dag {verb} [^"]*)"', said)[1]
    command = re.sub(r"(?<=[ =])N$", number, command)
    ended = subprocess.run(command, shell=True, cwd=project.folder, capture_output=True, text=True)
    assert ended.returncode == 0, (command, ended.stdout, ended.stderr)
    return ended.stdout


def why(project, node, words):
    """What `dag why` says, once it has these words."""
    project.await_records("DagOpened")

    def answer():
        said = run_dag_command(["why", "d.dag", "--", node]).stdout
        return words in said and said

    return until(answer)


@pytest.mark.parametrize("node, inside", [("A", False), ("-x", False), ("a*$b;", False), ("A", True)])
def test_logs_then_rerun_of_a_failed_node(project, node, inside):
    text = f"JOB {node} {{\nshell = echo broken >&2; exit 3\nerror = err\n}}\n"
    file = project.write("inner.dag" if inside else "d.dag", text if inside else f"{text}JOB L gate.sub\n")
    if inside:
        project.dag("L", "SUBDAG EXTERNAL S inner.dag")
    manager = project.start()
    project.await_records("NodeFailed", 1 + inside)
    said = why(project, f"S/{node}" if inside else node, "dag rerun")
    assert "broken" in follow(project, said, "logs")
    more = until(lambda: re.search("More: (.*)", project.view("status", "d.dag")))[1]
    assert "exit 3" in subprocess.check_output(more, shell=True, text=True)
    file.write_text(file.read_text().replace("exit 3", "touch mended"))
    follow(project, said, "rerun")
    project.open("all")
    assert (manager.wait(), (project.folder / "mended").exists()) == (0, True)


def test_rerun_takes_up_a_mended_script_line(project):
    project.dag("AL", "SCRIPT PRE A /bin/false")
    manager = project.start()
    said = why(project, "A", "dag rerun")
    project.dag("AL", "SCRIPT PRE A /bin/true")
    follow(project, said, "rerun")
    project.open("all")
    assert manager.wait() == 0


@pytest.mark.parametrize(
    "dag, sub, mended",
    [
        ("JOB A a.sub\n", f"{NEEDS_INPUT}queue\n", "a.sub"),
        (f"JOB A {{\n{NEEDS_INPUT}}}\n", "", "d.dag"),
        (
            'JOB A a.sub\nVARS A from="absent"\n',
            NEEDS_INPUT.replace("absent", "$(from)") + "queue\n",
            "d.dag",
        ),
    ],
)
def test_release_after_an_edit_of_the_files(project, dag, sub, mended):
    project.write("d.dag", dag)
    project.write("a.sub", sub)
    project.submit("--detach")
    said = why(project, "A", "dag release")
    project.write(mended, (project.folder / mended).read_text().replace("absent", "present"))
    assert "The edited files count for 1 node" in follow(project, said, "release")
    project.run("wait", "d.dag")
    assert (project.folder / "out").read_text() == "mended"


def test_release_says_so_when_the_dag_file_is_broken_and_leaves_an_untouched_table_alone(project):
    project.write("d.dag", "JOB A a.sub\n")
    project.write("a.sub", f"{NEEDS_INPUT}queue matching files *.item\n")
    project.write("one.item")
    project.submit("--detach")
    said = why(project, "A", "dag release")
    project.write("two.item")
    project.write("absent", "made")
    project.write("d.dag", "nonsense\n")
    assert "its file cannot be read now: d.dag:1" in follow(project, said, "release")
    project.run("wait", "d.dag")
    assert (project.folder / "out").read_text() == "made"


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("limit", ["CATEGORY ALL_NODES heavy\nMAXJOBS heavy 1", "CONFIG limit.config"])
def test_raising_a_limit(project, limit, inside):
    project.write("limit.config", "DAGMAN_MAX_JOBS_SUBMITTED = 1\n")
    project.write("inner.dag" if inside else "d.dag", f"JOB A gate.sub\nJOB B gate.sub\n{limit}\n")
    if inside:
        project.dag("", "SUBDAG EXTERNAL S inner.dag")
    project.start()
    project.await_start("A")
    follow(project, why(project, "S/B" if inside else "B", "dag throttle"), "throttle", "2")
    project.await_start("B")


def test_a_detached_run_tells_how_to_open_a_closed_category(project, prompt_notices):
    project.dag("A", "CATEGORY A c", "MAXJOBS c 0")
    project.open("all")
    project.submit("--detach")
    output = project.journal.parent / "output"
    follow(
        project, until(lambda: "dag throttle" in output.read_text() and output.read_text()), "throttle", "1"
    )
    project.run("wait", "d.dag")


def test_an_edit_moves_a_deferral_time(project):
    project.write("d.dag", "JOB A {\nexecutable = /bin/true\ndeferral_time = time() + 9000\n}\n")
    manager = project.start()
    project.await_records("Submitted")
    project.run("edit", "d.dag", "A", "deferral_time=time()")
    assert manager.wait() == 0


def test_resume_and_release_of_the_users_own_orders(project):
    project.dag("AB", "PARENT A CHILD B")
    manager = project.start()
    project.await_start("A")
    paused = project.run("pause", "d.dag")
    project.run("hold", "d.dag", "B")
    assert "B is held" in follow(project, project.view("logs", "d.dag", "B"), "why")
    project.open("all")
    follow(project, paused, "resume")
    follow(project, why(project, "B", "dag release"), "release")
    assert manager.wait() == 0


def test_the_halt_file_of_a_sub_dag_is_the_one_to_delete(project):
    project.write("inner.dag", "JOB A gate.sub\nJOB B gate.sub\nJOB L gate.sub\nPARENT A CHILD B\n")
    project.dag("", "SUBDAG EXTERNAL S inner.dag")
    project.start()
    project.await_start("A", "L")
    project.write("inner.dag.halt")
    project.await_records("DagHalted")
    project.open("A")
    subprocess.run("rm " + re.search("Delete (.*) to go on", why(project, "S/B", "Delete"))[1], shell=True)
    project.await_start("B")


def test_a_provisioner_is_told_to_be_ready(project, prompt_notices):
    project.dag("A", "PROVISIONER P gate.sub")
    project.start()
    project.await_start("P")
    until(lambda: "dag edit" in project.said)
    command = re.search('"dag edit.*"', project.said)[0]
    project.await_published()
    assert command in project.view("why", "d.dag")
    follow(project, command, "edit")
    project.await_start("A")


def test_going_on_skips_finished_nodes_even_where_rescue_files_are_not_read_by_default(project):
    project.write("no.config", "DAGMAN_AUTO_RESCUE = false\n")
    project.dag("AB", "PARENT A CHILD B", "CONFIG no.config")
    project.open("all")
    fault = project.write("B.fails")
    said = project.submit(exits=1)
    fault.unlink()
    follow(project, said, "submit")
    assert project.ran == {"A": 1, "B": 2}


@pytest.mark.parametrize("verb, state", [("submit", "succeeded"), ("stop", "stopped")])
def test_both_ways_on_from_a_dead_manager(project, verb, state):
    project.dag("A")
    project.start()
    project.await_records("Started")
    project.crash()
    if verb == "submit":
        project.open("all")
    follow(project, project.view("status", "d.dag"), verb)
    assert project.data("status", "d.dag")["state"] == state


def test_submit_after_a_rerun_of_an_ended_run(project):
    project.dag("AB")
    project.open("all")
    project.submit()
    follow(project, project.run("rerun", "d.dag", "A", "--yes"), "submit")
    assert project.ran == {"A": 2, "B": 1}


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("no slot is free", "CPUs, memory and GPUs"),
        ("max_pending of [slurm] is reached (2 of 2)", "dagman.toml"),
        ("max_materialize is reached (2 of 2)", "Its submit file"),
        ("-maxidle is reached (2 of 2 jobs wait to start)", "one of those has started"),
    ],
)
def test_each_limit_on_queued_jobs_has_its_own_advice(reason, words):
    summary = {"file": "d.dag", "backend": "slurm", "state": "running"}
    assert words in remedy(summary, "queued", reason, "A")
