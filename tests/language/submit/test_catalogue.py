import re
from pathlib import Path

from dagman.language.submit.catalogue import ALIASES, COMMANDS, Treatment
from dagman.language.submit.parts.draft import Draft

PAGE = (Path(__file__).parents[3] / "docs" / "reference" / "submit-files.md").read_text()


def test_the_manual_gives_the_treatment_of_every_command_that_a_user_would_notice():
    openings = {
        Treatment.RUN: r"- \*\*|\| `dag_",
        Treatment.NO_EFFECT: "These have no effect",
        Treatment.ONLY_HTCONDOR: "These fail their node",
    }
    for treatment, opening in openings.items():
        lines = re.findall(rf"^(?:{opening}).*", PAGE, re.M)
        listed = {name for line in lines for name in re.findall("`(.*?)`", line)} - {"*", "true"}
        assert listed == {name for name, treated in COMMANDS.items() if treated is treatment}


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
