"""Joining `request_gpus` with the options of sbatch that ask for GPUs or other generic resources."""

import os
import re
from collections.abc import Sequence

#: The variables by which sbatch is asked for them, with the option that each stands for.
VARIABLES = {
    "SBATCH_GRES": "--gres",
    "SBATCH_GPUS": "--gpus",
    "SBATCH_GPUS_PER_NODE": "--gpus-per-node",
    "SBATCH_GPUS_PER_SOCKET": "--gpus-per-socket",
    "SBATCH_GPUS_PER_TASK": "--gpus-per-task",
    "SBATCH_TRES_PER_TASK": "--tres-per-task",
}
_GPU_ENTRY = re.compile(r"(?:gres[/:])?gpu(?:[:=](.*))?")
_SEVERAL_NODES = re.compile(r"(-N|--nodes=)(?!1(-1)?$)")


def options_of_shell() -> list[str]:
    """Inside a batch job, the variables were meant for that job."""
    variables = {} if "SLURM_JOB_ID" in os.environ else VARIABLES
    return [f"{option}={os.environ[name]}" for name, option in variables.items() if os.environ.get(name)]


def with_gpus(words: Sequence[str], count: int, gpu_type: str | None) -> tuple[list[str], int]:
    """The options, asking for at least `count` cards, and how many of them the job's first node must get.

    sbatch keeps only the last --gres, so all become one. Of two entries for one resource, the later counts."""
    rest, given, resources = _taken_apart(words)
    is_one_node = not any(_SEVERAL_NODES.match(word) for word in _joined(rest))
    asked = {name: value for name, value in given.items() if name.startswith("--gpus")}
    listed = {"--tres-per-task": given.get("--tres-per-task", "").split(","), "--gres": resources}
    for name, entries in listed.items():
        if amounts := [found[1] or "1" for found in map(_GPU_ENTRY.fullmatch, entries) if found]:
            asked[name] = ",".join(amounts)
    if count and not asked:
        resources.insert(0, f"gpu:{gpu_type}:{count}" if gpu_type else f"gpu:{count}")
    elif count and is_one_node:
        for name in asked.keys() & {"--gpus", "--gpus-per-node"}:
            given[name] = _at_least(count, asked[name])
        cards = [entry for entry in resources if _GPU_ENTRY.fullmatch(entry)]
        if len(cards) == 1:
            resources[resources.index(cards[0])] = f"gpu:{_at_least(count, asked['--gres'])}"
    if resources:
        given["--gres"] = ",".join(resources)
    least = {name: _count_in(value) for name, value in asked.items()}
    if not is_one_node and least.get("--gpus"):
        least["--gpus"] = 1  # it counts those of all the nodes
    needed = max([*least.values(), count if is_one_node or not asked else 0])
    return [*(f"{name}={value}" for name, value in given.items()), *rest], needed


def _taken_apart(words: Sequence[str]) -> tuple[list[str], dict[str, str], list[str]]:
    """The other options, the last value of each option of VARIABLES, and the entries of every --gres."""
    rest: list[str] = []
    given: dict[str, str] = {}
    resources: list[str] = []
    ahead = iter(words)
    for word in ahead:
        name, has_value, value = ("--gpus", word[2:], word[2:]) if word[:2] == "-G" else word.partition("=")
        # sbatch takes the beginning of an option's name for the option.
        begun = [option for option in VARIABLES.values() if option.startswith(name) and len(name) > 7]
        if name not in VARIABLES.values() and len(begun) != 1:
            rest.append(word)
            continue
        value = value if has_value else next(ahead, "")
        if name == "--gres":
            entries = [] if value.lower() == "none" else value.split(",")
            names = set(map(_resource_of, entries))
            resources = [each for each in resources if entries and _resource_of(each) not in names] + entries
        else:
            given[name if name in VARIABLES.values() else begun[0]] = value
    return rest, given, resources


def _joined(words: Sequence[str]) -> list[str]:
    """With the number of nodes in one word with its option."""
    return re.sub(r"(?m)^(-N|--nodes)\n", "--nodes=", "\n".join(words)).split("\n")


def _resource_of(entry: str) -> str:
    return re.sub(r"^gres[/:]", "", entry).partition(":")[0]


def _count_in(value: str) -> int:
    """Of `2`, `a100`, `a100:2` or a list of such."""
    numbers = (re.split("[:=]", each)[-1] for each in value.split(","))
    return sum(int(number) if re.fullmatch(r"[0-9]{1,9}", number) else 1 for number in numbers)


def _at_least(count: int, value: str) -> str:
    if _count_in(value) >= count or "," in value:
        return value
    kind = re.sub(r"(^|:)[0-9]+$", "", value)
    return f"{kind}:{count}" if kind else str(count)
