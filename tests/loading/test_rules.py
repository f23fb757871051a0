"""The `[[rules]]` of dagman.toml."""

import json

import pytest

from dagman.common.problems import InvalidInput
from dagman.language.submit.parts.amending import amendments_in
from dagman.views.check import check_report, rule_lines
from tests.run.project import Project

CAP = '[[rules]]\nwhen = "RequestMemory > 15000"\nset = { request_memory = 15000, requirements = true }\n'


@pytest.mark.parametrize(
    "request_line",
    [
        "request_memory = 16GB",
        "RequestMemory = 16384",
        "+RequestMemory = 16384",
        "request_memory = ifThenElse(MemoryUsage =?= undefined, 16384, 2 * MemoryUsage)",
        "request_memory = $(size)",
    ],
)
def test_set_beats_every_way_of_saying_it(workflow, request_line):
    job = workflow.job(f"{request_line}\n+Requirements = HasCVMFS", CAP, 'VARS A APPEND size="16G"')
    assert (job.resources.memory_mib, dict(job.attributes)) == (15000, {"Requirements": "true"})
    assert not any(name.startswith("my.") for name in job.commands)  # an HTCondor pool would obey those
    assert amendments_in([job]) == ("the rule at dagman.toml:1 set request_memory, requirements",)


def test_each_job_of_a_node_is_judged_by_itself(workflow):
    jobs = workflow.jobs("request_memory = $(m)\narguments = $(m) $(Process)\nqueue m in (1G 20G 2G)", CAP)
    assert [job.resources.memory_mib for job in jobs] == [1024, 15000, 2048]
    assert [job.arguments for job in jobs] == [("1G", "0"), ("20G", "1"), ("2G", "2")]


def test_dag_edit_beats_a_rule(workflow):
    job = workflow.job("request_memory = 16G", CAP, edits={"requestmemory": "20G"})
    assert (job.resources.memory_mib, job.attributes["Requirements"]) == (20480, "true")


@pytest.mark.parametrize(
    ("text", "cpus", "time"),
    [
        ("", 4, "8h"),
        ("request_cpus = $(nothing)", 4, "8h"),
        ("RequestCpus = 2\nslurm_time = 1h", 2, "1h"),
        ('+RequestCpus = 3\n+JobFlavour = "nextweek"', 3, None),
        ("allowed_job_duration = 100", 4, None),
    ],
)
def test_a_default_is_for_jobs_that_lack_the_command(workflow, text, cpus, time):
    job = workflow.job(text, '[[rules]]\ndefault = { request_cpus = 4, slurm_time = "8h" }')
    assert (job.resources.cpus, job.commands.get("slurm_time")) == (cpus, time)


def test_rules_apply_in_order_and_the_users_come_first(workflow, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(workflow.folder / "config"))
    workflow.write(
        "config/dagman/dagman.toml",
        '[[rules]]\ndefault = { request_cpus = 2, request_disk = 5 }\nset = { arguments = "$(arguments) b" }',
    )
    own = """
        [[rules]]
        default = { request_cpus = 3 }
        [[rules]]
        when = 'RequestCpus == 3 && RequestGPUs == 0 && DAGNodeName == "A"'
        default = { request_cpus = 4 }
        set = { arguments = "$(arguments) $(JOB)", My.Site = '"lab"', "+Size" = 2 }
        backend = "ssh"
        [[rules]]
        when = 'Unknown > 1 || regexp("x", Unknown)'
        backend = "slurm"
    """
    job = workflow.job("args = a", own)
    assert (job.arguments, job.resources.cpus, job.resources.disk_kib) == (("a", "b", "A"), 3, 5)
    assert (job.backend, dict(job.attributes)) == ("ssh", {"Site": '"lab"', "Size": "2"})
    assert not workflow.warnings


def test_the_jobs_of_a_node_cannot_part_ways(workflow):
    with pytest.raises(InvalidInput, match=r"job 0 .* to the run's backend, and job 1 to slurm"):
        workflow.jobs(
            "request_gpus = $(Process)\nqueue 2", '[[rules]]\nwhen = "RequestGPUs > 0"\nbackend = "slurm"'
        )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("\n[rules]\nbackend = 'local'", 'dagman.toml:2: error: "rules" must be a list'),
        (
            "[[rules]]\nbackend = 'local'\n[[rules]]\nwen = 'true'",
            'dagman.toml:3: error: [[rules]] has no setting "wen"',
        ),
        ("[[rule]]\nbackend = 'local'", 'Did you mean "rules"?'),
        ("[[rules]]\nwhen = 'true'", "changes nothing"),
        ("[[rules]]\nwhen = 'RequestMemory > 16GB'\nbackend = 'local'", "is no ClassAd expression"),
        ("[[rules]]\nwhen = 'RequestMemory > \"16GB\"'\nbackend = 'local'", "neither true nor false"),
        ("[[rules]]\nbackend = 'slrum'", 'dagman.toml:1: error: there is no backend "slrum"'),
        ("[[rules]]\nset = 'request_cpus = 1'", "must be a table of submit commands"),
        ("[[rules]]\nset = { arguments = ['a'] }", "must give arguments as text"),
        ("[[rules]]\nset = { request_memory = 'lots of' }", "dagman.toml:1: error: request_memory"),
        ("[[rules]]\nset = { request_memroy = 1 }", 'Did you mean "request_memory"?'),
        ("[[rules]]\nwhen = 'RequestGPU > 0'\nbackend = 'local'", 'Did you mean "RequestGPUs"?'),
    ],
)
def test_a_faulty_rule_is_named(workflow, settings, words):
    workflow.nodes(A="")
    workflow.write("dagman.toml", settings)
    (problem,) = workflow.problems()
    assert words in problem


def test_check_lists_what_each_rule_does(workflow):
    workflow.nodes(A="request_memory = 16G", B="", C="request_memory = 17G")
    workflow.write(
        "dagman.toml", CAP.replace("= 15000", "= 150") + "[[rules]]\nwhen = false\nbackend = 'local'"
    )
    assert list(rule_lines(check_report(workflow.check()))) == [
        "The rule at dagman.toml:1 set request_memory, requirements for 2 nodes: A, C",
        "The rule at dagman.toml:4 changed no job.",
    ]


def test_a_run_obeys_them_and_remembers_them(tmp_path):
    project = Project(tmp_path)
    project.write("d.dag", "JOB A {\nshell = echo $WORD >>said\nrequest_cpus = 99\nmanifest = true\n}\n")
    rule = '[[rules]]\nset = { request_cpus = 1, manifest = "", environment = "WORD=%s" }\n'
    project.write("dagman.toml", rule % "first")
    project.submit()
    project.write("dagman.toml", "\n" + rule % "second")
    (attempt,) = json.loads(project.run("why", "--json", "d.dag", "A"))["attempts"]
    assert attempt["rules"] == ["the rule at dagman.toml:1 set request_cpus, manifest, environment"]
    project.submit("--redo-changed")
    assert project.said.split() == ["first", "second"]
