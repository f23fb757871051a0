"""A random workflow whose every job and script writes to a ledger, and whose outcome chance cannot alter."""

import random
from collections import Counter
from pathlib import Path

LIMITS = {"a": 1, "b": 2, "job": 4, "pre": 2, "post": 2}
FLAGS = ["-maxjobs", str(LIMITS["job"]), "-maxpre", str(LIMITS["pre"]), "-maxpost", str(LIMITS["post"])]

# A step fails while RETRY is below FAILURES, so an undue repeat shows in the ledger and changes nothing else.
STEP = """#!/bin/sh
# step.sh NAME PART GROUPS RETRY FAILURES SECONDS [PARENT...]
name=$1 part=$2 groups=$3 retry=$4 failures=$5 seconds=$6
shift 6
echo "start $name $part $groups $PPID" >>ledger
sleep "$seconds"
[ "$retry" = outer ] && retry=$(cat "retry.${name%-*}")
code=0
if [ "$retry" -lt "$failures" ]; then
  code=1
elif [ "$part" = job ]; then
  { echo "$name"; for parent; do cat "out/$parent" || echo "too early"; done; } | cksum >"out/$name"
elif [ "$part" = pre ]; then
  echo "$retry" >"retry.$name"
fi
echo "end $name $part $groups" >>ledger
exit $code
"""
SUBMIT = """executable = step.sh
arguments = $(JOB) job $(groups) $(attempt:$(RETRY)) $(failures) $(seconds) $(needs)
should_transfer_files = NO
request_memory = 32
queue
"""
TRANSFER = '[ dap_type = transfer; src_url = "$(from)"; dest_url = "$(to)"; log = "transfers.log"; ]\n'


def write_workflow(folder: Path, seed: int, size: int) -> None:
    chance = random.Random(seed)
    (folder / "out").mkdir(parents=True)
    (folder / "step.sh").write_text(STEP)
    (folder / "step.sh").chmod(0o755)
    (folder / "step.sub").write_text(SUBMIT)
    (folder / "copy.stork").write_text(TRANSFER)

    def seconds():
        return chance.choice([0, 0, 0.02, 0.05, 0.1, 0.3])

    def job(name, groups, failures, needs, command="JOB"):
        variables = f'groups="{groups}" failures="{failures}" seconds="{seconds()}" needs="{" ".join(needs)}"'
        return [f"{command} {name} step.sub", f"VARS {name} {variables}"]

    def script(name, part, failures):
        return f"SCRIPT {part.upper()} {name} step.sh {name} {part} {part} $RETRY {failures} {seconds()}"

    names = [f"n{number}" for number in range(size)]
    lines = [f"MAXJOBS {category} {LIMITS[category]}" for category in "ab"]
    for number, name in enumerate(names):
        parents = chance.sample(names[:number], k=min(number, chance.choice([0, 1, 1, 2])))
        lines += [f"PARENT {' '.join(parents)} CHILD {name}"] * bool(parents) + [f"RETRY {name} 3"]
        kind = chance.choice(["job"] * 5 + ["subdag", "transfer" if parents else "job"])
        if kind == "transfer":
            lines += [f"DATA {name} copy.stork", f'VARS {name} from="out/{parents[0]}" to="out/{name}"']
        elif kind == "subdag":
            # Its middle node fails until the outer node has been retried, so it goes on from its own rescue file.
            inner = [
                *job(f"{name}-x", "inner", 0, parents),
                *job(f"{name}-y", "inner", chance.randint(0, 1), [f"{name}-x"]),
            ]
            inner += [*job(name, "inner", 0, [f"{name}-y"]), f'VARS {name}-y attempt="outer"']
            inner += [f"PARENT {name}-x CHILD {name}-y", f"PARENT {name}-y CHILD {name}"]
            (folder / f"{name}.dag").write_text("\n".join(inner))
            lines += [f"SUBDAG EXTERNAL {name} {name}.dag", script(name, "pre", 0)]
        else:
            category, parts = (
                chance.choice("abc"),
                [part for part in ("pre", "post") if chance.random() < 0.3],
            )
            failures = (
                0
                if "post" in parts
                else 9
                if number > size * 0.8 and chance.random() < 0.2
                else chance.choice([0, 0, 1, 2])
            )
            lines += [*job(name, f"job,{category}", failures, parents), f"CATEGORY {name} {category}"]
            lines += [script(name, part, chance.choice([0, 0, 1])) for part in parts]
    if chance.random() < 0.5:
        lines += job("last", "job", 0, [], "FINAL")
    (folder / "w.dag").write_text("\n".join(lines))


def ledger_of(folder: Path) -> list[list[str]]:
    path = folder / "ledger"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def starts_in(folder: Path) -> Counter:
    starts = Counter((name, part) for event, name, part, *_ in ledger_of(folder) if event == "start")
    if (log := folder / "transfers.log").exists():
        starts["all", "transfers"] = sum(line.startswith("000 ") for line in log.read_text().splitlines())
    return starts


def limits_passed(folder: Path) -> set[str]:
    running = {group: set() for group in LIMITS}
    passed = set()
    for event, name, part, groups, *_ in _without_killed_steps(ledger_of(folder)):
        for group in running.keys() & groups.split(","):
            (running[group].add if event == "start" else running[group].discard)((name, part))
            if len(running[group]) > LIMITS[group]:
                passed.add(group)
    return passed


def _without_killed_steps(ledger: list[list[str]]) -> list[list[str]]:
    """A step that was killed with its pool wrote no end, and would seem to run until its repeat ends."""
    kept, next_event = [], {}
    for entry in reversed(ledger):
        event, name, part, *_ = entry
        if event == "end" or next_event.get((name, part)) != "start":
            kept.append(entry)
        next_event[name, part] = event
    return kept[::-1]


def results_in(folder: Path) -> dict[str, object]:
    def marks(path):
        return sorted(line for line in path.read_text().splitlines() if line.startswith(("DONE", "RETRY")))

    outputs = {path.name: path.read_text() for path in (folder / "out").iterdir()}
    return outputs | {path.name: marks(path) for path in folder.glob("*.rescue[0-9][0-9][0-9]")}
