"""Our messages for someone who called `Workflow.run`, and so has typed no flag and written no submit file.

The engine, the backends and the workers on other hosts do not know how a run was started, and the journal keeps
their words. So a message is reworded where it is shown.
"""

import re
from collections.abc import Callable

from dagman.journal.resubmit import Resubmit

# Each flag of `dag submit` with its keyword.
_SWITCHES = {
    "-force": "force=True",
    "-DoRecovery": "salvage=True",
    "-import_env": "import_env=True",
    "-AlwaysRunPost": "always_run_post=True",
    "-DontAlwaysRunPost": "always_run_post=False",
    "--forget-flags": "forget_flags=True",
    "--ignore-requirements": "ignore_requirements=True",
}
_WITH_A_WORD = {
    "--backend": "backend",
    "--order": "order",
    "--transfer": "transfer",
    "-config": "config",
    "-include_env": "include_env",
}
_OTHERS = {
    "--cpus": "cpus",
    "--memory": "memory",
    "--max-disk": "max_disk",
    "--retry-delay": "retry_delay",
    "--starts-per-second": "starts_per_second",
    "--notify": "notify",
    "--only": "targets",
    "-insert_env": "insert_env",
    "-maxjobs": "max_jobs",
    "-maxidle": "max_idle",
    "-maxpre": "max_pre",
    "-maxpost": "max_post",
    "-priority": "priority",
}
_KEYWORDS = _WITH_A_WORD | _OTHERS
_PHRASES = {
    "the flags of the last run": "the settings of the last run",
    "no flag of the last run": "no setting of the last run",
    "all its flags": "all its settings",
}
# What a workflow that was built in Python has in place of submit commands and DAG commands.
_NODE_PHRASES = {
    "spends no RETRY": "spends no retry",
    "Ask for less in its submit file": "Ask for less with cpus=, memory= or gpus=",
    "Check executable, input and transfer_input_files": "Check inputs=",
}

_END = r"(?![\w/=-]|\.\w)"
# A command to paste, and what the user's own program or file says.
_LEFT_ALONE = r'"dag (?!submit)[^"]*"|\s\| .*'
# Not compiled here, since every command would wait for that.
_OF_THE_RUN = (
    rf'{_LEFT_ALONE}|(?P<submit>"dag submit[^"]*")|(?P<phrase>{"|".join(_PHRASES)})|(?<![^\s(])(?:'
    rf"(?P<switch>{'|'.join(_SWITCHES)}){_END}"
    rf"|(?P<flag>{'|'.join(_WITH_A_WORD)}) (?P<word>\S*[^\s,.)])"
    rf"|(?P<other>{'|'.join(_KEYWORDS)}){_END}(?: (?P<amount>-?\d(?:[\w.]*\w)?))?)"
)
_OF_A_NODE = (
    rf"{_LEFT_ALONE}|(?P<phrase>{'|'.join(_NODE_PHRASES)})"
    rf"|(?<!\S)request_(?P<resource>cpus|memory|disk|gpus){_END}(?! =|:)"
    r'|(?P<command>\w+_(?:time|options)),? with "dag edit"'
)


def in_python(text: str, *, is_built: bool = True) -> str:
    """Flags become keywords of `run`. Unless the nodes were loaded from files, submit commands become their options."""
    text = re.sub(_OF_THE_RUN, _keyword, text)
    return re.sub(_OF_A_NODE, _option, text) if is_built else text


def wording_for(resubmit: Resubmit) -> Callable[[str], str]:
    """What puts a text about a run into the words of the way in which it was started."""
    return in_python if "script" in resubmit else str


def _keyword(found: re.Match[str]) -> str:
    if found["submit"]:
        return "wf.run()"
    if found["phrase"]:
        return _PHRASES[found["phrase"]]
    if found["switch"]:
        return _SWITCHES[found["switch"]]
    if flag := found["flag"] or found["other"]:
        value = found["word"] or found["amount"] or ""
        is_text = value and not re.fullmatch(r"-?[\d.]+", value)
        return f'{_KEYWORDS[flag]}="{value}"' if is_text else f"{_KEYWORDS[flag]}={value}"
    return found[0]


def _option(found: re.Match[str]) -> str:
    if found["phrase"]:
        return _NODE_PHRASES[found["phrase"]]
    if found["resource"]:
        return f"{found['resource']}="
    return f'"{found["command"]}" in commands=' if found["command"] else found[0]
