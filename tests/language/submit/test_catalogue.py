import re
from pathlib import Path

from dagman.language.submit import limits
from dagman.language.submit.catalogue import ALIASES, COMMANDS, Treatment
from dagman.language.submit.parts.draft import Draft

PAGE = (Path(__file__).parents[3] / "docs" / "submit-files.md").read_text()


def test_the_manual_gives_every_command_its_treatment():
    treatments = "|".join(treatment.value for treatment in Treatment)
    rows = re.findall(rf"^\| [^|]+ \| ({treatments}) \| (.*) \|$", PAGE, re.M)
    listed = [
        (name, Treatment(treatment)) for treatment, cell in rows for name in re.findall("`(.*?)`", cell)
    ]
    assert sorted(listed, key=str) == sorted(COMMANDS.items(), key=str)


def test_the_manual_states_every_limit():
    section = PAGE.partition("## Limits")[2]
    for name in filter(str.isupper, vars(limits)):
        assert re.search(rf"(?<![\d,]){getattr(limits, name):,}(?![\d,])", section), name


def test_every_command_that_is_said_to_run_is_read(node, monkeypatch):
    asked = set()

    def spying(original):
        def spy(draft, command, *rest):
            asked.add(command)
            return original(draft, command, *rest)

        return spy

    monkeypatch.setattr(Draft, "read", spying(Draft.read))
    monkeypatch.setattr(Draft, "text", spying(Draft.text))
    node.job("container_image = a\ndeferral_time = 1\nretry_request_memory_max = 200\nrequest_gpus = 1")
    node.job("\n".join(f"{name} = 1" for name in ALIASES if name.startswith("cron_")))
    assert asked == {command for command, _ in ALIASES.values()}
