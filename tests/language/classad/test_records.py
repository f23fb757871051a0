import pytest

from dagman.language.classad import ClassAdSyntaxError, evaluate, parse_records

TEXT = """// two jobs
[ dap_type = transfer; Src_URL = "ftp://example.org/a;]" /* here */ ; sizes = {1, [a = 2; b = 3]} ]
[
  reserve_size = 100 MB; // unquoted
  duration = 2 hours;
]"""


@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n").replace(" = ", "\t=\t", 2)])
def test_records_keep_the_source_of_each_value(text):
    first, second = parse_records(text)
    assert [*first.fields] == ["dap_type", "src_url", "sizes"]
    source = first.fields["src_url"]
    assert evaluate(source.expr) == "ftp://example.org/a;]"
    assert text[source.offset :].startswith("Src_URL")
    assert text[second.offset] == "["
    assert [(field.text, field.expr) for field in second.fields.values()] == [
        ("100 MB", None),
        ("2 hours", None),
    ]


@pytest.mark.parametrize(
    ("text", "message", "offset"),
    [
        ("a = 1", "to begin a record", 0),
        ("[a = 1;] [b = 2", "never closed", 9),
        ("[a = 1\n b = 2]", 'expected ";"', 5),
        ("[a = ;]", "expected a value", 5),
        ("[a 1]", 'expected "="', 3),
        ("[a = (1]", 'expected ")"', 7),
        ("[url = http://host/a;\n]", "double quotes", 7),
    ],
)
def test_a_fault_is_named_and_placed(text, message, offset):
    with pytest.raises(ClassAdSyntaxError) as caught:
        list(parse_records(text))
    assert message in caught.value.message
    assert caught.value.offset == offset
