"""What a node's jobs are made from, through the `dag` command."""

import threading

import pytest

from dagman.engine.engine import Engine
from dagman.engine.facts import DagOpened
from dagman.folder.ids import ClusterIds
from dagman.loading.dags import Loader
from dagman.loading.jobs import Describer
from dagman.settings import Options


def opened(project, lines):
    project.write("d.dag", f"JOB A {{\nexecutable = /bin/true\n{lines}\n}}\n")
    loader, engine = Loader(Options(("d.dag",)), str(project.folder)), Engine()
    loaded = loader.root()
    loader.load_into(engine, DagOpened(0, 1, loaded.dag.files, loaded.dag.folder, 1), loaded)
    return Describer(loader, "run", print), engine.dags[1]


def test_a_job_does_not_change_with_its_dag(project):
    describer, dag = opened(project, "comment = $(RETRY) $(DAG_STATUS) $(FAILED_COUNT) $(JOB)")
    (job,) = describer.jobs(dag, 0, 7)
    dag.retries_used[0], dag.failures[0] = 3, None
    assert job.commands["comment"] == "0 0 0 A"
    assert describer.jobs(dag, 0, 8)[0].commands["comment"] == "3 2 0 A"


def test_every_thread_reads_the_same_commands(project):
    lines = "a = $INT(random(1000000)) $RANDOM_INTEGER(1,1000000) $INT(time())\narguments = $(a) $(a)"
    describer, dag = opened(project, lines)
    (job,) = describer.jobs(dag, 0, 7, now=1000)
    seen = []
    threads = [
        threading.Thread(target=lambda: seen.extend(job.commands["arguments"] for _ in range(100)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [" ".join(job.arguments)] * 400
    assert job.arguments[2] == "1000"


class Counter(ClusterIds):
    """That of a new account, which starts from 1."""

    def __init__(self):
        self.last = 0

    def skip_past(self, used):
        self.last = max(self.last, used)

    def take(self):
        self.last += 1
        return self.last


@pytest.mark.parametrize("line", ["output = r.$(Cluster)", 'transfer_output_remaps = "r = r.$(ClusterId)"'])
def test_a_number_whose_results_exist_is_passed_over(project, line):
    for number in range(1, 300):
        project.write(f"r.{number}")
    describer, dag = opened(project, line)
    assert describer.new_jobs(dag, 0, Counter(), 0)[0] >= 300


def test_a_file_that_is_not_named_after_the_number_is_replaced(project):
    project.write("r")
    describer, dag = opened(project, "output = r\narguments = $(Cluster)")
    assert describer.new_jobs(dag, 0, Counter(), 0)[1][0].output == str(project.folder / "r")


@pytest.mark.parametrize("file", ["d.dag", "more.dag", "dagman.toml"])
def test_a_job_may_not_write_over_its_dag(project, file):
    project.write("more.dag", "# nothing\n")
    project.write("dagman.toml", "# nothing\n")
    project.write("d.dag", f"INCLUDE more.dag\nJOB A {{\nexecutable = /bin/true\noutput = {file}\n}}\n")
    text = (project.folder / file).read_text()
    assert f"d.dag:4: error: output would write over {file}" in project.run("check", "d.dag", exits=1)
    assert f"would write over {file}" in project.submit(exits=1)
    assert (project.folder / file).read_text() == text


def test_check_looks_into_folders_whose_contents_travel(project):
    for folder in "pq":
        (project.folder / folder).mkdir()
        project.write(f"{folder}/twin", folder)
    project.write("d.dag", "JOB A {\nexecutable = /bin/true\ntransfer_input_files = p/, q/\n}\n")
    assert 'arrive as "twin"' in project.run("check", "d.dag", exits=1)
