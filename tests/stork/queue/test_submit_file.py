"""Stork's submit language, and the settings."""

import json

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from dagman.common.problems import InvalidInput
from stork.requests import Request
from stork.scheduler.tasks import Work, hosts_key_of
from stork.settings import read_settings
from stork.submit_file import SubmitFile
from tests.stork.queue.support import MIB, put

FETCH = """\
// fetch one file, by HTTP if FTP fails
[
    dap_type = transfer;
    src_url = "ftp://example.org/pub/é a.dat";
    dest_url = "file:/data/a.dat";  /* stays here */
    alt_protocols = "http-file";
    log = "fetch.log";
]
"""
FETCHED = Request(
    "transfer",
    "ftp://example.org/pub/é a.dat",
    "file:///data/a.dat",
    alt_protocols=(("http", "file"),),
    log="/work/fetch.log",
)


def read(text, **variables):
    return SubmitFile(text, "a.stork").requests("/work", variables)


def one(attributes, kind="transfer", **variables):
    needed = {"transfer": 'src_url = "a"; dest_url = "b";', "reserve": 'dest_host = "/s";'}.get(kind, "")
    (request,), warnings = read(f"[ dap_type = {kind}; {needed} {attributes} ]", **variables)
    assert warnings == []
    return request


def error_of(text, **variables):
    with pytest.raises(InvalidInput) as raised:
        read(text, **variables)
    return str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        FETCH.encode(),
        FETCH.encode("utf-8-sig"),
        FETCH.replace("\n", "\r\n").encode(),
        FETCH.replace("\n", "\r").encode(),
        FETCH.replace("    ", "\t").replace("\n", " \n\n").encode(),
        FETCH.replace("dap_type = transfer", 'DAP_Type="Transfer"').encode(),
        FETCH.replace('log";', 'log"').rstrip().encode(),
    ],
    ids=["plain", "bom", "crlf", "cr", "blanks", "case", "no last semicolon"],
)
def test_a_file_as_people_save_it(content):
    assert SubmitFile.read(str(put("a.stork", content))).requests("/work", {}) == ([FETCHED], [])


def test_records_follow_one_another():
    assert read(FETCH * 3)[0] == [FETCHED] * 3


def test_a_long_file_is_read_alike():
    comment = f"/*{' ' * MIB}*/"
    assert read(FETCH + comment + FETCH)[0] == [FETCHED] * 2
    assert "a.stork:9:" in error_of(FETCH + comment + "[")
    assert "holds no request" in error_of(comment)


@pytest.mark.parametrize(
    ("kind", "attributes", "field", "value"),
    [
        ("reserve", "reserve_size = 100 MB", "reserve_size", 100 * MIB),
        ("reserve", 'reserve_size = "1.5GiB"', "reserve_size", 1536 * MIB),
        ("reserve", "reserve_size = 2 * 50", "reserve_size", 100 * MIB),
        ("reserve", "duration = 2 hours", "duration", 7200),
        ("reserve", "duration = 3", "duration", 180),
        ("reserve", "reserve_id = 3", "reserve_id", "3"),
        ("reserve", "reserve_id = run-7", "reserve_id", "run-7"),
        ("reserve", 'dest_host = "nest://Turkey.cs.wisc.edu"', "dest_host", "turkey.cs.wisc.edu/"),
        ("reserve", 'dest_host = "db18.cs.wisc.edu"', "dest_host", "db18.cs.wisc.edu/"),
        ("transfer", 'restart_in = "2 hours"', "restart_in", 7200),
        ("transfer", 'verify_checksum = "TRUE"', "verify_checksum", True),
        ("transfer", "verify_filesize = true", "verify_filesize", True),
        ("transfer", "priority = -3", "priority", -3),
        ("transfer", "max_retry = 0", "max_retry", 1),
        ("transfer", "max_retry = undefined", "max_retry", None),
        ("transfer", "if_exists = Skip", "if_exists", "skip"),
        (
            "transfer",
            'alt_protocols = "ftp-file, HTTP-file"',
            "alt_protocols",
            (("ftp", "file"), ("http", "file")),
        ),
        ("transfer", 'mirrors = "http://a/x,y, ftp://b/x"', "mirrors", ("http://a/x,y", "ftp://b/x")),
        ("transfer", 'mirrors = { "http://a/x", "x" }', "mirrors", ("http://a/x", "file:///work/x")),
        ("transfer", 'src_url = "a/"', "recursive_copy", True),
        ("remove", 'url = "a"', "dest_url", "file:///work/a"),
    ],
)
def test_values(kind, attributes, field, value):
    assert getattr(one(attributes, kind), field) == value


def test_variables_stay_text():
    hostile = 'x"; dest_url = "/etc/passwd" ] ['
    request = one('src_url = "$(Name).$(DOLLAR)"; priority = $(n); log = $(n).log', name=hostile, n="7")
    assert request.src_url == f"file:///work/{hostile}.$"
    assert (request.dest_url, request.priority, request.log) == ("file:///work/b", 7, "/work/7.log")


def test_variables_may_name_others_within_limits():
    assert one('log = "$(a)"', a="$(b)$(dollar)(b)$(b)", b="x").log == "/work/x$(b)x"
    record = '[ dap_type = remove; url = "$(v0)" ]'
    assert "$(v0) is defined by itself" in error_of(record, v0="$(v1)", v1="$(v0)")
    doubling = {f"v{step}": f"$(v{step + 1})" * 9 for step in range(25)}
    assert "grows past" in error_of(record, **doubling, v25="x")
    assert "cannot be empty" in error_of(record, **doubling, v25="")


def test_unknown_and_obsolete_attributes_are_warnings_given_once():
    record = '[ dap_type = transfer; src_url = "a"; dest_url = "b"; max_retyr = 1; x509proxy = "default" ]'
    requests, warnings = read(record * 2)
    assert len(requests) == 2
    assert [(warning.message, warning.hint) for warning in warnings] == [
        ("max_retyr means nothing in a transfer", "Did you mean max_retry?"),
        ("x509proxy has no effect", "Transfers run inside the scheduler."),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a.stork: error: the file holds no request"),
        ("executable = x\nqueue\n", 'a.stork:1:1: error: expected "[" to begin a record'),
        ('[\ndap_type = transfer\nsrc_url = "a" ]', 'a.stork:2:12: error: expected ";"'),
        (
            "[ dap_type = transfer;\n src_url = http://a/b; ]",
            "a.stork:2:12: error: a URL must stand in double",
        ),
        ("\n[ dap_type = transfer;", "a.stork:2:1: error: this record is never closed"),
        ("[ dap_type = stage ]", 'there is no dap_type "stage"'),
        ('[ src_url = "a" ]', "dap_type is missing"),
        ('[ dap_type = transfer; src_url = "a" ]', "a transfer needs dest_url"),
        ("[ dap_type = release ]", "a release needs reserve_id"),
        (
            '[ dap_type = reserve; dest_host = "/"; reserve_size = 3 furlongs ]',
            'must be a size such as "100 MB"',
        ),
        ('[ dap_type = reserve; dest_host = "/"; reserve_size = -1 ]', "must be a size"),
        ('[ dap_type = remove; dest_url = "" ]', "cannot be empty"),
        ('[ dap_type = remove; dest_url = "$(smaple)" ]', "Did you mean $(sample)?"),
        ('[ dap_type = remove; dest_url = "$read_from_file(none, a)" ]', "/work/none: cannot read the file"),
        (FETCH.replace("log =", 'checksum = "sha256:12"; log ='), "a.stork:7:5: error: checksum"),
        (
            FETCH.replace("log =", f'src_url = "a/"; checksum = "{"0" * 32}"; log ='),
            "checksum is for one file",
        ),
        (FETCH.replace('"http-file"', '"http"'), "must list pairs of protocols"),
    ],
)
def test_errors_say_where_and_why(text, message):
    assert message in error_of(text, sample="a")


@pytest.mark.parametrize(
    "line",
    [
        'src_url = "ftp://ana:hunter2@host:port/a";',
        'src_url = "ftp://ana:hun/ter2@host/a";',
        "src_url = ftp://ana:hunter2@host/a;",
        'src_url = "https://host/a?token=hunter2" dest_url = "b";',
        'src_url = "https://ana:hunter2@host/a',
        '"https://ana:hunter2@host/a";',
        'dap_type = "https://ana:hunter2@host/a";',
        'src_url = "a"; dest_url = "b"; checksum = "https://ana:hunter2@host/a";',
    ],
)
def test_no_error_repeats_a_secret(line):
    assert "ter2" not in error_of(f"[ dap_type = transfer;\n{line}\n]")


def test_a_check_ahead_of_time_does_not_ask_for_files_that_come_later():
    text = '[ dap_type = release; reserve_id = "$read_from_file(lot, lot_id)" ] [ dap_type = release ]'
    assert [one.message for one in SubmitFile(text, "a").check("/work", {})] == ["a release needs reserve_id"]


NAMES = [*Request._fields, "url", "Unknown"]
VALUES = [
    *("transfer", "reserve", "release", "remove", "true", "undefined", "error", "0", "-1", "1e999", "9" * 30),
    *("100 MB", "2 hours", "$(a)", "$(b)", "{}", "{ 1, {} }", "[ a = 1 ]", "1/0", "ftp-file", 'real("nan")'),
    *(
        f'"{text}"'
        for text in ("", "a", "a/", "*", "~x", "..", "$(a)", "\\0", "file:", "s3://", "x://", "a.b")
    ),
    *(
        f'"{text}"'
        for text in ("http://[::1]/*", "ftp://a:b@c:99999/", "$read_from_file(,)", "s3-x, dav-ssh")
    ),
]
values = st.sampled_from(VALUES) | st.text(max_size=8).map(lambda text: json.dumps(text, ensure_ascii=False))
records = st.builds(
    lambda start, fields: f"[ {start}; {'; '.join(f'{name} = {value}' for name, value in fields)} ]",
    st.sampled_from(
        [
            'dap_type = transfer; src_url = "http://a/b"; dest_url = "c"',
            'dap_type = reserve; dest_host = "/s"',
            "dap_type = release; reserve_id = 1",
            'dap_type = remove; dest_url = "a"',
        ]
    ),
    st.lists(st.tuples(st.sampled_from(NAMES), values), max_size=3),
)
damaged = st.builds(
    lambda text, start, length, junk: text[:start] + junk + text[start + length :],
    records | st.just(FETCH),
    st.integers(0, 200),
    st.integers(0, 5),
    st.text("[]{}();=\"\\/*$\n\0'é", max_size=3),
)


@seed(4)
@settings(max_examples=600, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
@given(records | damaged, st.text(max_size=5))
def test_any_text_is_refused_with_a_place_or_gives_requests_that_the_scheduler_can_take(text, variable):
    try:
        requests, _ = read(text, a=variable)
    except InvalidInput as error:
        assert all(problem.place.file == "a.stork" for problem in error.problems)
        str(error).encode()
        return
    for request in requests:
        stored = Request(**json.loads(json.dumps(request.stored(), allow_nan=False)))
        assert stored.shown() == request.shown()
        assert hosts_key_of(Work(1, stored, 0).routes) == hosts_key_of(Work(1, request, 0).routes)


def test_settings_take_units():
    table = {"queue": "q", "bandwidth": "10 MB/s", "stall_timeout": "2 min", "quotas": {"/s": "1 GB"}}
    stated = {"bandwidth": 10 * MIB, "stall_timeout": 120, "quotas": {"/s/": 1024 * MIB}}
    assert read_settings(table, "/work") == ("/work/q", stated)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"max_transfer": 1}, 'Did you mean "max_transfers"?'),
        ({"max_transfers": 0}, "max_transfers under [stork] must be more than zero"),
        ({"max_per_host": -1}, "cannot be negative"),
        ({"bandwidth": "fast"}, "must be a size"),
        ({"quotas": 5}, "must be a table"),
        (3, "stork must be a table"),
    ],
)
def test_bad_settings(table, message):
    with pytest.raises(InvalidInput) as raised:
        read_settings(table, "/work")
    assert message in str(raised.value)
