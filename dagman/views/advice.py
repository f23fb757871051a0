"""The next step, for each cause that a node can have for failing or waiting."""

import re
import shlex

from dagman.run.folder import typed
from dagman.run.summary import Summary

# Causes that name their own remedy, as those of the worker and the submit language do, need no entry.
_REMEDIES = {
    r"^(PRE|POST) script .*: (exit|killed)": 'See what the script printed with "dag logs {file} {node}".',
    r"killed by SIGKILL": "The system does that to a job when memory runs out: try a larger request_memory.",
    r"exit 127": "A shell exits with 127 when it cannot find a command. Check PATH in the job's environment.",
    r"^(job \d+ of \d+: )?(exit|killed by)": 'See what it printed with "dag logs {file} {node}".',
    r"asks for more than": "Ask for less in its submit file, or use a larger pool or another --backend.",
    r"://.*(denied|refused|forbidden|unauthorized|not allowed|40[13])": "Check the address, and your access to it.",
    r'category "(?P<category>.*)" is full': 'Wait, or raise the limit: "dag throttle {file} --category {category}=N".',
    r"-maxjobs is reached": 'Wait, or raise the limit: "dag throttle {file} --maxjobs N".',
    r"no slot is free|-maxidle": "It starts when other jobs end. A larger pool (--cpus, --memory) runs more at once.",
    r"in Slurm \(\w+\)$": 'Slurm decides when it starts: "squeue --me --start" gives its estimate.',
    r"^held by dag hold": '"dag release {file} {node}" lets it go.',
    r"the run is paused": '"dag resume {file}" goes on.',
    r"the halt file is there": "Delete {file}.halt to go on.",
}


def remedy(summary: Summary, state: str, reason: str, node: str) -> str:
    """What to do about a node that is in this state for this reason. Empty if there is only waiting."""
    names = {"file": typed(summary["file"]), "node": shlex.quote(node)}
    advice = ""
    for pattern, text in _REMEDIES.items():
        if found := re.search(pattern, reason, re.IGNORECASE):
            advice = text.format(
                **names, **{key: shlex.quote(each) for key, each in found.groupdict().items()}
            )
            break
    if summary["state"] in ("running", "paused"):
        if state == "failed":
            return f'{advice} Once that is mended, "dag rerun {names["file"]} {names["node"]}" runs it again.'.strip()
        if state == "held" and not advice:
            return 'Mend the cause, with "dag edit" if need be, then run "dag release {file} {node}".'.format(
                **names
            )
        return advice
    return advice if state == "failed" else ""
