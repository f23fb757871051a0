"""Charts over the time of a run. Shapes stretch with the page, and words are HTML beside them, so they do not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import compress

from dagman.common.problems import printable
from dagman.common.units import plural, spell_duration
from dagman.journal.attempts import Step
from dagman.views.report.figures import NodeFigures, RunFigures
from dagman.views.report.series import BINS, Stretch, binned, peak

_MOST_BARS = 60  # in one row; more are drawn as their number over time
_TICKS = (
    0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200
)  # fmt: skip
_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))
_MOST_TICKS = 7
_LETTER_PERCENT = 0.8  # of the chart's width
_LOOKS = {"succeeded": "done", "": "running", "evicted": "held", "lost": "held", "cancelled": "blocked"}


def text(value: object) -> str:
    return escape(printable(str(value)))


def lane(label: str, note: str, plot: str, kind: str = "") -> str:
    """`plot` is markup."""
    words = f'<b title="{text(label)}">{text(label)}</b>' + (f"<small>{text(note)}</small>" if note else "")
    return f'<div class="lane {kind}"><div class="label">{words}</div><div class="plot">{plot}</div></div>'


def with_axis(run: RunFigures, lanes: Sequence[str]) -> str:
    length = run.span[1] - run.span[0]
    days = 86400 * (length // (86400 * _MOST_TICKS) + 1)
    step = next((each for each in _TICKS if length / each <= _MOST_TICKS), days)
    seconds, unit = next((each for each in _UNITS if each[0] <= step), _UNITS[-1])
    ticks = "".join(
        f'<span style="left:{100 * count * step / length:.2f}%">{count * step / seconds:g}{unit}</span>'
        for count in range(int(0.95 * length / step) + 1)
    )
    axis = lane("", "", ticks, "axis")
    return f'<div class="chart" style="--tick:{100 * step / length:.3f}%">{"".join(lanes)}{axis}</div>'


def area(layers: dict[str, Sequence[float]], description: str) -> str:
    """Each layer by its class. That of "limit" is a line."""
    top = max(map(max, layers.values())) or 1
    paths = []
    for kind, levels in layers.items():
        heights = [round(100 - 92 * level / top, 1) for level in levels]
        steps = "".join(f"H{at}V{y:g}" for at, y in enumerate(heights) if at and y != heights[at - 1])
        line = f"{heights[0]:g}{steps}H{BINS}"
        paths.append(
            f'<path class="{kind}" d="{f"M0 {line}" if kind == "limit" else f"M0 100V{line}V100z"}"/>'
        )
    return (
        f'<svg viewBox="0 0 {BINS} 100" preserveAspectRatio="none" role="img" aria-label="{text(description)}">'
        f"{''.join(paths)}</svg>"
    )


def timeline(run: RunFigures) -> str:
    members: defaultdict[int, list[NodeFigures]] = defaultdict(list)
    for node in run.nodes:
        members[node.box].append(node)
    critical = {node.box for node in run.critical_path}
    rows = []
    for number, box in enumerate(run.folded.boxes):
        steps = [
            (node.name, step)
            for node in members[number]
            for attempt in node.attempts
            for step in attempt.steps
            if step.started and (step.part != "subdag" or len(members[number]) == 1)
        ]
        if steps:
            label = box.label + " ◆" * (number in critical)
            first = min(step.started for _, step in steps)
            rows.append((first, _box_lane(run, label, len(members[number]), steps)))
    return with_axis(run, [_critical_lane(run), *(row for _, row in sorted(rows))]) if rows else ""


def _box_lane(run: RunFigures, label: str, nodes: int, steps: list[tuple[str, Step]]) -> str:
    now = run.replayed.now
    stretches: list[Stretch] = [(step.started, step.ended or now, 1) for _, step in steps]
    if nodes == 1 and len(steps) <= _MOST_BARS and peak(stretches) <= 1:
        return lane(label, "", "".join(bar for name, step in steps for bar in _bars(run, name, step)))
    looks = [_LOOKS.get(step.outcome, "failed") for _, step in steps]
    # Each layer lies over the one before, which therefore includes it.
    stacked = {"done": set(looks), "held": {"held", "failed"}, "failed": {"failed"}}
    layers: dict[str, Sequence[float]] = {
        kind: binned(compress(stretches, map(included.__contains__, looks)), *run.span)
        for kind, included in stacked.items()
    }
    note = f"{nodes:,} nodes, " * (nodes > 1) + f"up to {peak(stretches):,.0f} at once"
    return lane(label, note, area(layers, f"{label}: {note}"), "crowd")


def _bars(run: RunFigures, name: str, step: Step) -> Iterator[str]:
    if step.started > step.queued:
        yield _bar(run, "wait", step.queued, step.started, f"{name} was queued")
    what = name if step.part in ("job", "subdag") else f"{name}, {step.part.upper()} script"
    end = step.reason or step.outcome or "running"
    yield _bar(run, _LOOKS.get(step.outcome, "failed"), step.started, step.ended, f"{what}: {end}")


def _bar(run: RunFigures, kind: str, began: float, ended: float, title: str, words: str = "") -> str:
    start, end = run.span
    seconds = (ended or end) - began
    left, width = (100 * each / (end - start) for each in (began - start, seconds))
    tip = f"{text(title)}, {spell_duration(seconds)}"
    return (
        f'<i class="bar {kind}" style="left:{left:.2f}%;width:{width:.2f}%" title="{tip}">'
        f"{text(words) if width > _LETTER_PERCENT * len(words) else ''}</i>"
    )


def _critical_lane(run: RunFigures) -> str:
    """A long path is drawn in stretches of several nodes."""
    path, bars = run.critical_path, []
    stride = len(path) // _MOST_BARS + 1
    for at in range(0, len(path), stride):
        nodes = path[at : at + stride]
        first, last = nodes[0].attempts[0], nodes[-1].attempts[-1]
        began = next((step.started for step in first.steps if step.started), first.began)
        ready = path[at - 1].attempts[-1].ended if at else run.span[0]
        bars.append(_bar(run, "wait", ready, began, f"{nodes[0].name} waited for a slot"))
        name = nodes[0].name if len(nodes) == 1 else f"{nodes[0].name} to {nodes[-1].name}"
        bars.append(_bar(run, "critical", began, last.ended, name, name))
    return lane("Critical path ◆", plural(len(path), "node"), "".join(bars), "path")
