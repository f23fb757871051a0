import subprocess
import sys

import pytest

from dagman.common.problems import InvalidInput
from dagman.graph.spec import Inline
from dagman.job import Container, Job, Policy, Resources, Supervision, Transfer
from tests.language.submit.node import ENVIRONMENT, Node


def test_a_plain_job_has_the_defaults(node):
    job = node.job("")
    assert job == Job("/bin/true", (), str(node.folder), commands={"executable": "/bin/true"})


def test_a_plain_job_does_not_load_classads():
    script = """
import sys
from dagman.graph.spec import Inline
from dagman.language.submit import NodeContext, SubmitFiles
text = 'executable=x\\nrequest_memory=1GB\\nrequest_cpus=2\\n+Site="a"\\nperiodic_release=False\\nqueue 2'
SubmitFiles(warn=print).describe(Inline(text, "", 1), NodeContext("/", 1, {}, {}, {}.get, {}, ""))
print("dagman.language.classad" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_paths(node):
    text = (
        "executable = ./bin/x\ninitialdir = work/\ninput = /dev/null\noutput = a//o\nerror = /e\nlog = ../l"
    )
    job, top = node.job(text), node.folder
    assert (job.executable, job.folder) == (f"{top}/bin/x", f"{top}/work")
    assert (job.input, job.output, job.error, job.log) == (None, f"{top}/work/a/o", "/e", f"{top}/work/../l")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\t b  'c d'", ("a", "b", "'c", "d'")),
        (r"\"a\" b\c", ('"a"', r"b\c")),
        ("\"a 'b  c'd '' 'it''s' \"\"q\"\"\"", ("a", "b  cd", "", "it's", '"q"')),
        ('""', ()),
        ("-m $$([Memory * 0.9])M x", ("-m", "$$([Memory * 0.9])M", "x")),
        ('"$$([strcat(""it\'s"", x[0])]) \'a $$(B:c d)\'"', ('$$([strcat("it\'s", x[0])])', "a $$(B:c d)")),
    ],
)
def test_arguments(node, text, words):
    job = node.job(f"arguments = {text}")
    assert (job.arguments, job.needs_match) == (words, "$$" in text)


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("environment = A=1; B=two words;;C=x=y", {"A": "1", "B": "two words", "C": "x=y"}),
        ("environment = \"A='a b' B= A=last\"", {"A": "last", "B": ""}),
        ("getenv = True\nenvironment = HOME=/h", ENVIRONMENT | {"HOME": "/h"}),
        ("getenv = !v_two, V_*", {"V_ONE": "1"}),
        ("getenv = false", {}),
    ],
)
def test_environment(node, text, variables):
    assert node.job(text).environment == variables


@pytest.mark.parametrize(
    ("text", "resources"),
    [
        ("request_memory = 0.1GB\nrequest_disk = 1.5 m", Resources(1, 103, 1536)),
        ("request_memory = 1500K\nrequest_disk = 2000", Resources(1, 2, 2000)),
        ("RequestCpus = 2 * 2\nrequest_GPUs = 1\nrequest_disk = undefined", Resources(4, 0, 0, 1)),
        ("+RequestMemory = 200\nrequest_memory = 100", Resources(1, 200)),
    ],
)
def test_constant_requests(node, text, resources):
    job = node.job(text)
    assert (job.resources, job.attributes, job.needs_match) == (resources, {}, False)


@pytest.mark.parametrize(
    ("request_memory", "first"),
    [
        ("256 * (NumJobStarts + 1)", 256),
        ("LastHoldReasonCode =!= 34 ? 64 : MemoryUsage * 2", 64),
        ("RequestCpus * Each", 300),
        ("TARGET.Memory", 0),
    ],
)
def test_a_request_that_is_an_expression_waits_for_the_match(node, request_memory, first):
    job = node.job(f"request_cpus = 3\n+Each = 100\nrequest_memory = {request_memory}")
    assert (job.resources, job.needs_match) == (Resources(3, first), True)
    assert job.attributes["RequestMemory"] == request_memory


def test_an_edit_beats_every_spelling_in_the_file(node):
    after = {"request_memory": "2G", "periodic_remove": "false"}
    job = node.job("+RequestMemory = 1\n+PeriodicRemove = true", after=after)
    assert (job.resources.memory_mib, job.policy) == (2048, None)


def test_attributes(node):
    text = '+Path = "a\\b"\nMY.sum = 1+2\n+Blank =\n+Twice = 1\n+twice = TRUE\nrank = Memory\nbatch_name = b'
    assert node.job(text, before={"my.Try": "$(RETRY)"}).attributes == {
        "Path": '"a\\\\b"',
        "sum": "1 + 2",
        "Blank": "undefined",
        "twice": "true",
        "Try": "0",
        "Rank": "Memory",
        "JobBatchName": '"b"',
    }


@pytest.mark.parametrize(
    ("text", "removal", "retries"),
    [
        ("max_retries = 3", "ExitCode =?= 0", "3"),
        ("success_exit_code = 7", "ExitCode =?= JobSuccessExitCode", "2"),
        ("retry_until = 2\non_exit_remove = A || B", "ExitCode =?= 0 || ExitCode =?= 2 || A || B", "2"),
        ("max_retries = 1+1\nretry_until = a?b:c", "ExitCode =?= 0 || (a ? b : c)", "2"),
    ],
)
def test_retries_are_folded_as_by_condor_submit(node, text, removal, retries):
    job = node.job(text)
    assert job.attributes["OnExitRemove"] == f"NumJobCompletions > JobMaxRetries || {removal}"
    assert (job.attributes["JobMaxRetries"], job.policy) == (retries, Policy())


@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("periodic_release = False\non_exit_remove = True\nnoop_job = false\nhold = false", None),
        ('periodic_hold_reason = "why"\nrequirements = A', None),
        ("PeriodicRelease = A", Policy()),
        ("+periodicremove = A", Policy()),
        ("deferral_time = time() + 5", Policy()),
        ("noop_job = true", Policy()),
        ("hold = true", Policy(starts_held=True)),
    ],
)
def test_policy_is_there_only_if_the_engine_has_work(node, text, policy):
    assert node.job(text).policy == policy


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("retry_request_memory = 200, 1GB", (200, 1024)),
        ("retry_request_memory = RequestMemory * 3", (300,)),
        ("retry_request_memory_max = 1GB", (1024,)),
        ("retry_request_memory_increase = 50", (150,)),
        ("retry_request_memory_increase = 100\nretry_request_memory_max = 350", (200, 300, 350)),
        ("retry_request_memory_increase = RequestMemory * 4\nretry_request_memory_max = 1G", (400, 1024)),
    ],
)
def test_memory_retries(node, text, sizes):
    job = node.job(f"request_memory = 100\n{text}")
    assert (job.policy.retry_memory_mib, job.supervision.enforce_memory) == (sizes, True)


@pytest.mark.parametrize(
    ("text", "supervision"),
    [
        ("kill_sig = SIGINT\nkill_sig_timeout = 4", Supervision(2, 4)),
        ("kill_sig = 9\njob_max_vacate_time = 0", Supervision(9, 0)),
        ("allowed_execute_duration = 5*60\n+AllowedJobDuration = 9", Supervision(15, None, 300, 9)),
        ("+Hours = 2\nallowed_job_duration = MY.Hours * 3600", Supervision(job_seconds=7200)),
        ("remove_kill_sig = 2", Supervision()),
        ("remove_kill_sig = 2\nkill_sig = 9\nuniverse = scheduler", Supervision(2)),
        ("checkpoint_exit_code = 85", Supervision(checkpoint_exit_code=85)),
        ("+Big = MY.MemoryUsage > 9\nperiodic_hold = Big", Supervision(report_usage=True)),
        ("+Big = MemoryUsage > 9\nperiodic_hold = Other", Supervision()),
        ("dag_expected_outputs = \"a 'b c'\"", Supervision(expected_outputs=("a", "b c"))),
    ],
)
def test_supervision(node, text, supervision):
    assert node.job(text).supervision == supervision


@pytest.mark.parametrize(
    ("text", "by_default", "always", "if_needed"),
    [
        ("", False, True, False),
        ("transfer_input_files = $(none)", False, True, False),
        ("transfer_input_files = a", True, True, False),
        ('transfer_output_files = ""', True, True, False),
        ("should_transfer_files = IF_NEEDED\ntransfer_input_files = a", False, True, False),
        ("should_transfer_files = yes", True, True, True),
        ("when_to_transfer_output = ON_EXIT_OR_EVICT", True, True, True),
        ("should_transfer_files = NO", False, False, False),
        ("should_transfer_files = YES\nuniverse = local", False, False, False),
    ],
)
def test_who_gets_a_sandbox(tmp_path, text, by_default, always, if_needed):
    modes = (None, "always", "if-needed")
    sandboxes = [Node(tmp_path, transfer=mode).job(text).transfer.sandbox for mode in modes]
    assert sandboxes == [by_default, always, if_needed]


def test_transfer(node):
    text = r"""
        transfer_input_files = a b.txt , $(none), dir/, $$([max({1,2})])
        transfer_output_files = "o"
        transfer_output_remaps = "a\;b = c\=d; ; o=s3://x/y?z=1"
        when_to_transfer_output = ON_SUCCESS
        success_exit_code = 3
        preserve_relative_paths = True
        transfer_executable = false
        transfer_checkpoint_files = state
        checkpoint_destination = s3://x/saved
        stream_error = true
    """
    assert node.job(text).transfer == Transfer(
        sandbox=True,
        executable=False,
        inputs=("a b.txt", "dir/", "$$([max({1,2})])"),
        outputs=("o",),
        remaps=(("a;b", "c=d"), ("o", "s3://x/y?z=1")),
        preserve_paths=True,
        only_on_exit_code=3,
        checkpoint_files=("state",),
        checkpoint_destination="s3://x/saved",
        stream_error=True,
    )


@pytest.mark.parametrize(
    ("text", "container", "executable", "travels"),
    [
        ("universe = docker\ndocker_image = debian", Container("docker://debian"), "/bin/true", False),
        ("docker_image = debian\nexecutable =", Container("docker://debian"), "", False),
        ("container_image = a.sif\nexecutable = x", Container("@/a.sif"), "@/x", True),
        ("container_image = /a\nexecutable = x\ntransfer_executable = false", Container("/a"), "x", False),
        ('+SingularityImage = "/cvmfs/a"', Container("/cvmfs/a"), "/bin/true", True),
        ("shell = a | b", None, "/bin/sh", False),
    ],
)
def test_containers(node, text, container, executable, travels):
    job, top = node.job(text), str(node.folder)
    assert job.container == (container and Container(container.image.replace("@", top)))
    assert job.executable == executable.replace("@", top)
    assert (job.universe, job.transfer.executable) == ("vanilla", travels)


@pytest.mark.parametrize("universe", ["local", "scheduler", "grid", "parallel", "vm", "java"])
def test_other_universes_keep_their_names(node, universe):
    assert node.job(f"universe = {universe.title()}").universe == universe


def test_commands_hold_every_line_expanded_for_the_job(node):
    text = "Batch_Queue = q$(Process)\n+Site = 1\nunused = $INT(x y)\nlines @=end\na\nb\n@end\nqueue in (p q)"
    commands = node.jobs(text, before={"priority": "3"})[1].commands
    assert dict(commands) == {
        "priority": "3",
        "executable": "/bin/true",
        "batch_queue": "q1",
        "my.Site": "1",
        "unused": "$INT(x y)",
        "lines": "a\nb",
        "item": "q",
    }
    assert commands["MY.SITE"] == "1" and "absent" not in commands


def test_jobs_share_the_parts_that_do_not_vary(node):
    text = "getenv = true\n+A = 1\ntransfer_input_files = a\narguments = $(name)"
    one, other = (node.job(text, before={"name": name}) for name in "ab")
    assert (one.arguments, other.arguments) == (("a",), ("b",))
    assert all(
        getattr(one, part) is getattr(other, part) for part in ("environment", "attributes", "transfer")
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('arguments = a "b c"', "double quote stands inside"),
        ('arguments = "a" b', "do not match"),
        ('arguments = "\'a"', "never closed"),
        ("environment = A=1;B", "entry 2"),
        ("request_memory = 2 big", "not an amount"),
        ("request_cpus = -1", "not an amount"),
        ("universe = vanila", "no universe"),
        ("universe = container", "needs an image"),
        ("should_transfer_files = maybe", "not one of its values"),
        ("should_transfer_files = NO\ntransfer_input_files = a", "contradicts"),
        ("hold = perhaps", "neither true nor false"),
        ("kill_sig = SIGNONE", "no signal"),
        ("allowed_job_duration = -1", "negative"),
        ("+A = two words", "cannot read the expression"),
        ("+1st = 1", "cannot name an attribute"),
        ("retry_request_memory_increase = 1\nretry_request_memory_max = 1T", "steps"),
        ("executable =", "no executable"),
    ],
)
def test_bad_values(node, line, cause):
    problem = node.refusal(line)
    assert (problem.place.line, cause in problem.message) == (2, True), problem


def test_a_bad_variable_is_blamed_on_the_node(node):
    assert "the node sets priority" in node.refusal("", before={"priority": "high"}).message


def test_all_bad_values_are_reported_at_once(node):
    with pytest.raises(InvalidInput) as caught:
        node.describe(Inline("executable = x\nhold = a\npriority = b\nkill_sig = c", "j.sub", 1))
    assert [problem.place.line for problem in caught.value.problems] == [2, 3, 4]
