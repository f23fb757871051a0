import random
import time

import pytest

DEFINITIONS = """
n = 7
half = $(n)/2.0
empty =
word = workflow
quoted = "a b"
colours = red, light green ,blue
path = /a/b/c/d.tar.gz
size7 = large
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$(N) $(nothing)|$(nothing:d)|$(empty:d)|$(n:d)", "7 |d|d|7"),
        ("$(size$(n)) $(u:$(v:$(n))) $(n:$INT(word))", "large 7 7"),
        ("$(date +%s) $(u:a-b) $(u:$(n)-b) $FOO(n) $(n", "$(date +%s) $(u:a-b) $(u:7-b) $FOO(n) $(n"),
        ("$(DOLLAR)(n) $n $$(n) $$([$(n) + 1]) $$$(n)", "$(n) $n $$(n) $$([7 + 1]) $$7"),
        ("$(Cluster).$(Process) $(JobId) $(JOB) $(SUBMIT_FILE)", "7.0 7.0 A j.sub"),
        ("$ENV(HOME) $ENV(home) $ENV(NO:d) <$ENV(NO:)>", "/home/ana UNDEFINED d <>"),
        ("$INT(half) $INT(n,%03d) $INT(-1,%x) $INT(n,%ld%%) $INT(max({1,$(n)}) * 2)", "3 007 ffffffff 7% 14"),
        ("$REAL(n) $REAL(half) $REAL(half,%.2f) $REAL(n,%g) $REAL(1e30)", "7 3.5 3.50 7.0 1E+30"),
        ("$STRING(quoted) $STRING(word) $STRING(quoted,%5s)", "a b workflow   a b"),
        ("$EVAL(n) $EVAL(quoted) $EVAL(word) $EVAL(1 < 2)", "7 a b undefined true"),
        ("$SUBSTR(word,4) $SUBSTR(word,-3,1) $SUBSTR(word,0,-4) <$SUBSTR(u,1)>", "flow l work <>"),
        ("$CHOICE(1,colours) $CHOICE($(Process),x,y)", "light green x"),
        ("$Fp(path) $Fdd(path) $Fdb(path) $Fn(path) $Fxb(path)", "/a/b/c/ b/c/ c d.tar gz"),
        ("$Fqnx(path) $Fqa(quoted) $Fw(path)", "\"d.tar.gz\" 'a b' \\a\\b\\c\\d.tar.gz"),
        ("$DIRNAME(path) $BASENAME(path) $BASENAME(path,.tar.gz)", "/a/b/c/ d.tar.gz d"),
    ],
)
def test_expansion(node, text, expected):
    assert node.expanded(text, DEFINITIONS) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("$INT(word)", "$INT(): the value is not a number"),
        ("$INT(n,%s)", "not a format"),
        ("$INT(n,%999999999d)", "not a format"),
        ("$REAL(1/0)", "not a number"),
        ("$EVAL(1 +)", "cannot read the expression"),
        ("$CHOICE(3,colours)", "no choice of that number"),
        ("$SUBSTR(word)", "wrong number of arguments"),
        ("$RANDOM_INTEGER(5,1)", "not a range"),
    ],
)
def test_a_bad_call_is_reported_on_the_line_that_makes_it(node, text, cause):
    problem = node.refusal(f"inner = {text}\narguments = $(inner)\n{DEFINITIONS}")
    assert cause in problem.message
    assert problem.place.line == 2


def test_each_layer_extends_the_one_below(node):
    text = "list = $(list) file\nlist = first $(LIST)"
    context = {"before": {"list": "$(list:none) before"}, "after": {"list": "$(list) after"}}
    assert node.expanded("$(list)", text, **context) == "first none before file after"


def test_a_list_can_be_extended_thousands_of_times(node):
    lines = "".join(f"transfer_input_files = $(transfer_input_files), f{n}\n" for n in range(2000))
    assert node.job(lines).transfer.inputs == tuple(f"f{n}" for n in range(2000))


def test_the_date_is_that_of_submission(node):
    earliest = int(time.time())
    stamp, date = node.expanded("$(SUBMIT_TIME) $(YEAR)-$(MONTH)-$(DAY)").split()
    assert earliest <= int(stamp) <= time.time()
    assert date == time.strftime("%Y-%m-%d", time.localtime(int(stamp)))


def test_random_values_differ_by_job_and_come_back_after_a_crash(node):
    text = "draw = $RANDOM_INTEGER(1,1000000000)\narguments = $(draw) $(draw)\nqueue 20"

    def draws(**context):
        return [word for job in node.jobs(text, **context) for word in job.arguments]

    assert len({*draws(), *draws(cluster=8), *draws(seed="other")}) == 120
    assert draws() == draws()
    job = node.jobs(text)[5]
    assert tuple(job.commands["arguments"].split()) == job.arguments


def test_a_call_of_random_is_not_shared_between_jobs(node):
    jobs = node.jobs("draw = random(1000000000)\narguments = $INT(draw)\nqueue 20")
    assert len({job.arguments for job in jobs}) > 1


def test_generated_macros_expand_as_in_htcondor(node):
    htcondor2 = pytest.importorskip("htcondor2")
    chance = random.Random(3)
    names = ["n", "half", "empty", "word", "path", "WORD", "absent", "relative", "hidden"]
    definitions = f"{DEFINITIONS}relative = x/y.z\nhidden = top/.rc\n"

    def piece(depth):
        name = chance.choice(names)
        letters = "".join(chance.sample("pdnxbq", chance.randint(0, 3)))
        return chance.choice(
            [
                chance.choice(["a", " ", ",", "-", "/", "=", "x.y"]),
                f"$({name})",
                f"$({name}:{piece(depth - 1) if depth else 'd'})",
                f"$F{letters}({chance.choice(['path', 'relative'])})" if depth else "f",
                f"$SUBSTR({name},{chance.randint(-9, 9)},{chance.randint(-9, 9)})",
                f"$INT(n,%0{chance.randint(1, 5)}d)",
            ]
        )

    for _ in range(300):
        text = "<" + "".join(piece(1) for _ in range(3)) + ">"
        expected = htcondor2.Submit(f"{definitions}probe = {text}").expand("probe")
        assert node.expanded(text, definitions) == expected, text
