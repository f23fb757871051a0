"""Edits for single jobs of a cluster, as condor_qedit makes them. Among a node's, they are named PROCESS:COMMAND."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dagman.common.problems import Place
from dagman.job import Job
from dagman.language.submit.parts.amending import Amender, Amendment

_PLACE = Place("condor_qedit")


def for_process(process: int, command: str) -> str:
    return f"{process}:{command}"


def with_process_edits(jobs: Sequence[Job], edits: Mapping[str, str]) -> list[Job]:
    commands: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, text in edits.items():
        process, colon, command = name.partition(":")
        if colon:
            commands[process].append((command, text))
    amender = Amender()

    def edited(job: Job, own: list[tuple[str, str]]) -> Job:
        label = f"condor_qedit set {', '.join(command for command, _ in own)}"
        return amender.amended(job, Amendment(label, _PLACE, tuple(own)))

    return [
        edited(job, own) if (own := commands.get(str(process))) else job for process, job in enumerate(jobs)
    ]
