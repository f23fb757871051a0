"""`dag status`: is the run well, and what is it waiting for?"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from dagman.common.problems import DagmanError, printable
from dagman.common.units import plural, spell_duration, spell_size
from dagman.engine.status import StateName
from dagman.engine.time_left import is_overdue
from dagman.folder.layout import RunFolder, shown, typed
from dagman.folder.lock import holder_of
from dagman.journal.resubmit import run_again, script_of
from dagman.journal.summary import (
    HALTED,
    STOPPED_BY_USER,
    VERSION,
    NodeGroup,
    Running,
    RunSummary,
    without_manager,
)
from dagman.views.python_words import wording_for
from dagman.views.unconfirmed import unconfirmed_lines
from dagman.views.words import node_word

_COUNT_ORDER: tuple[StateName, ...] = (
    "running", "stopping", "queued", "ready", "retrying", "held", "waiting", "failed", "blocked"
)  # fmt: skip
_TROUBLES = ("failed", "stopping", "held", "retrying")
_STDERR_LINES = 10
_MOST_ROWS = 5
_QUOTED_WIDTH = 80
_LONGEST_ERROR = 4096
_FRESHNESS_SECONDS = 5
_MOST_NODES_TO_FORECAST = 2000
_MOST_BYTES_TO_FORECAST = 3_000_000


def read_status(folder: RunFolder) -> RunSummary:
    """The manager's latest summary, or a fold of the journal where that is out of date."""
    alive = holder_of(folder) is not None
    summary = _published(folder, trust=alive)
    if summary and not alive and summary["exit_code"] is None:
        from dagman.recovery.power_cut import repair_for_views

        repair_for_views(folder)
        summary = _published(folder, trust=False)
    if summary:
        return {**summary, "seconds_left": _seconds_left(summary)} if alive else without_manager(summary)
    return _folded(folder)


def read_fresh_status(folder: RunFolder) -> RunSummary:
    """One that knows of all that is in the journal now, such as a command that was just answered."""
    length, deadline = os.path.getsize(folder.journal), time.monotonic() + _FRESHNESS_SECONDS
    while holder_of(folder) and time.monotonic() < deadline:
        with suppress(OSError, ValueError, KeyError, TypeError), open(folder.status) as file:
            if json.load(file)["journal_length"] >= length:
                return read_status(folder)
        time.sleep(0.05)
    return _folded(folder) if holder_of(folder) else read_status(folder)


def _folded(folder: RunFolder) -> RunSummary:
    from dagman.views.replayed import replay_for_view

    return replay_for_view(folder).summary()


def _seconds_left(summary: RunSummary) -> float | None:
    """A summary is made anew only when something happens, so its forecast can be long past."""
    seconds = summary["seconds_left"]
    return None if seconds is None or is_overdue(time.time() - summary["updated"], seconds) else seconds


def with_forecast(summary: RunSummary, folder: RunFolder) -> RunSummary:
    """The manager goes by the pace so far. Where it takes but a moment, simulate the rest of the run instead."""
    if summary["state"] != "running" or summary["total"] > _MOST_NODES_TO_FORECAST:
        return summary
    from dagman.journal.file import survey

    run, length, _ = survey(folder.journal)
    if run and length - run.offset <= _MOST_BYTES_TO_FORECAST:
        from dagman.views.forecasting.forecast import seconds_left

        with suppress(DagmanError):  # its files are being edited
            return {**summary, "updated": time.time(), "seconds_left": seconds_left(folder)}
    return summary


def _published(folder: RunFolder, *, trust: bool) -> RunSummary | None:
    path = folder.private_status if os.access(folder.private_status, os.R_OK) else folder.status
    try:
        with open(path) as file:
            fields = json.load(file)
        current = fields.pop("journal_length") == os.path.getsize(folder.journal)
        is_ours = fields.pop("version") == VERSION
        summary: RunSummary = fields
        usable = is_ours and (current or (trust and summary["exit_code"] is None))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return summary if usable else None


def headline(summary: RunSummary, now: float | None = None) -> str:
    name, state = shown(summary["file"]), summary["state"]
    if state == "dead":
        age = spell_duration(time.time() - summary["updated"])  # it may have lived on for days without news
        return f"{name}  not running: its manager died or left, with its last news {age} ago"
    if summary["exit_code"] is not None:
        return f"{name}  {state} after {spell_duration(summary['updated'] - summary['started'])}"
    seconds = _seconds_left(summary) if state == "running" else None
    left = f", about {spell_duration(seconds)} left" if seconds else ""
    since = spell_duration((now or time.time()) - summary["started"])
    age = f" for {since}" if state == "running" else f", begun {since} ago"
    return f"{name}  {state}{age} on {summary['backend']}{left}"


def totals(summary: RunSummary) -> str:
    counts = summary["counts"]
    words = {"running": "last seen running"} if summary["state"] == "dead" else {}
    rest = ", ".join(f"{counts[word]} {words.get(word, word)}" for word in _COUNT_ORDER if counts.get(word))
    return f"{counts.get('done', 0)} of {summary['total']} done" + (f": {rest}" if rest else "")


def group_subject(group: NodeGroup) -> str:
    names = group["nodes"]
    if group["count"] == 1 and names:
        return names[0]
    example = f" ({names[0]}, ...)" if names and group["state"] in ("failed", "held") else ""
    return plural(group["count"], "node") + example


def group_line(group: NodeGroup) -> str:
    notes = [group["reason"]]
    if group.get("attempts", 1) > 1:
        notes.append(f"after {group['attempts']} attempts")
    if "until" in group:
        notes.append(f"in {spell_duration(group['until'] - time.time())}")
    last_words = group.get("stderr", "").strip().rpartition("\n")[2][:_QUOTED_WIDTH]
    return _row(
        group["state"], group_subject(group), ", ".join(notes) + (f" | {last_words}" if last_words else "")
    )


def transfer_progress(node: Running) -> str:
    done, total = node["bytes_done"], node["bytes_total"]
    if node["detail"]:  # it says why nothing moves
        return spell_size(done) + (f" of {spell_size(total)}" if total else "")
    rate = done / max(time.time() - node["since"], 1e-3)
    left = f" of {spell_size(total)}, {spell_duration((total - done) / rate)} left" if total else ""
    return f"{spell_size(done)}{left}, {spell_size(rate)}/s"


def running_line(node: Running) -> str:
    notes = ", ".join(filter(None, [f"for {spell_duration(time.time() - node['since'])}", node["detail"]]))
    return _row("transfer" if node["transfer"] else "running", node["node"], notes)


def part_lines(summary: RunSummary) -> Iterator[str]:
    """The allocations, sub-DAGs, nodes with several jobs, and categories that are at work."""
    for counts in summary.get("allocations", ()):
        running = f"{counts['running']} running, with {counts['cpus_used']} of {counts['cpus']} CPUs in use"
        queued = f"{counts['queued']} queued" + (f" ({counts['reason']})" if counts["reason"] else "")
        parts = [running] * bool(counts["running"]) + [queued] * bool(counts["queued"])
        yield _row("packing", counts["backend"], f"allocations: {'; '.join(parts)}")
    for each in summary.get("jobs", [])[:_MOST_ROWS]:
        others = {
            "did not": each["total"] - each["succeeded"] - each["unfinished"],
            "to go": each["unfinished"],
        }
        rest = "".join(f", {count:,} {words}" for words, count in others.items() if count)
        yield _row("jobs", each["node"], f"{each['succeeded']:,} of {each['total']:,} succeeded{rest}")
    for inner in summary["subdags"][:_MOST_ROWS]:
        failed = f", {inner['failed']} failed" if inner["failed"] else ""
        yield _row("sub-DAG", inner["node"], f"{inner['done']} of {inner['total']} done{failed}")
    for category in summary["categories"][:_MOST_ROWS]:
        limit = "" if category["limit"] is None else f" of {category['limit']}"
        waiting = f", {category['waiting']} waiting" if category["waiting"] else ""
        yield _row("category", category["name"], f"{category['used']}{limit} in use{waiting}")


def _row(word: str, who: str, what: str) -> str:
    return printable(f"{word:<9} {who:<12}  {what}")


def status_lines(summary: RunSummary) -> Iterator[str]:
    yield printable(headline(summary))
    yield totals(summary)
    if summary["power_cut"]:
        yield printable(summary["power_cut"])
    troubles = [group for group in summary["groups"] if group["state"] in _TROUBLES]
    rows = list(unconfirmed_lines(summary["unconfirmed"]))
    rows += (group_line(group) for group in troubles if group["state"] != "stopping")
    if summary["state"] != "dead":
        for transfers in (False, True):
            for each in [each for each in summary["running"] if each["transfer"] == transfers][:_MOST_ROWS]:
                rows.append(
                    running_line(each) + (f", {transfer_progress(each)}" if each["bytes_done"] else "")
                )
        rows += map(group_line, summary["groups"][len(troubles) :])
        rows += part_lines(summary)
    if rows:
        yield ""
        yield from map(wording_for(summary["resubmit"]), rows)
    step, name = next_step(summary), typed(summary["file"])
    if step or troubles:
        yield ""
    if step:
        yield step
    if troubles:
        yield printable(f"More: dag why {name} {node_word(troubles[0]['nodes'][0])}")


def stderr_lines(stderr: str, file: str) -> Iterator[str]:
    yield from (f"  | {printable(line)}" for line in stderr.splitlines()[-_STDERR_LINES:])
    if file and stderr:
        yield printable(f"  All of its stderr is in {shown(file)}.")


def ending_lines(summary: RunSummary) -> Iterator[str]:
    """What a run says last: each failure with its cause, then the totals and the next step."""
    reworded = wording_for(summary["resubmit"])
    failures = [group for group in summary["groups"] if group["state"] == "failed"]
    for group in failures:
        more = (
            f" (and {group['count'] - 1} more alike: {', '.join(group['nodes'][1:])})"
            if group["count"] > 1
            else ""
        )
        tries = f", after {group['attempts']} attempts" if group.get("attempts", 1) > 1 else ""
        yield printable(f"error: {group['nodes'][0]} failed: {reworded(group['reason'])}{tries}{more}")
        yield from stderr_lines(group.get("stderr", ""), group.get("error_file", ""))
    if summary["reason"] and (summary["state"] == "stopped" or summary["reason"].startswith("aborted")):
        yield printable(reworded(f"{summary['reason'][0].upper()}{summary['reason'][1:]}."))
    yield from unconfirmed_lines(summary["unconfirmed"])
    if summary["exit_code"] is None:
        summary = {**summary, "state": "dead"}
    else:
        yield printable(f"{headline(summary)}. {totals(summary)}.")
    if step := next_step(summary):
        yield step


def next_step(summary: RunSummary) -> str:
    last_words = _last_error(summary) if summary["state"] == "dead" else ""
    return wording_for(summary["resubmit"])(f"{last_words} {_next_step(summary)}".strip())


def _last_error(summary: RunSummary) -> str:
    """A detached manager tells why it gave up only in its output."""
    with suppress(OSError), open(RunFolder(summary["file"]).output, "rb") as output:
        found = os.fstat(output.fileno())
        output.seek(max(found.st_size - _LONGEST_ERROR, 0))
        line = output.read().decode(errors="replace").rstrip().rpartition("\n")[2]
        if line.startswith("error: ") and found.st_mtime >= summary["updated"] - 1:
            return printable(f"Its last words: {line.removeprefix('error: ')}")
    return ""


def _next_step(summary: RunSummary) -> str:
    name, state = printable(typed(summary["file"])), summary["state"]
    script = script_of(summary["resubmit"])
    if state == "dead":
        going_on = f"Running {printable(script)} again" if script else f'"dag submit {name}"'
        if summary["unconfirmed"] and summary["reason"] not in ("", HALTED):
            return f'Nobody is stopping those jobs now. "dag stop {name}" tries again, and ends the run.'
        if not (summary["running"] or summary["unconfirmed"] or summary["counts"].get("queued")):
            return f'{going_on} takes the run up and goes on; "dag stop {name}" ends it.'
        return f'Its jobs run on. {going_on} takes them up and goes on; "dag stop {name}" removes them.'
    if summary["reason"] == HALTED:
        halt = printable(shown(summary["file"]))
        return f"Remove {halt}.halt to go on. Otherwise the run ends, with a rescue file, once nothing runs."
    if state == "paused":
        return f'"dag resume {name}" goes on.'
    if state == "succeeded" and (left_out := summary.get("left_out")):
        return f'--only has left out {plural(left_out, "node")}. "dag submit {name}" runs the rest.'
    if rescue_file := summary["rescue_file"]:
        is_wanted = summary["reason"].startswith((STOPPED_BY_USER, "interrupted", HALTED))
        mend = "To go on," if is_wanted and not summary["counts"].get("failed") else "Mend the cause, then"
        how = (
            "it repeats only what failed or changed"
            if script
            else f"it reads {shown(rescue_file)} and skips finished nodes"
        )
        return printable(f"{mend} {run_again(summary['resubmit'])}: {how}.")
    return ""
