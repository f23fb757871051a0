"""The manual says what the product does."""

import os
import re
import subprocess

import pytest

from tests.docs import reference, surface
from tests.examples import ROOT, run_shell

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")])
REFERENCE = ROOT / "docs" / "reference"


def test_every_command_that_it_shows_has_those_flags():
    known = surface.flags()
    shown = [
        (page.name, command, flag)
        for page in PAGES
        for command, rest in re.findall(
            r"(?:^|`|\$ )\s*((?:dag|stork) [a-z-]+)([^`\n|#\"]*)", page.read_text(), re.MULTILINE
        )
        for flag in ["--help", *re.findall(r"(?<= )--[a-z-]+", rest)]
    ]
    assert len(shown) > 100
    assert [each for each in shown if each[2] not in known.get(each[1], set()) | {"--help"}] == []


def test_its_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        prose = re.sub("`[^`\n]*`", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)


@pytest.mark.parametrize("command", ["dag", "dag status", "dag submit", "dag check", "stork", "stork copy"])
def test_help_has_a_short_flag(command):
    assert subprocess.check_output([*command.split(), "-h"], text=True).startswith(f"Usage: {command} [")


def test_a_flag_with_an_h_in_it_asks_for_no_help(tmp_path):
    (tmp_path / "d.dag").write_text("JOB a a.sub NOOP\n")
    assert "no errors" in run_shell("dag check -maxhold 1 -batch-name b d.dag", tmp_path)
    assert "would run" in run_shell("dag submit -n -notification never d.dag", tmp_path)


def test_the_command_reference_is_current():
    assert (REFERENCE / "commands.md").read_text().split() == reference.page().split(), "run: make docs"


def test_the_source_names_only_pages_that_exist():
    folders = ("dagman", "backends", "stork", "benchmarks", "examples", "tests")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme] == []


def test_nothing_that_was_promised_has_gone_and_all_of_the_surface_is_promised(tmp_path):
    promised = surface.promised()
    by_hand = surface.flags() | surface.settings()
    json_keys = surface.json_keys(tmp_path)
    today = by_hand | json_keys | surface.python_names()
    assert {name: gone for name, items in promised.items() if (gone := items - today.get(name, set()))} == {}
    assert promised.keys() == today.keys()
    assert {name: promised[name] for name in by_hand} == by_hand
    assert missing_from("json.md", json_keys) == []


def missing_from(page, names_by_place):
    text = (REFERENCE / page).read_text()
    # A name stands in backticks, or as a key or table in an example of dagman.toml.
    shown = {*re.findall(r"`(\w+)`", text), *re.findall(r"^\[*(\w+)(?: =|[].])", text, re.MULTILINE)}
    return [
        (place, name)
        for place, names in names_by_place.items()
        for name in names
        if name.rpartition(".")[2] not in shown
    ]


def test_every_setting_is_documented():
    assert missing_from("settings.md", surface.settings()) == []


@pytest.mark.parametrize(
    ("typed", "offered"), [("dag su", "submit"), ("dag submit --ba", "--backend"), ("stork co", "copy")]
)
def test_the_shell_is_offered_completions(typed, offered):
    program, *words = typed.split()
    asking = {
        f"_{program.upper()}_COMPLETE": "complete_bash",
        "COMP_WORDS": typed,
        "COMP_CWORD": str(len(words)),
    }
    assert subprocess.check_output([program], env=os.environ | asking, text=True).split() == [offered]


@pytest.mark.parametrize(("program", "first"), [("dag", "submit"), ("stork", "copy")])
def test_help_begins_with_the_few_commands_that_matter_and_cuts_no_line_short(program, first):
    said = subprocess.check_output([program, "--help"], text=True, env=os.environ | {"COLUMNS": "80"})
    opening = said.partition("Start here:\n")[2].partition("\n\n")[0].splitlines()
    assert opening[0].split()[0] == first
    assert len(opening) <= 5
    assert "Commands:" not in said, "each command belongs under a heading"
    assert not re.search(r"\w\.\.\.$", said, re.MULTILINE)
