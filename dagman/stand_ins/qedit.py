"""condor_qedit. An attribute is set by the submit command that stands for it, as `dag edit` would."""

import re
import sys

from dagman.common.problems import InvalidInput, Problem
from dagman.language.classad import evaluate, unparse
from dagman.run.steering.inbox import Command
from dagman.stand_ins.flags import NO_SCHEDD, ToolFlag, expression, read_flags
from dagman.stand_ins.jobs.ads import is_from_journal
from dagman.stand_ins.jobs.choosing import Choice, job_id
from dagman.stand_ins.jobs.runs import jobs_in_queue
from dagman.stand_ins.jobs.steering import send

_FLAGS = (
    ToolFlag("constraint", 1, 1),
    ToolFlag("owner", 1, 1),
    *(ToolFlag(name, 1, refusal=NO_SCHEDD) for name in ("name", "pool")),
)
_NEGATIVE = re.compile(r"-[0-9.]")
_COMMANDS = {
    **{f"request{each}": f"request_{each}" for each in ("cpus", "memory", "disk", "gpus")},
    "jobprio": "priority",
    "requirements": "requirements",
}
# These take the text of a string.
_TEXT_COMMANDS = {
    "cmd": "executable",
    "args": "arguments",
    "in": "input",
    "out": "output",
    "err": "error",
    "iwd": "initialdir",
    "transferinput": "transfer_input_files",
    "transferoutput": "transfer_output_files",
}
_QUOTED_COMMANDS = {"arguments": "arguments", "environment": "environment"}
_FIXED = ("mytype", "targettype", "jobuniverse", "userlog")


def main(words: list[str]) -> int:
    choice, rest = Choice(), list[str]()
    for given in read_flags(
        "condor_qedit", _FLAGS, [f" {word}" if _NEGATIVE.match(word) else word for word in words]
    ):
        if given.name == "constraint":
            choice.constraints.append(expression(given.value))
        elif given.name == "owner" or (not rest and (job_id(given.value) or choice == Choice())):
            choice.add_word(given.value)
        else:
            rest.append(given.value)
    edits = _pairs(rest)
    commands = dict(_as_command(name, value) for name, value in edits.items())
    if not (
        reached := send(Command("edit jobs", settings=commands), choice.of(jobs_in_queue(choice.clusters)))
    ):
        print(f'Failed to set attribute "{next(iter(edits))}": no job matches.', file=sys.stderr)
        return 1
    for name in sorted(edits, key=str.lower):
        print(f'Set attribute "{name}" for {len(reached)} matching jobs.')
    return 0


def _pairs(words: list[str]) -> dict[str, str]:
    edits, rest = {}, iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        edits[name.strip()] = value if equals else next(rest, "")
    if not edits or not all(edits.values()):
        hint = "Write it as: condor_qedit 12.0 RequestMemory 4096"
        raise InvalidInput(Problem("condor_qedit needs jobs, an attribute and a value", hint=hint))
    return edits


def _as_command(name: str, value: str) -> tuple[str, str]:
    key, parsed = name.lower(), expression(value)
    if is_from_journal(key) or key in _FIXED or not re.fullmatch(r"[a-z_]\w*", key, re.A):
        raise InvalidInput(Problem(f'the attribute "{name}" cannot be set', hint="Nothing was changed."))
    if command := _TEXT_COMMANDS.get(key) or _QUOTED_COMMANDS.get(key):
        if not isinstance(text := evaluate(parsed), str):
            raise InvalidInput(Problem(f"{name} takes a string", hint=f"Write it as {name} '\"text\"'."))
        if key in _QUOTED_COMMANDS:
            text = '"{}"'.format(text.replace('"', '""'))
    else:
        command, text = _COMMANDS.get(key, f"my.{name}"), unparse(parsed)
    return command, text.replace("$", "$(DOLLAR)")
