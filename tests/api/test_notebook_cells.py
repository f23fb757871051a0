"""A cell that runs again replaces its nodes. These talk to a real kernel, as a notebook's front end does."""

import re
from pathlib import Path

import pytest

from tests.api.kernels import kernel_manager

pytestmark = pytest.mark.xdist_group("kernel")  # so that they share one

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"
NAMES = "print(*sorted(node.name for node in wf))"


@pytest.fixture(scope="module")
def client():
    with kernel_manager() as kernel:
        kernel.start_kernel()
        client = kernel.client()
        client.start_channels()
        client.wait_for_ready(timeout=200)
        yield client
        client.stop_channels()


@pytest.fixture(params=["with ids", "without ids"])
def cell(request, client, tmp_path):
    """Run a text as the cell with this id, and return the last line that it printed."""

    def run(text, cell_id="other"):
        metadata = {"cellId": cell_id} if request.param == "with ids" else {}
        message = client.session.msg("execute_request", {"code": text, "silent": False}, metadata=metadata)
        client.shell_channel.send(message)
        printed = ""
        while True:
            reply = client.get_iopub_msg(timeout=300)
            if reply["parent_header"].get("msg_id") == message["header"]["msg_id"]:
                assert reply["msg_type"] != "error", "\n".join(reply["content"]["traceback"])
                if reply["content"].get("name") == "stdout":
                    printed += reply["content"]["text"]
                if reply["content"].get("execution_state") == "idle":
                    return printed.strip().rpartition("\n")[2]

    run(f"%reset -f\nimport os\nos.chdir({str(tmp_path)!r})")
    run("from dagman import Workflow\nwf = Workflow('w')", "start")
    return run


def test_the_same_cell_again_adds_no_twins(cell):
    cell("part = Workflow('part')\ninner = part.shell('true')", "part")
    text = "a = wf.shell('true')\nb = wf.shell('true', name='b')\nwf.splice(part)\nwf.edge(a, inner)"
    for _ in range(3):
        cell(text, "nodes")
    assert cell(NAMES) == "b part.true true"
    assert cell("print(list(wf.to_networkx().edges))") == "[('true', 'part.true')]"


def test_nodes_of_later_cells_follow_the_new_ones_and_an_old_run_keeps_its_own(cell):
    text = "def f(x):\n    return x * {}\nmapped = wf.map(f, {})"
    cell(text.format(2, "[1, 2]"), "map")
    cell("total = wf.python(sum, mapped)\nother = wf.shell('echo hi')", "total")
    cell("old, first = mapped, wf.run(quiet=True)")
    cell(text.format(10, "[2, 3]"), "map")
    assert cell(NAMES) == "echo_hi f_2 f_3 map_f sum_map_f"
    assert cell("run = wf.run(quiet=True)\nprint(run[total], run.attempts(other))") == "50 0"
    assert cell("print(first[old], first[total])") == "[2, 4] 6"
    assert cell("print('f_1' in first._repr_svg_())") == "True"


def test_a_parent_stays_until_the_cell_that_uses_it_has_run_again(cell):
    text = "wf.shell('true')\nbase = wf.python(abs, {})"
    child = "shown = wf.python(str, base, name='shown')"
    cell(text.format(1), "base"), cell(child, "child"), cell(text.format(2), "base")
    assert cell(NAMES) == "abs_1 abs_2 shown true"
    cell(child, "child")
    assert cell(NAMES) == "abs_2 shown true"


def test_a_pasted_copy_of_a_cell_is_another_cell(cell):
    cell("a = wf.map( abs , [ 1 ] )", "a"), cell("b = wf.map( abs , [ 2 ] )", "b")
    assert cell("print(len(wf), a in wf, b in wf)") == "4 True True"


def test_a_name_from_another_cell_replaces_that_node_alone(cell):
    cell("wf.shell('true')\nwf.python(int, name='x')", "a"), cell("new = wf.shell('false', name='x')", "b")
    assert cell("print(len(wf), wf['x'] is new)") == "2 True"


@pytest.mark.parametrize(
    ("cell", "example", "edit", "before", "after"),
    [
        ("without ids", "sweep", ("[20, 35, 50]", "[20, 30, 35]"), "at 35 degrees", "at 35 degrees"),
        (
            "with ids",
            "pieces",
            ("LINES = 1000", "LINES = 1400"),
            "1000 lines in 3 pieces",
            "1400 lines in 4 pieces",
        ),
    ],
    indirect=["cell"],
)
def test_examples_with_a_cell_edited_and_run_again(cell, example, edit, before, after):
    cells = re.split(r"^# %%.*\n", (EXAMPLES / f"{example}.py").read_text(), flags=re.MULTILINE)
    assert before in [cell(text, str(number)) for number, text in enumerate(cells)][-1]
    size, edited = (
        cell("print(len(wf))"),
        next(number for number, text in enumerate(cells) if edit[0] in text),
    )
    cell(cells[edited].replace(*edit), str(edited))
    assert after in cell(cells[-1], "last")
    assert cell("print(len(wf))") == size
    started = {"sweep": "Submitted.*throw_", "pieces": "Submitted.*count_words_"}[example]
    journal = Path(f"{example}.dag.run/journal").read_text()
    assert len(re.findall(started, journal)) == {"sweep": 6 + 2, "pieces": 3 + 2}[example]
