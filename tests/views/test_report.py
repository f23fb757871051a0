"""`dag report`: its figures, its trace, and the page in a real browser."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from tests.views.browser import chromium, chromium_path
from tests.views.recorded import Fate, chain, record_run, survey

HOSTILE = '</script><img/src=x/onerror=alert(1)>"&amp;'


def test_the_figures(project):
    text = "".join(f"JOB {name} j.sub\n" for name in ("a_1", "a_2", "a_3", "side", "end"))
    text += "DATA get t.stork\nPARENT get CHILD a_1 a_2 a_3\nPARENT a_1 a_2 a_3 side CHILD end\n"
    text += "CATEGORY a_1 heavy\nCATEGORY a_2 heavy\nCATEGORY a_3 heavy\nMAXJOBS heavy 2\n"
    fates = {"get": Fate(moved=6000), "side": Fate(10, asked_mib=100, used_mib=200, cpu_share=3.1)}
    record_run(project.folder, text, lambda name, _: fates.get(name, Fate(asked_mib=8192, used_mib=1000)))
    report = project.data("report")
    assert report["critical_path"] == ["get", "a_3", "end"]
    cpus, heavy = report["throttles"]
    assert (cpus["peak"], set(cpus["limit"]), set(heavy["limit"])) == (2, {4}, {2})
    assert heavy["in_use"] == [0] * 60 + [2] * 60 + [1] * 60 + [0] * 60
    assert report["transfers"]["bytes_per_second"] == [100] * 60 + [0] * 180
    suggested = {
        each["nodes"]: (each["suggested_cpus"], each["suggested_memory_mib"]) for each in report["resources"]
    }
    assert suggested == {"a_*": (1, 1280), "end": (1, 1280), "side": (3, 256)}


def test_the_trace_has_each_start_once_and_no_overlap_in_a_thread(project):
    survey(project.folder, 30)
    events = json.loads(Path(project.view("report", "--trace").strip()).read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == {
        "critical path",
        "node07",
        "stork",
    }
    jobs = sorted(
        (each["pid"], each["tid"], each["ts"], each["dur"]) for each in events if each.get("cat") == "job"
    )
    assert len(jobs) == sum(row["starts"] for row in project.data("report")["usage"])
    assert all(a[:2] != b[:2] or a[2] + a[3] <= b[2] for a, b in pairwise(jobs))


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not chromium_path():
        pytest.skip("Chromium is not installed")
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(project, browser):
    """Fails the test on any message in the console, any dialog, and any request but for the page itself."""
    noise, pages = [], []

    def open_report(**options):
        url = (project.folder / project.view("report").strip()).as_uri()
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(90_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: noise.append(str(what)))
        page.on("request", lambda request: request.url.partition("#")[0] == url or noise.append(request.url))
        page.goto(url)
        page.wait_for_selector(".nodes tbody tr")
        return page

    yield open_report
    for page in pages:
        page.close()
    assert noise == []


def first_column(page):
    return page.locator(".nodes td:first-child").all_text_contents()


in_one_browser = pytest.mark.xdist_group("browser")


@in_one_browser
def test_a_box_opens_and_the_table_searches_filters_and_sorts(project, open_report):
    survey(project.folder, 332)
    page = open_report()
    assert page.locator("#attention h3").all_text_contents() == [
        "✕ 11 failed exit 1",
        "✕ 3 failed killed by SIGSEGV",
    ]
    page.click(".box:has-text('align_*')")
    assert page.locator("#opened a.failed").count() == 11
    page.click("#opened a:has-text('align_17')")
    assert first_column(page)[0] == "align_17"
    page.fill("#nodes input", "sigsegv")
    assert first_column(page) == ["call_50", "call_163", "call_276"]
    page.fill("#nodes input", "")
    page.select_option("#nodes select", "blocked")
    assert page.text_content("#nodes output") == "13 of 1,000"
    page.select_option("#nodes select", "")
    page.click("th:has-text('Took')")
    longest = max(project.data("report")["nodes"], key=lambda node: node["seconds"] or 0)
    assert first_column(page)[0] == longest["node"]
    page.click("#more")
    assert len(first_column(page)) == 100


@in_one_browser
def test_a_narrow_dark_screen(project, open_report):
    survey(project.folder, 2)
    page = open_report(viewport={"width": 360, "height": 700}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 25)"


@in_one_browser
def test_names_and_output_stay_text(project, open_report):
    text = f"JOB {HOSTILE} j.sub\nCATEGORY {HOSTILE} {HOSTILE}\n"
    record_run(project.folder, text, lambda *_: Fate(code=1, stderr=HOSTILE))
    page = open_report()
    page.click(".box")
    assert page.locator("img").count() == 0
    assert first_column(page) == page.locator("pre").all_text_contents() == [HOSTILE]


@in_one_browser
def test_a_live_run_with_scripts_and_a_sub_dag(project, open_report):
    project.write("inner.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.dag("A", "SUBDAG EXTERNAL S inner.dag", "SCRIPT PRE A /bin/true")
    project.start()
    project.await_running("A", "X")
    project.await_published()
    page = open_report()
    page.click(".box:has-text('sub-DAG')")
    assert page.locator("#opened a").all_text_contents() == ["▸ S", "▸ S/X", "○ S/Y"]


def test_a_node_adds_few_bytes_to_the_page(project):
    record_run(project.folder, chain(2000), lambda name, _: Fate(int(name[5:]) * 7919 % 1009 / 7))
    assert Path(project.view("report").strip()).stat().st_size < 50_000 + 2000 * 20
