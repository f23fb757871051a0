"""What a failure means for a task: another attempt, when, and by which route."""

import time

from dagman.common.back_off import back_off, jittered
from dagman.common.transfer_errors import (
    Cancelled,
    HostDown,
    NoSpace,
    NoThread,
    PermanentError,
    TransferError,
    TransientError,
)
from dagman.common.units import spell_duration
from stork.scheduler.tasks import FailedTry, QueueTask
from stork.settings import StorkSettings

LONGEST_WAIT = 600.0
LONGEST_WAIT_FOR_ROOM = 60.0
LONGEST_RETRY_AFTER = 86400.0
_WITHOUT_THREADS = 4  # attempts: a limit on processes seldom lifts by itself


def retry_wait(first: float, factor: int, count: int, longest: float) -> float:
    """A first wait of under a second shortens the longest in proportion."""
    return jittered(back_off(first, count, max(first, longest * min(first, 1)), factor=factor))


def attempts_allowed(task: QueueTask, settings: StorkSettings) -> int:
    own = task.work.request.max_retry if task.action != "discard" else None
    return own or settings.max_retry


def asked_wait(error: TransferError) -> float:
    asked = error.retry_after if isinstance(error, TransientError) else None
    return min(asked or 0, LONGEST_RETRY_AFTER)


def record_failure(task: QueueTask, error: TransferError, settings: StorkSettings) -> FailedTry:
    """Write the failure into the task's history, and say when it may go again."""
    if isinstance(error, Cancelled):
        return FailedTry(task, error, 0)
    is_own_host = error.url and error.url.host_key in task.routes[task.route].hosts
    if isinstance(error, HostDown) and not is_own_host:  # as after a redirect: no outage would delay it
        error = TransientError(error.reason, error.url)
    history = task.history
    task.errors.append(error)
    if isinstance(error, NoSpace) and history.waited_for_room >= settings.host_patience:
        reason = f"{error.reason} (for {spell_duration(history.waited_for_room)})"
        return FailedTry(task, NoSpace(reason, error.url), None)
    if task.token and task.position > history.furthest and task.moved:
        # A link that breaks every few minutes still gets a large file through.
        history = history._replace(failures=0, waits=0, furthest=task.position, waited_for_room=0)
    elif _counts(task, error):
        history = history._replace(failures=history.failures + 1)
    if isinstance(error, PermanentError):
        history = history._replace(spent=history.spent | 1 << task.route)
    task.history = history._replace(route=task.route + (not isinstance(error, NoSpace)))
    routes = task.open_routes()
    task.history = task.history._replace(route=routes[0] if routes else 0)
    allowed = attempts_allowed(task, settings)
    if isinstance(error, NoThread):
        allowed = min(allowed, _WITHOUT_THREADS)
    if not routes or history.failures >= allowed:
        return FailedTry(task, error, None)
    if isinstance(error, (HostDown, PermanentError)) or routes[0] > task.route:
        return FailedTry(task, error, 0)
    longest = LONGEST_WAIT_FOR_ROOM if isinstance(error, NoSpace) else LONGEST_WAIT
    wait = retry_wait(settings.retry_delay, 3, history.waits, longest)
    task.history = task.history._replace(waits=history.waits + 1)
    if isinstance(error, NoSpace):
        task.history = task.history._replace(waited_for_room=history.waited_for_room + wait)
    return FailedTry(task, error, time.monotonic() + max(wait, asked_wait(error)))


def _counts(task: QueueTask, error: TransferError) -> bool:
    if isinstance(error, HostDown):
        # An outage is nobody's fault, but whoever sets max_retry on a request means it to end.
        return bool(task.work.request.max_retry and task.action != "discard")
    return isinstance(error, TransientError)
