import pytest

from dagman import InvalidInput
from dagman.stand_ins.flags import Given, HelpShown, ToolFlag, read_flags

FLAGS = [
    ToolFlag("af", 2, "words", has_suffix=True),
    ToolFlag("format", 1, 2),
    ToolFlag("long", 1),
    ToolFlag("pool", 1, refusal="There is no pool."),
]


def read(line):
    return list(read_flags("condor_q", FLAGS, line.split()))


def test_flags_are_shortened_and_take_their_words():
    assert read("7 -af:j A B --lo -f %d -1 -") == [
        Given("", ("7",)),
        Given("af", ("A", "B"), "j"),
        Given("long"),
        Given("format", ("%d", "-1")),
        Given("", ("-",)),
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-xml", "no flag -xml"),
        ("-a", "no flag -a"),
        ("-long:new", "no flag -long:new"),
        ("-po x", "no flag -pool\n  There is no pool."),
        ("-format %d", "-format needs 2 values"),
    ],
)
def test_a_flag_that_is_not_built_is_refused_by_name(line, said):
    with pytest.raises(InvalidInput, match=said):
        read(line)


def test_help_lists_what_is_built(capsys):
    with pytest.raises(HelpShown):
        read("-help")
    assert capsys.readouterr().out.endswith("-af -format -long\n")
