import pytest


def rows(node, queue, shown="$(Item)"):
    return [job.arguments[1][1:] for job in node.jobs(f"n = 2\nshell = :{shown}\n{queue}")]


@pytest.mark.parametrize(
    ("queue", "expected"),
    [
        ("", [""]),
        ("queue $(n) * 2 - 1", ["", "", ""]),
        ("queue in a, b c", ["a", "b", "c"]),
        ("Queue 2 IN(a)", ["a", "a"]),
        ("queue in (a\n# note\nb, $(n)\n)", ["a", "b", "2"]),
        ("queue in [1::2] (a b c d)", ["b", "d"]),
        ("queue in [ : -1] a b", ["a"]),
        ("queue from (a b)", ["a b"]),
        ("queue from my rows.txt", ["a 1", "# b", "c"]),
        ("queue from [2] my rows.txt", ["c"]),
        ("queue from seq $(n) |", ["1", "2"]),
        ("queue matching data/* data/a", ["data/a", "data/b", "data/sub/"]),
        ("queue matching files [1:] data/*", ["data/b"]),
        ("queue matching dirs (\ndata/*\n)", ["data/sub/"]),
    ],
)
def test_items(node, queue, expected):
    node.write("my rows.txt", "\ufeffa 1\r\n\r\n# b\r\n c \r\n\r\n")
    for name in ("b", "a", ".hidden", "sub/c"):
        node.write(f"data/{name}", "")
    assert rows(node, queue) == expected
    assert node.warnings == []


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("1,2,3, 4", "1|2|3, 4"),
        ("1 \t2", "1|2|"),
        ("1,,3", "1||3"),
        ("1 , 2 ,3", "1|2|3"),
        ("1 a\x1f2,b\x1f3", "1 a|2,b|3"),
    ],
)
def test_fields(node, row, expected):
    assert rows(node, f"queue a, B c from (\n{row}\n)", "$(a)|$(b)|$(c)") == [expected]


def test_counters(node):
    assert rows(node, "queue 2 in [1:] (a b)", "$(Process)$(Step)$(Row)") == ["001", "111"]


def test_a_variable_can_be_a_command_or_attribute(node):
    jobs = node.jobs("queue request_memory, +Size from (\n1G 1\n2G 2\n)", after={"request_memory": "1"})
    assert [(job.resources.memory_mib, job.attributes["Size"]) for job in jobs] == [(1024, "1"), (2048, "2")]


@pytest.mark.parametrize("queue", ["queue 0", "queue in ()", "queue matching *.absent"])
def test_a_queue_of_nothing_makes_one_job_and_says_so(node, queue):
    assert rows(node, queue) == [""]
    assert "one runs" in node.warnings[0].message


@pytest.mark.parametrize(
    ("queue", "cause"),
    [
        ("queue -1", "not a number of jobs"),
        ("queue a b", "not a number of jobs"),
        ("queue in [::-1] (a)", "step"),
        ("queue in (a) b", "text follows"),
        ("queue in (a", "never closed"),
        ("queue from", "nothing follows"),
        ("queue from absent.txt", "absent.txt: No such file"),
    ],
)
def test_faults(node, queue, cause):
    problem = node.refusal(queue)
    assert (problem.place.line, cause in problem.message) == (2, True)


def test_a_comment_after_the_count_is_named_as_the_cause(node):
    assert "line of its own" in node.refusal("queue 5 # five jobs").hint


def test_the_list_is_read_for_each_node(node):
    for count in (1, 3):
        node.write("rows", "x\n" * count)
        assert len(node.jobs("queue from rows")) == count
