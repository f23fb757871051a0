"""`queue ... from`, given tables as spreadsheets and R save them."""

import pytest

SHOWN = "shell = <$(name)|$(size)>\n"


def values(node, table, queue="queue from TABLE t.csv", shown=SHOWN):
    node.write("t.csv", table)
    return "".join(job.arguments[1] for job in node.jobs(shown + queue))


def refusal(node, table, queue="queue from TABLE t.csv", shown=SHOWN):
    node.write("t.csv", table)
    problem = node.refusal(shown + queue)
    assert problem.place.file.endswith("t.csv")
    return problem.place.line, problem.message


TABLES = [
    "name,size\nash tree,10\noak,2\n",
    "\ufeffName,SIZE\r\nash tree,10\r\noak,2",
    "name,size\rash tree,10\roak,2\r",
    'name, size\n"ash tree", "10"\n oak , 2\n',
    '"name","size"\n"ash tree",10\n"oak",2\n',
    '"","name","size"\n"1","ash tree",10\n"2","oak",2\n',
    ",name,size\n0,ash tree,10\n1,oak,2\n",
    '"name","size"\n"1","ash tree",10\n"2","oak",2\n',
    '"name" "size"\n"1" "ash tree" 10\n"2" "oak" 2\n',
    '"name"\t"size"\n"a"\t"ash tree"\t10\n"b"\t"oak"\t2\n',
    '"";"name";"size"\n"1";"ash tree";10\n"2";"oak";2\n',
    "name;size\nash tree;10\noak;2\n",
    "sep=;\nname;size\nash tree;10\noak;2\n",
    "name\tsize\nash tree\t10\noak\t2\n",
    "name|size\nash tree|10\noak|2\n",
    "name;size (GB, raw)\nash tree;10\noak;2\n",
    "# name,size [GB]\nash tree,10\noak,2\n",
    "Trees by size\n\nname,size\nash tree,10\noak,2\n",
    "Trees,\nin May, 2024\n,\nname,size\nash tree,10\noak,2\n",
    "name,size,,\n\nash tree,10,,\n,,,\noak,2,,\n,,,\n",
    "name,size\nash tree,10,\noak,2,\n",
    "name,size\r\nash tree,10\r\noak,2\r\n\x1a",
    "name | size\n-----+-----\nash tree | 10\noak | 2\n",
    "| name | size |\n|---|--:|\n| ash tree | 10 |\n| oak | 2 |\n",
]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("names", ["", "name, size"])
def test_a_table_gives_its_values(node, table, names):
    assert values(node, table, f"queue {names} from TABLE t.csv") == "<ash tree|10><oak|2>"
    assert node.warnings == []


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('name,size\n"ash, ""old""",10\n', '<ash, "old"|10>'),
        ('name,size\n"two\n\nlines",10\n', "<two\n\nlines|10>"),
        ("name;size\nash;1,5\n", "<ash|1,5>"),
        ("name\tnote\tsize\nash\t\t10\n", "<ash|10>"),
        ("read length,name,x,x,size\n150,C:\\,1,2,10\n", "<C:\\|10>"),
        ("name,size\nash,tall, grey\n", "<ash|tall, grey>"),
        ("name size\nash  10\n", "<ash|10>"),
    ],
)
def test_awkward_values(node, table, expected):
    assert values(node, table) == expected


@pytest.mark.parametrize("macro", ["read_length", "read_length_bp"])
@pytest.mark.parametrize("table", ["Read length (bp),x\n150,1\n", "Read length (bp)\n150\n"])
def test_a_title_with_blanks_has_a_name(node, macro, table):
    assert values(node, table, shown=f"shell = $({macro})\n") == "150"


def test_names_on_the_queue_line_stand_for_the_columns(node):
    assert values(node, "Trees\ntree;height\nash;10\n", "queue name, size from TABLE t.csv") == "<ash|10>"


@pytest.mark.parametrize(
    ("table", "line", "cause"),
    [
        ("", 0, "empty"),
        ("name\nash\n", 1, 'no column "size"'),
        ("name,size\n,(GB)\nash,1\n", 2, "units"),
        ("name,size\nash,1\nTotal,1\n", 3, "totals"),
        ("name,size\n", 1, "no rows"),
        ("name,size\nash,1\n# the rest\noak,2\n", 3, "a note"),
        ("name,size\nash,1\n\nSource: the lab\n", 4, "a note"),
        ("name,size\nash,1\n,\nSource: the lab,\nMay,\n", 4, "a note"),
        ("name,size\nash,1\n".encode("utf-16"), 1, "UTF-16"),
        ("ash,10\noak,2\n", 1, 'no column "name"'),
        ("name,sizes\nash,10\n", 1, 'no column "size"'),
        ("name,file size\nash,10\n", 1, 'no column "size"'),
        ("name,size,Name\nash,10,oak\n", 1, '2 columns are named "name"'),
        ("name,size (GB),size (MB)\nash,1,1000\n", 1, '2 columns are named "size"'),
        ("name,size,request_memory (GB)\nash,1,2\n", 1, "request_memory"),
        ("name,size\noak,2\nSmith, John,10\n", 3, "3 fields"),
        ("name,size\n1,ash,10\n2,oak,2\n", 2, "3 fields"),
        ("name;size\n\nash;1\noak\n", 4, "1 field,"),
        ("name,size\nash;1\noak;2\n", 1, "no row has so many"),
        ('name,size\nash,1\n"oak,2\nelm,3\n', 3, "never closed"),
        ("name,size\nash,1\nname,size\n", 3, "repeats the header"),
    ],
)
def test_an_ambiguous_table_is_refused(node, table, line, cause):
    found = refusal(node, table)
    assert (found[0], cause in found[1]) == (line, True), found


@pytest.mark.parametrize("table", ["ash,10\noak,2\n", "s1,tall\ns2,low\n"])
def test_names_on_the_queue_line_do_not_make_the_first_job_a_header(node, table):
    assert refusal(node, table, "queue name, size from TABLE t.csv")[0] == 1


def test_one_column_from_r_loses_its_row_names(node):
    assert values(node, '"x"\n"1" "ash tree"\n"2" "oak"\n', shown="shell = <$(x)>\n") == "<ash tree><oak>"


def test_names_in_another_order_than_the_header_are_refused(node):
    assert "order" in refusal(node, "name,size\nash,1\n", "queue size, name from TABLE t.csv")[1]


def test_a_short_row_of_a_typed_table_is_named(node):
    assert values(node, "name,size\nash,1\noak\n") == "<ash|1><oak|>"
    assert [warning.place.line for warning in node.warnings] == [3]


def test_the_ways_out_that_the_messages_name(node):
    table = "name\n-\nash\nTotal\n"
    assert values(node, table, "queue from TABLE [1:-1] t.csv", "shell = $(name)$(size:)\n") == "ash"


def test_a_bad_value_names_its_row(node):
    node.write("t.csv", "name,request_memory\nash,1G\noak,12 gigs\n")
    assert node.refusal("queue from TABLE t.csv").message.endswith("t.csv:3")


@pytest.mark.parametrize(
    ("file", "table", "line"),
    [
        ("t.txt", "name,size\nash,1\n", 1),
        ("t.txt", '"","name","size"\n"1","ash",1\n', 1),
        ("t.txt", "oak,2\nash tree,10\n", 2),
        ("t.txt", "oak;2\nash;10\n", 1),
        ("t.txt", "oak\t2\nash tree\t10\n", 2),
        ("t.txt", 'oak,2\n"ash, old",10\n', 2),
        ("t.txt", '"ash tree" 10\n', 1),
        ("t.csv", '"ash",10\n', 1),
        ("t.csv", "ash tree,10,x\n", 1),
        ("t.csv", "Trees\nash,10\n", 1),
        ("t.csv", "ash,10,\n", 1),
        ("t.csv", '"ash\ntree",10\n', 1),
    ],
)
def test_a_table_that_plain_lines_would_misread_is_refused(node, file, table, line):
    node.write(file, table)
    problem = node.refusal(f"{SHOWN}queue name, size from {file}")
    assert (problem.place.line, "TABLE" in problem.hint) == (line, True)


@pytest.mark.parametrize(
    ("lines", "queue", "expected"),
    [
        ("name,size\nash,1\n,\n", "[1:] t.txt", "<ash|1>"),
        ('ash,"-x 1"\n', "t.txt", '<ash|"-x 1">'),
        ("ash, -x 1,2\noak\t3\n", "t.txt", "<ash|-x 1,2><oak|3>"),
        ("a 1.fq, 2.fq\nb 3.fq, 4.fq\n", "t.txt", "<a|1.fq, 2.fq><b|3.fq, 4.fq>"),
        ("a x=1;y=2\n", "t.txt", "<a|x=1;y=2>"),
        ("name size --all\n", "t.txt", "<name|size --all>"),
        ("ash cd x; ls\n", "t.txt", "<ash|cd x; ls>"),
    ],
)
def test_plain_lines_keep_their_meaning(node, lines, queue, expected):
    node.write("t.txt", lines)
    assert values(node, "", f"queue name, size from {queue}") == expected
