"""The report as one HTML file. Only the node table needs its script, and is packed so that it stays small."""

import gzip
import hashlib
import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import pairwise
from os.path import basename

from dagman.common.units import plural, spell_duration, spell_size
from dagman.graph.looks import LOOKS
from dagman.graph.svg import svg_of
from dagman.journal.accounts import SHARES, AllocationUsage, Usage
from dagman.journal.summary import NodeGroup
from dagman.views.report.charts import area, lane, text, timeline, with_axis
from dagman.views.report.figures import (
    ResourceUse,
    RunFigures,
    allocations_of,
    resource_use_of,
    row_of,
    throttles_of,
    transfers_of,
    usage_of,
)
from dagman.views.status import next_step
from dagman.views.why.advice import remedy
from dagman.views.words import memory, moment

MOST_ROWS = 200_000
_STDERR_LINES = 6
_TOLERATED_EXCESS = 1.1  # of use over request
_TOLERATED_WASTE = 1.5  # of request over suggestion
_RUN_LOOKS = {"succeeded": "done", "failed": "failed", "dead": "failed", "running": "running"}
_COLUMNS = ("Node", "State", "Attempts", "Started", "Took", "CPU time", "Peak memory", "Host", "Reason")
_HATCHING = (
    '<svg width="0" height="0" class="defs"><pattern id="hatch" width="2" height="10" patternUnits="userSpaceOnUse">'
    '<rect width="2" height="10"/><path d="M0 10L2 0"/></pattern></svg>'
)


def page_of(run: RunFigures) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    script_hash = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    )
    usage = usage_of(run)
    sections = {
        "Needs attention": _troubles(run),
        "Graph": _graph(run),
        "Timeline": _timeline(run),
        "Slots": _slots(run),
        "Transfers": _transfers(run),
        "Resources": _resources(resource_use_of(run), in_python="script" in run.summary["resubmit"]),
        "Cost": _cost(usage) + _allocations(allocations_of(run)),
        "Nodes": _nodes(run),
    }
    shown = {title.split()[-1].lower(): (title, body) for title, body in sections.items() if body}
    links = "".join(f'<a href="#{key}">{title}</a>' for key, (title, _) in shown.items())
    body = "\n".join(
        f'<section id="{key}"><h2>{title}</h2>{body}</section>' for key, (title, body) in shown.items()
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">
<title>{text(basename(run.summary["file"]))}: {run.summary["state"]}</title><style>{style}</style></head>
<body>{_HATCHING}<main><header>{_header(run, usage)}<nav>{links}</nav></header>
{body}
<footer>{text(run.summary["file"])}, run {text(run.summary["run_id"])}, as of {moment(run.replayed.now)}</footer></main>
<script id="rows" type="text/plain">{_packed_rows(run)}</script>
<script>{script}</script></body></html>
"""


def _badge(look: str, words: str) -> str:
    return f'<span class="badge {look}">{LOOKS[look].mark} {text(words)}</span>'


def _header(run: RunFigures, usage: list[Usage]) -> str:
    summary, (start, end) = run.summary, run.span
    state, counts = summary["state"], {str(word): count for word, count in summary["counts"].items()}
    badge = _badge(_RUN_LOOKS.get(state, "held"), "manager dead" if state == "dead" else state)
    order = [word for word in reversed(LOOKS) if counts.get(word)]
    figures = {
        "nodes done": f"{counts.get('done', 0):,} <small>of {summary['total']:,}</small>",
        "from start to end" if summary["exit_code"] is not None else "so far": spell_duration(end - start),
        "core time": _core_time(sum(row[share] for row in usage for share in SHARES)),
        "jobs started": f"{sum(row['starts'] for row in usage):,}",
    }
    if moved := sum(row["bytes_moved"] for row in usage):
        figures["moved"] = spell_size(moved)
    if disk := run.replayed.engine.disk:
        limit = f" <small>of {spell_size(disk.limit)}</small>" if disk.limit else ""
        figures["disk at the peak"] = spell_size(disk.peak) + limit
        figures["temporary files deleted"] = spell_size(disk.deleted)
    earlier = f" It includes the results of {plural(len(run.shifts), 'earlier run')}, without the pauses between runs."
    stopped = f" {summary['reason'].capitalize()}." if state == "stopped" else ""
    return (
        f"<h1>{text(basename(summary['file']))} {badge}</h1>"
        f'<p class="lead">Begun {moment(summary["started"])} on {text(summary["backend"])}.{text(stopped)}'
        f"{earlier if run.shifts else ''}"
        f" {text(next_step(summary))}</p>"
        f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in figures.items())}</dl>"
        + _tag("div", "shares", (f'<i class="{word}" style="flex:{counts[word]}"></i>' for word in order))
        + _tag("p", "badges", (_badge(word, f"{counts[word]:,} {word}") for word in order))
    )


def _tag(name: str, kind: str, parts: Iterable[str]) -> str:
    return f'<{name} class="{kind}">{"".join(parts)}</{name}>'


def _core_time(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else spell_duration(seconds) if seconds else "0"


def _troubles(run: RunFigures) -> str:
    groups = [
        group
        for group in run.summary["groups"]
        if group["state"] in ("failed", "held", "stopping", "retrying")
    ]
    return "".join(_tag("article", group["state"], _trouble(run, group)) for group in groups)


def _trouble(run: RunFigures, group: NodeGroup) -> Iterator[str]:
    names, more = group["nodes"], group["count"] - len(group["nodes"])
    count = _badge(group["state"], f"{group['count']:,} {group['state']}")
    yield f"<h3>{count} {text(group['reason'])}</h3>"
    links = " ".join(f'<a href="#nodes" data-node>{text(name)}</a>' for name in names)
    tries = f" The first had {group['attempts']} attempts." if group.get("attempts", 1) > 1 else ""
    yield f"<p>{links}{f' and {more:,} more.' if more else ''}{tries}</p>"
    if stderr := group.get("stderr"):
        yield "<pre>" + "\n".join(map(text, stderr.splitlines()[-_STDERR_LINES:])) + "</pre>"
    if advice := remedy(run.summary, group["state"], group["reason"], names[0]):
        yield f"<p>{text(advice)}</p>"


def _graph(run: RunFigures) -> str:
    is_folded = any(len(box.nodes) > 1 for box in run.folded.boxes)
    return (
        f"<p>{'Like nodes share a stack. ' * is_folded}Click a box to see its nodes.</p>"
        f'<div class="picture">{svg_of(run.folded)}</div>'
        '<div id="opened" hidden><h3></h3><div class="tiles"></div><p></p></div>'
    )


def _timeline(run: RunFigures) -> str:
    keys = {"wait": "queued", "done": "ran", "failed": "ran and failed", "held": "evicted or lost"}
    legend = _tag(
        "p", "legend", (f'<span><i class="bar {kind}"></i>{words}</span>' for kind, words in keys.items())
    )
    about = "<p>The critical path ◆ is the chain of nodes that the end of the run waited for.</p>"
    return f"{about}{chart}{legend}" if (chart := timeline(run)) else ""


def _slots(run: RunFigures) -> str:
    lanes = []
    for throttle in throttles_of(run):
        in_use, limit = throttle["in_use"], throttle["limit"]
        of_limit = f" of {max(limit):,.0f}" if limit else ""
        note = f"peak {throttle['peak']:,.0f}{of_limit}, mean {sum(in_use) / len(in_use):,.1f}"
        plot = area({"running": in_use, **({"limit": limit} if limit else {})}, f"{throttle['name']}: {note}")
        lanes.append(lane(throttle["name"], note, plot, "tall"))
    about = (
        "<p>The dashed line is the limit. Where use keeps to it, a higher one would have let more run.</p>"
    )
    return about + with_axis(run, lanes) if lanes else ""


def _transfers(run: RunFigures) -> str:
    transfers = transfers_of(run)
    if not transfers["count"]:
        return ""
    rates = transfers["bytes_per_second"]
    note = f"peak {spell_size(max(rates))}/s"
    about = f"<p>Transfers: {transfers['count']:,}, which moved {spell_size(transfers['bytes'])}.</p>"
    return about + with_axis(run, [lane("Rate", note, area({"queued": rates}, note), "tall")])


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> str:
    """The cells are markup."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="wide"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _meter(used: float, asked: float | None, words: str) -> str:
    if not asked:
        return f'<span class="meter"></span>{words}'
    look, percent = "failed" if used > asked * _TOLERATED_EXCESS else "running", min(100 * used / asked, 100)
    return f'<span class="meter"><i class="{look}" style="width:{percent:.0f}%"></i></span>{words}'


def _resources(uses: list[ResourceUse], *, in_python: bool) -> str:
    for_cpus, for_memory = (
        ("cpus={}", "memory={}") if in_python else ("request_cpus = {}", "request_memory = {}M")
    )

    def cells(each: ResourceUse) -> list[str]:
        asked, cpus, used_cpus = each["requested_memory_mib"], each["requested_cpus"], each["used_cpus"]
        kills = f" {_badge('failed', f'{killed:,} killed')}" if (killed := each["killed_for_memory"]) else ""
        of_asked = f" of {memory(asked)}" if asked else ", none requested"
        changes = [for_cpus.format(each["suggested_cpus"])] * (each["suggested_cpus"] != cpus)
        fits = asked and each["used_memory_mib"] <= asked <= _TOLERATED_WASTE * each["suggested_memory_mib"]
        if killed or not fits:
            changes.append(for_memory.format(each["suggested_memory_mib"]))
        return [
            text(each["nodes"]),
            f"{each['jobs']:,}",
            _meter(each["used_memory_mib"], asked, memory(each["used_memory_mib"]) + of_asked + kills),
            _meter(0, None, "too short to tell")
            if used_cpus is None
            else _meter(used_cpus, cpus, f"{used_cpus:.1f} of {cpus}"),
            "<br>".join(f"<code>{change}</code>" for change in changes) or "as it is",
        ]

    about = "<p>The most that any job used, against what it requested. A smaller request lets more run at once.</p>"
    headings = ("Nodes", "Jobs", "Memory", "CPUs", "Suggested request")
    return about + _table(headings, map(cells, uses), "resources") if uses else ""


def _cost(usage: list[Usage]) -> str:
    headings = (
        "Category",
        "Backend",
        "Starts",
        "Useful",
        "Own failures",
        "Lost to the system",
        "Cancelled",
        "Moved",
    )
    rows = [
        [
            text(row["category"] or "(none)"),
            text(row["backend"]),
            f"{row['starts']:,}",
            *(_core_time(row[share]) for share in SHARES),
            spell_size(row["bytes_moved"]) if row["bytes_moved"] else "0",
        ]
        for row in usage
    ]
    about = "<p>Core time is the time that jobs ran, times the CPUs that they requested.</p>"
    return about + _table(headings, rows, "cost") if rows else ""


def _allocations(usage: list[AllocationUsage]) -> str:
    rows = [
        [
            text(row["backend"]),
            f"{row['allocations']:,}",
            _core_time(row["core_seconds"]),
            _core_time(row["idle_core_seconds"]),
        ]
        for row in usage
    ]
    about = "<p>Short jobs were packed into allocations. The time that those stood idle comes on top.</p>"
    return (
        about + _table(("Backend", "Allocations", "Core time", "Of that, idle"), rows, "allocations")
        if rows
        else ""
    )


def _nodes(run: RunFigures) -> str:
    cut = f"<p>The table holds {MOST_ROWS:,} nodes, the most pressing first; <code>--json</code> has all.</p>"
    return (
        (cut if len(run.nodes) > MOST_ROWS else "")
        + '<div class="tools"><input type="search" placeholder="Search names, hosts and reasons" aria-label="Search">'
        '<select aria-label="State"><option value="">Any state</option></select><output></output></div>'
        + _table([f"<button>{heading}</button>" for heading in _COLUMNS], (), "nodes")
        + '<button id="more" hidden>Show more</button><noscript>This table needs JavaScript.</noscript>'
    )


def _packed_rows(run: RunFigures) -> str:
    """By column, with small whole numbers, since that is what packs well."""
    urgency = {state: rank for rank, state in enumerate(LOOKS)}
    nodes = sorted(run.nodes, key=lambda node: urgency[node.state])[:MOST_ROWS]
    rows = [row_of(run, node) for node in nodes]
    starts = [
        round((row["started"] + run.shifts.get(row["run_id"], 0) - run.span[0]) * 100)
        if row["started"]
        else -1
        for row in rows
    ]
    table = {
        "marks": {state: look.mark for state, look in LOOKS.items()},
        "labels": [box.label for box in run.folded.boxes],
        "box": [node.box for node in nodes],
        **{key: [row[key] for row in rows] for key in ("node", "state", "attempts", "host", "reason")},
        "startSteps": [later - earlier for earlier, later in pairwise([0, *starts])],
        "took": [-1 if row["seconds"] is None else round(row["seconds"] * 100) for row in rows],
        "cpu": [round(row["cpu_seconds"] * 100) if row["peak_memory_kib"] else -1 for row in rows],
        "memory": [round(row["peak_memory_kib"] / 1024) for row in rows],
    }
    return b64encode(gzip.compress(json.dumps(table, separators=(",", ":")).encode(), 6, mtime=0)).decode()
