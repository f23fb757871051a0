"""The manual says what the product does."""

import os
import re
import subprocess

import pytest

from tests.docs import reference, surface
from tests.examples import ROOT, run_shell

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/README.md")])


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md", "docs/from-htcondor.md", "docs/data.md"])
def test_its_commands_run_and_print_what_it_shows(name, tmp_path):
    said = None
    for language, text in blocks(ROOT / name):
        if language == "sh":
            said = run_shell(text, tmp_path)
        elif language == "python":
            (tmp_path / "flow.py").write_text(text)
            said = run_shell("python flow.py", tmp_path)
        elif language == "text":
            assert text in said
    assert said


def test_every_command_that_it_shows_has_those_flags():
    known = surface.flags()
    shown = [
        (page.name, command, flag)
        for page in PAGES
        for command, rest in re.findall(
            r"(?:^|`|\$ )\s*((?:dag|stork) [a-z]+)([^`\n|#\"]*)", page.read_text(), re.MULTILINE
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


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text().split() == reference.page().split(), "run: make docs"


def test_nothing_on_the_public_surface_has_gone_and_all_of_it_is_listed(tmp_path):
    rows = re.findall(r"^\| `(.*?)` \| (.*)\|$", (ROOT / "docs/public-surface.md").read_text(), re.MULTILINE)
    listed = {name: set(re.findall("`(.*?)`", items)) for name, items in rows}
    by_hand = surface.flags() | surface.settings()
    today = by_hand | surface.json_keys(tmp_path) | surface.python_names()
    assert {name: gone for name, items in listed.items() if (gone := items - today.get(name, set()))} == {}
    assert listed.keys() == today.keys()
    assert {name: listed[name] for name in by_hand} == by_hand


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
