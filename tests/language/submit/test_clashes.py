"""Jobs that would destroy a file are refused before they run."""

import pytest

from dagman.common.problems import InvalidInput
from dagman.language.submit.clashes import sandbox_clashes

INPUTS, OUTPUTS, REMAPS = "transfer_input_files =", "transfer_output_files =", "transfer_output_remaps ="


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{INPUTS} p/r, q/r", 'arrive as "r"'),
        (f"{INPUTS} r, https://a.example/r?token=SECRET", 'arrive as "r"'),
        (f"{INPUTS} ../r, /data/r\npreserve_relative_paths = true", 'arrive as "r"'),
        (f"{INPUTS} data/true", 'arrive as "true"'),
        (f"{INPUTS} p/r\ninput = q/r", 'arrive as "r"'),
        (f"{INPUTS} p/_condor_stdout", "every sandbox"),
        (f"{OUTPUTS} p/r, q/r", "p/r and q/r"),
        (f'{OUTPUTS} p/r, q/r\n{REMAPS} "p/r = a; q/r = b"', "p/r and q/r"),
        (f'{REMAPS} "a = x; b = ./x"', "a and b"),
        (f'{OUTPUTS} a, b\n{REMAPS} "a = b"', "a and b"),
        (f'{REMAPS} "a = s3://b/x; b = s3://b/x"', "a and b"),
        (f'output = log\n{REMAPS} "a = log"', "both be written"),
        (f"output = r\n{OUTPUTS} r", "both be written"),
        ("output = a/log\nerror = b/log\noutput_destination = s3://b/", "both be written"),
        (f"{INPUTS} r\n{OUTPUTS} out/r", "an input of this job"),
        (f'{INPUTS} r\n{REMAPS} "new = r"', "an input of this job"),
        (f"executable = run\n{OUTPUTS} build/run", "the executable"),
        ("input = data\noutput = data", "the input"),
        ("input = data\nerror = sub/../data", "the input"),
        (f"{INPUTS} sub/data\nlog = sub/data", "an input"),
        ("executable = run\ninitialdir = sub\noutput = ../run", "the executable"),
        ("container_image = a.sif\noutput = a.sif", "the image"),
        ("input = data\noutput = link", "the input"),
        ("include : more\noutput = more", "workflow is read from"),
        ("output = $(Item)\nqueue from rows", "workflow is read from"),
        ("input = in.1\noutput = in.$(Process)\nqueue 2", "the input"),
        ("input = $(a)\noutput = $(b)\nqueue a, b from (\nx y\ny z\n)", "input of job 1 of this node"),
    ],
)
def test_refused(node, text, cause):
    for name, content in {"data": "", "more": "", "rows": "fine\nrows\n"}.items():
        node.write(name, content)
    (node.folder / "link").symlink_to("data")
    problem = node.refusal(text)
    assert cause in problem.message and "SECRET" not in problem.message
    assert problem.place.line


@pytest.mark.parametrize(
    "text",
    [
        f"{INPUTS} p/r, q/r\n{OUTPUTS} p/r, q/r\npreserve_relative_paths = true",
        f"{INPUTS} r, ./r, p/, q/, /bin/true\ninput = r",
        f"{INPUTS} state\n{OUTPUTS} state",
        f"{INPUTS} zip://a::https://a.example/all.zip, zip://b::https://a.example/all.zip",
        f'{INPUTS} p/state\n{REMAPS} "state = p/state"',
        f'{REMAPS} "a = /dev/null; b = /dev/null; c = out/; d = out/"',
        f'{OUTPUTS} a, b\n{REMAPS} "a = b; b = a"',
        f'output = log\nerror = log\n{REMAPS} "log = logs/log"',
        f'output = log\noutput_destination = s3://b/\n{REMAPS} "log = other"',
        "output = shared\nerror = shared\nlog = shared\nqueue 3",
        "input = /dev/null\noutput = /dev/null",
    ],
)
def test_allowed(node, text):
    assert node.jobs(text)


@pytest.mark.parametrize("inputs", ["p/d/r, q/d/r", "p/d/r, r", "p/d, q/d"])
def test_inputs_may_share_a_name_while_nothing_is_lost(node, inputs):
    for name, content in {"p/d/r": "1", "q/d/r": "1", "p/d/a": "2", "q/d/b": "3"}.items():
        node.write(name, content)
    (node.folder / "r").symlink_to("q/d/r")
    assert node.jobs(f"{INPUTS} {inputs}")
    node.write("q/d/r", "other")
    assert "both arrive" in node.refusal(f"{INPUTS} {inputs} ,").message


def test_the_submit_file_is_kept(node):
    node.write("j.sub", "executable = /bin/true\noutput = $(SUBMIT_FILE)\n")
    with pytest.raises(InvalidInput, match=r"j\.sub, which is a file that the workflow"):
        node.describe("j.sub")


def test_a_job_that_runs_in_place_clashes_only_where_a_backend_gives_it_a_sandbox(node):
    job = node.job(f"{INPUTS} p/r, q/r\nshould_transfer_files = IF_NEEDED")
    assert 'arrive as "r"' in next(sandbox_clashes(job)).message


def test_the_contents_of_folders_count_when_they_are_listed(node):
    node.write("p/r", "1")
    node.write("q/r", "2")
    assert 'arrive as "r"' in next(sandbox_clashes(node.job(f"{INPUTS} p/, q/"), list_folders=True)).message
