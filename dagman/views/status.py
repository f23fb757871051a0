"""`dag status`: is the run well, and what is it waiting for?"""

import json
import os
import time
from collections.abc import Iterator

from dagman.problems import DagmanError, printable
from dagman.run.folder import RunFolder, shown
from dagman.run.lock import holder_of
from dagman.run.summary import VERSION, Group, Summary
from dagman.views.words import plural, span

_COUNT_ORDER = ("running", "queued", "ready", "retrying", "held", "waiting", "failed", "blocked")
_STDERR_LINES = 10


def read_status(folder: RunFolder) -> Summary:
    """The manager's latest summary, or a fold of the journal where that is out of date."""
    alive = holder_of(folder) is not None
    summary = _published(folder, trust=alive) or _folded(folder)
    if summary["exit_code"] is None and not alive:
        summary["state"], summary["seconds_left"] = "dead", None
    return summary


def _published(folder: RunFolder, *, trust: bool) -> Summary | None:
    try:
        with open(folder.status) as file:
            fields = json.load(file)
        current = fields.pop("journal_length") == os.path.getsize(folder.journal)
        summary: Summary = fields
        usable = summary["version"] == VERSION and (current or (trust and summary["exit_code"] is None))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return summary if usable else None


def _folded(folder: RunFolder) -> Summary:
    from dagman.run.journal import survey
    from dagman.run.replay import loader_for, replay
    from dagman.run.summary import summarize

    run = survey(folder.journal).last_run
    if run is None:
        raise DagmanError(printable(f"error: no run of {shown(folder.dag_file)} has begun yet."))
    loader = loader_for(run)
    engine = replay(folder, run, loader).engine
    backend = loader.options.backend or loader.site.get("backend", "local")
    return summarize(engine, run.started, backend, os.path.getmtime(folder.journal))


def headline(summary: Summary, now: float | None = None) -> str:
    name, state = shown(summary["file"]), summary["state"]
    if state == "dead":
        return f"{name}  not running: its manager died or left {span(time.time() - summary['updated'])} ago"
    if summary["exit_code"] is not None:
        return f"{name}  {state} after {span(summary['updated'] - summary['started'])}"
    left = (
        f", about {span(summary['seconds_left'])} left"
        if summary["seconds_left"] and state == "running"
        else ""
    )
    since = span((now or time.time()) - summary["started"])
    age = f" for {since}" if state == "running" else f", begun {since} ago"
    return f"{name}  {state}{age} on {summary['backend']}{left}"


def totals(summary: Summary) -> str:
    counts = summary["counts"]
    rest = ", ".join(f"{count} {word}" for word in _COUNT_ORDER if (count := counts.get(word)))  # type: ignore[call-overload]
    return f"{counts.get('done', 0)} of {summary['total']} done" + (f": {rest}" if rest else "")


def group_line(group: Group) -> str:
    names = group["nodes"]
    if group["count"] == 1 and names:
        who = names[0]
    else:
        who = plural(group["count"], "node") + (
            f" ({names[0]}, ...)" if names and group["state"] in ("failed", "held") else ""
        )
    notes = [group["reason"]]
    if group.get("attempts", 1) > 1:
        notes.append(f"after {group['attempts']} attempts")
    if "until" in group:
        notes.append(f"in {span(group['until'] - time.time())}")
    return printable(f"{group['state']:<9} {who:<12}  {', '.join(notes)}")


def status_lines(summary: Summary) -> Iterator[str]:
    yield printable(headline(summary))
    yield totals(summary)
    if summary["groups"] or summary["running"]:
        yield ""
    for each in summary["running"][:5] if summary["state"] != "dead" else ():
        yield printable(
            f"running   {each['node']:<12}  for {span(time.time() - each['since'])} {each['detail']}".rstrip()
        )
    yield from map(group_line, summary["groups"])
    if step := next_step(summary):
        yield ""
        yield step


def ending_lines(summary: Summary) -> Iterator[str]:
    """What a run says last: each failure with its cause, then the totals and the next step."""
    failures = [group for group in summary["groups"] if group["state"] == "failed"]
    for group in failures:
        more = (
            f" (and {group['count'] - 1} more alike: {', '.join(group['nodes'][1:])})"
            if group["count"] > 1
            else ""
        )
        tries = f", after {group['attempts']} attempts" if group.get("attempts", 1) > 1 else ""
        yield printable(f"error: {group['nodes'][0]} failed: {group['reason']}{tries}{more}")
        yield from (
            f"  | {printable(line)}" for line in group.get("stderr", "").splitlines()[-_STDERR_LINES:]
        )
        if group.get("error_file") and group.get("stderr"):
            yield printable(f"  All of its stderr is in {shown(group['error_file'])}.")
    if summary["reason"] and (summary["state"] == "stopped" or summary["reason"].startswith("aborted")):
        yield printable(f"{summary['reason'][0].upper()}{summary['reason'][1:]}.")
    if summary["exit_code"] is None:
        summary = {**summary, "state": "dead"}
    else:
        yield printable(f"{headline(summary)}. {totals(summary)}.")
    if step := next_step(summary):
        yield step


def next_step(summary: Summary) -> str:
    name, state = printable(shown(summary["file"])), summary["state"]
    if state == "dead":
        return (
            f'Its jobs run on. "dag submit {name}" takes them up and goes on; "dag stop {name}" removes them.'
        )
    if state == "paused":
        return f'"dag resume {name}" goes on.'
    if rescue_file := summary["rescue_file"]:
        mend = "Mend the cause, then" if summary["counts"].get("failed") else "To go on,"
        return printable(
            f'{mend} run "dag submit {name}" again: it reads {shown(rescue_file)} and skips finished nodes.'
        )
    return ""
