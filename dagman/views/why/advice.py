"""The next step, for each cause that a node can have for failing or waiting."""

import re
import shlex

from dagman.folder.layout import typed
from dagman.journal.summary import RunSummary
from dagman.views.words import node_word

# Causes that name their own remedy, as those of the worker and the submit language do, need no entry.
_REMEDIES = {
    r"^its job may still run": "The manager keeps trying to stop it, and starts no second copy meanwhile.",
    r"^(PRE|POST) script .*: (exit|killed)": 'See what the script printed with "dag logs {file} {node}".',
    r"killed by SIGKILL": "The system does that to a job when memory runs out: try a larger request_memory.",
    r"exit 127": "A shell exits with 127 when it cannot find a command. Check PATH in the job's environment.",
    r"^(job \d+ of \d+: )?(exit|killed by)": 'See what it printed with "dag logs {file} {node}".',
    r"asks for more than": "Ask for less in its submit file, or give the next run a larger pool or another --backend.",
    r"://.*(denied|refused|forbidden|unauthorized|not allowed|40[13])": "Check the address, and your access to it.",
    r'category "(?P<category>.*)" is full \(\d+ of 0\)': (
        'Raise the limit: "dag throttle {file} --category {category}=N".'
    ),
    r'category "(?P<category>.*)" is full': 'Wait, or raise the limit: "dag throttle {file} --category {category}=N".',
    r"-maxjobs is reached": 'Wait, or raise the limit: "dag throttle {file} --maxjobs N".',
    r'-maxjobs of the sub-DAG "(?P<subdag>.*)" is reached': (
        'Wait, or raise the limit: "dag throttle {file} --subdag {subdag} --maxjobs N".'
    ),
    r"no slot is free": "It starts when other jobs leave it the CPUs, memory and GPUs that it asks for.{larger_pool}",
    r"-maxidle": "It is submitted when one of those has started.",
    r"^max_pending of": "It is sent when one of those starts. Raise that in dagman.toml, if the site allows more.",
    r"^(max_materialize|max_idle) is reached": "Its submit file sets that limit, so it waits for its other jobs.",
    r"other runs have the room": (
        'It gets its share as their jobs end. "dag pool" shows who has how much. '
        "A run that is given --cpus waits only for GPUs."
    ),
    r"in Slurm \(\w+\)$": 'Slurm decides when it starts: "squeue --me --start" gives its estimate.',
    r"waits for disk space: .* runs alone": "A request_disk for such nodes would spare that wait.",
    r"waits for disk space: .* disk limit": "It starts when temporary files go. A larger --max-disk lets more run.",
    r"waits for disk space: .* free space": "It starts when other nodes end, or when you make room.",
    r"^no room in ": "It goes on when another lot is released or expires, or files make way.",
    r'PROVISIONER node "(?P<provisioner>.*)" is not ready': (
        'Once it is, "dag edit {file} {provisioner} +ProvisionerState=2" lets the other nodes start.'
    ),
    r"^held by dag hold": '"dag release {file} {node}" lets it go.',
    r"the run is paused": '"dag resume {file}" goes on.',
    r"the halt file (?P<halt_file>.*) is there": "Delete {halt_file} to go on.",
}


def remedy(summary: RunSummary, state: str, reason: str, node: str) -> str:
    """What to do about a node that is in this state for this reason. Empty if there is only waiting."""
    file, word = typed(summary["file"]), node_word(node)
    names = {
        "file": file,
        "node": word,
        "larger_pool": " With --cpus and --memory, the next run can have more at once."
        * (summary["backend"] == "local"),
    }
    advice = ""
    for pattern, text in _REMEDIES.items():
        if found := re.search(pattern, reason, re.IGNORECASE):
            advice = text.format(
                **names, **{key: shlex.quote(each) for key, each in found.groupdict().items()}
            )
            break
    if summary["state"] in ("running", "paused"):
        if state == "failed":
            return f'{advice} Once that is mended, "dag rerun {file} {word}" runs it again.'.strip()
        if state == "held" and "dag release" not in advice:
            release = f'then run "dag release {file} {word}"'
            return f'{advice} Mend the cause, in its files or with "dag edit", {release}.'.strip()
        return advice
    return advice if state == "failed" or (state, summary["state"]) == ("stopping", "stopping") else ""
