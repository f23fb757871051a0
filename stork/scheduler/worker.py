"""Running one task on its thread."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count, islice

from stork import transfer
from stork.errors import Cancelled, NotFound, NoThread, PermanentError, TransferError, TransientError
from stork.scheduler import installation, retries
from stork.scheduler.complaints import complain, describe_fault
from stork.scheduler.dispatcher import Dispatcher
from stork.scheduler.ledger import Ledger
from stork.scheduler.tasks import Finished, Outcome, Setback, Task, Work
from stork.transfer import Attempt, Options, Result, Token
from stork.urls import Url

_LISTED_AT_ONCE = 5000
_UNEXPECTED_RETRIES = 2
_BRIEF_RETRIES, _BRIEF_SECONDS = 2, 2.0
_PROOF_OF_LIFE_SECONDS = 1.0  # a small upload is read whole before its host is even called


class Bandwidth:
    """A cap over all threads: each books the time that its bytes take, and waits for that time to pass."""

    _SAVED_UP = 0.1  # seconds, so that the pauses between files are not lost

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._booked_until = 0.0

    def spend(self, size: int, rate: int, is_cancelled: Callable[[], bool]) -> None:
        with self._lock:
            start = max(self._booked_until, time.monotonic() - self._SAVED_UP)
            self._booked_until = until = start + size / rate
        while (left := until - time.monotonic()) > 0:
            if is_cancelled():
                with self._lock:
                    self._booked_until -= min(left, size / rate)
                return
            time.sleep(min(left, 0.1))


class Worker:
    """Shared by all threads. It reaches the ledger only through `Dispatcher.ask`."""

    def __init__(self, ledger: Ledger, wake: Callable[[], None]) -> None:
        self.dispatcher = Dispatcher(self._perform, wake)
        self.is_outdated = False  # the package has changed, and a new scheduler must take over
        self._ledger = ledger
        self._bandwidth = Bandwidth()
        self._actions = {
            "copy": self._copy,
            "list": self._list,
            "remove": self._remove,
            "discard": self._discard,
        }

    def _perform(self, task: Task) -> Outcome:
        task.began = time.monotonic()
        outcome = self._try(task)
        if self._is_worth_a_brief_retry(outcome):
            with suppress(ImportError):  # the queue's own retry follows
                outcome = self._retry_briefly(task)
        has_failed = isinstance(outcome, Setback) and outcome.due is None
        if has_failed and task.action == "copy" and task.touched and not _is_worth_keeping(task):
            with suppress(Exception):  # it stays `touched`, for `stork rm`
                self._discard(task)
        return outcome

    def _try(self, task: Task) -> Outcome:
        try:
            if task.is_unwanted:
                raise Cancelled("removed")
            return Finished(task, self._actions[task.action](task))
        except TransferError as error:
            failure = error.with_traceback(None)
        except Exception as error:
            failure = self._unexpected(task, error)
        return retries.judge(task, failure, self.dispatcher.settings)

    def _unexpected(self, task: Task, error: Exception) -> TransferError:
        if installation.has_changed():
            self.is_outdated = True
            self.dispatcher.stop()
            return Cancelled("dagman was upgraded")
        if isinstance(error, ImportError):
            return PermanentError(f"{error.name or 'a module'} cannot be imported: install dagman again")
        if isinstance(error, RuntimeError) and "start new thread" in str(error):
            return NoThread()
        complain(f"request {task.work.id}: {describe_fault(error)}")
        kind = PermanentError if task.history.failures >= _UNEXPECTED_RETRIES else TransientError
        return kind(f"an unexpected {type(error).__name__}; the scheduler's log says where")

    def _is_worth_a_brief_retry(self, outcome: Outcome) -> bool:
        """Half of the attempts are kept for trouble that lasts."""
        if isinstance(outcome, Finished) or not outcome.due:
            return False
        task, error = outcome.task, outcome.error
        return (
            type(error) is TransientError
            and not retries.asked_wait(error)
            and len(task.routes) == 1
            and not task.probes
            and task.history.waits <= 1
            and task.history.failures < retries.attempts_allowed(task, self.dispatcher.settings) // 2
            and time.monotonic() - task.began < _BRIEF_SECONDS
        )

    def _retry_briefly(self, task: Task) -> Outcome:
        import tenacity

        def again() -> Outcome:
            task.history = task.history._replace(waits=0)
            return self._try(task)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(self._is_worth_a_brief_retry),
            stop=tenacity.stop_after_attempt(_BRIEF_RETRIES),
            wait=tenacity.wait_random_exponential(self.dispatcher.settings.retry_delay / 4, max=0.5),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        return retrying(again)

    def _copy(self, task: Task) -> Result:
        work = task.work
        whole = work.routes[task.route].source
        assert whole
        source, destination = transfer.source_of(whole, task.name), task.destination()
        if len(work.routes) > 1:
            self._change_protocol(task, destination)
        task.position, was_touched = 0, task.touched
        task.attempt = Attempt(
            work.pool,
            source,
            destination,
            self._options(work),
            tag=task.tag,
            token=task.token,
            save=partial(self._save, task),
            progress=partial(self._progress, task),
        )
        try:
            if work.removed:  # since `_try` looked, and before there was an attempt to cancel
                raise Cancelled("removed")
            return task.attempt.run()
        except TransferError as error:
            has_open_upload = "upload" in (task.token or ())  # S3 opens one before it takes any data
            if not task.attempt.has_reached_destination:
                task.touched = was_touched
            elif has_open_upload or (error.url != source and not isinstance(error, PermanentError)):
                task.touched = True
            raise
        finally:
            task.attempt = None

    def _options(self, work: Work) -> Options:
        request, settings = work.request, self.dispatcher.settings
        if work.options and work.options[0] is settings:
            return work.options[1]
        options = Options(
            verify_size=request.verify_filesize,
            verify_checksum=request.verify_checksum,
            checksum=request.checksum,
            sync_only=request.sync_only,
            if_exists=request.if_exists,
            stall_seconds=settings.stall_timeout,
            trickle_seconds=settings.trickle_timeout,
            trickle_bytes=settings.trickle_size,
            restart_in=request.restart_in,
            step=_step_under(settings.bandwidth, settings.max_transfers),
            sync_in_groups=True,
        )
        work.options = settings, options
        return options

    def _change_protocol(self, task: Task, destination: Url) -> None:
        """What was written by one protocol is not built on by another, which may lead to another store."""
        if task.history.scheme not in ("", destination.scheme):
            with suppress(TransferError):
                self._discard(task)
            task.token = None
        task.history = task.history._replace(scheme=destination.scheme)

    def _save(self, task: Task, token: Token) -> None:
        task.token = token or None
        self.dispatcher.ask(partial(self._ledger.save_token, task))

    def _progress(self, task: Task, position: int, size: int | None, moved: int) -> None:
        task.touched = True
        if task.lot is not None and (needed := max(position, size or 0)) > task.claimed:
            wished = needed if size else 2 * needed
            task.claimed, refusal = self.dispatcher.ask(
                partial(self._ledger.lots.claim, task, needed, wished)
            )
            if refusal:
                raise PermanentError(refusal, task.destination())
        if moved and (rate := self.dispatcher.settings.bandwidth):
            self._bandwidth.spend(moved, rate, lambda: task.is_unwanted)
        task.position, task.size = position, size
        task.moved += moved
        if task.probes and moved and time.monotonic() - task.began > _PROOF_OF_LIFE_SECONDS:
            self.dispatcher.host_answers(task)

    def _list(self, task: Task) -> None:
        """The names go to the database in parts, and become tasks when the listing is whole."""
        work = task.work
        source, destination, *_ = work.routes[task.route]
        assert source
        listed = transfer.list_files(work.pool, source, destination, work.request.recursive_copy)
        for part in count():
            with transfer.cancelling_when(lambda: work.removed):
                files = [(os.fsencode(name), size) for name, size in islice(listed, _LISTED_AT_ONCE)]
            self.dispatcher.ask(partial(self._ledger.add_listed, task, files, part == 0))
            if work.removed or len(files) < _LISTED_AT_ONCE:
                return

    def _remove(self, task: Task) -> None:
        work = task.work
        with transfer.cancelling_when(lambda: work.removed):
            transfer.remove(work.pool, work.routes[0].destination, work.request.recursive_copy)
        transfer.sync_folder(work.routes[0].destination.parent)

    def _discard(self, task: Task) -> None:
        work = task.work
        scheme = task.history.scheme
        route = next((one for one in work.routes if one.destination.scheme == scheme), work.routes[0])
        transfer.discard(work.pool, work.destination(route, task.name), task.tag, task.token)
        task.touched, task.token = False, None


def _step_under(bandwidth: int, transfers: int) -> int | None:
    """What each transfer may move in a second when all of them share the cap."""
    return max(1, bandwidth // transfers) if bandwidth else None


def _is_worth_keeping(failed: Task) -> bool:
    """Whether a retry could build on its partial file, as after an outage or a token that has expired."""
    error = failed.errors[-1]
    is_hopeless = isinstance(error, NotFound) or (
        isinstance(error, PermanentError) and error.url == failed.destination()
    )
    return bool(failed.token) and not is_hopeless
