"""Running one task on its thread."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain, count, islice
from typing import NamedTuple

from dagman.common.system_errors import installation_has_changed
from dagman.common.transfer_errors import (
    Cancelled,
    NotFound,
    NothingMatches,
    NoThread,
    PermanentError,
    TransferError,
    TransientError,
)
from stork.protocols.driver import Token
from stork.protocols.errors import SourceChanged, already_there
from stork.scheduler import retries
from stork.scheduler.dispatcher import TransferDispatcher
from stork.scheduler.log import describe_fault, log_error
from stork.scheduler.task_store import TaskStore
from stork.scheduler.tasks import FailedTry, Finished, Outcome, QueueTask, Work
from stork.transfer import compare, deleting, folders
from stork.transfer.bandwidth import Bandwidth
from stork.transfer.driver_cache import cancelling_when
from stork.transfer.file_copy import FileCopy, discard
from stork.transfer.folders import ListedFile, Listing
from stork.transfer.options import CopyOptions, CopyResult
from stork.urls import Url

_LISTED_AT_ONCE = 5000
_UNEXPECTED_RETRIES = 2
_BRIEF_RETRIES, _BRIEF_SECONDS = 2, 2.0
_PROOF_OF_LIFE_SECONDS = 1.0  # a small upload is read whole before its host is even called


class TaskRunner:
    """Shared by all threads. It reaches the task store only through `TransferDispatcher.ask`."""

    def __init__(self, task_store: TaskStore, wake: Callable[[], None]) -> None:
        self.dispatcher = TransferDispatcher(self._perform, wake)
        self.is_outdated = False  # the package has changed, and a new scheduler must take over
        self._task_store = task_store
        self._bandwidth = Bandwidth()
        self._actions = {
            "compare": self._compare,
            "delete_source": self._delete_source,
            "prune": self._prune,
            "list": self._list,
            "remove": self._remove,
            "discard": self._discard,
        }

    def _perform(self, task: QueueTask) -> Outcome:
        task.began = time.monotonic()
        outcome = self._try(task)
        if self._is_worth_a_brief_retry(outcome):
            with suppress(ImportError):  # the queue's own retry follows
                outcome = self._retry_briefly(task)
        has_failed = isinstance(outcome, FailedTry) and outcome.due is None
        if has_failed and task.action == "copy" and task.touched and not _is_worth_keeping(task):
            with suppress(Exception):  # it stays `touched`, for `stork rm`
                self._discard(task)
        return outcome

    def _try(self, task: QueueTask) -> Outcome:
        try:
            if task.is_unwanted:
                raise Cancelled("removed")
            if task.action == "copy":
                return Finished(task, self._copy(task))
            with cancelling_when(lambda: task.is_unwanted):
                return self._actions[task.action](task)
        except TransferError as error:
            failure = error.with_traceback(None)
        except Exception as error:
            failure = self._unexpected(task, error)
        return retries.record_failure(task, failure, self.dispatcher.settings)

    def _unexpected(self, task: QueueTask, error: Exception) -> TransferError:
        if installation_has_changed():
            self.is_outdated = True
            self.dispatcher.stop()
            return Cancelled("dagman was upgraded")
        if isinstance(error, ImportError):
            return PermanentError(f"{error.name or 'a module'} cannot be imported: install dagman again")
        if isinstance(error, RuntimeError) and "start new thread" in str(error):
            return NoThread()
        log_error(f"request {task.work.id}: {describe_fault(error)}")
        kind = PermanentError if task.history.failures >= _UNEXPECTED_RETRIES else TransientError
        return kind(f"an unexpected {type(error).__name__}; the scheduler's log says where")

    def _is_worth_a_brief_retry(self, outcome: Outcome) -> bool:
        """Half of the attempts are kept for trouble that lasts."""
        if isinstance(outcome, Finished) or not outcome.due:
            return False
        task, error = outcome.task, outcome.error
        return (
            type(error) in (TransientError, SourceChanged)
            and not retries.asked_wait(error)
            and len(task.routes) == 1
            and not task.probes
            and task.history.waits <= 1
            and task.history.failures < retries.attempts_allowed(task, self.dispatcher.settings) // 2
            and time.monotonic() - task.began < _BRIEF_SECONDS
        )

    def _retry_briefly(self, task: QueueTask) -> Outcome:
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

    def _copy(self, task: QueueTask) -> CopyResult:
        work = task.work
        source, destination = task.source(), task.destination()
        if len(work.routes) > 1:
            self._change_protocol(task, destination)
        task.position, was_touched = 0, task.touched
        task.attempt = FileCopy(
            work.drivers,
            source,
            destination,
            self._options(work),
            tag=task.tag,
            token=task.token,
            save=partial(self._save, task),
            progress=partial(self._progress, task),
            widest_mode=task.widest_mode,
            known=task.known,
            slots=_StreamSlots(self.dispatcher, task),
            may_have_begun=task.touched or bool(task.token),
            upcoming=partial(self.dispatcher.upcoming_sources, task),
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
            if work.request.rival and error.reason == already_there().reason:
                error.reason = (
                    f"request {work.request.rival} has put another source's file here. "
                    "Copy this one to another name, or name the file in the destination to replace it."
                )
            raise
        finally:
            task.attempt = None

    def _options(self, work: Work) -> CopyOptions:
        settings = self.dispatcher.settings
        if not work.options or work.options[0] is not settings:
            work.options = settings, work.request.options(settings)
        return work.options[1]

    def _change_protocol(self, task: QueueTask, destination: Url) -> None:
        """What was written by one protocol is not built on by another, which may lead to another store."""
        if task.history.scheme not in ("", destination.scheme):
            with suppress(TransferError):
                self._discard(task)
            task.token = None
        task.history = task.history._replace(scheme=destination.scheme)

    def _save(self, task: QueueTask, token: Token) -> None:
        task.token = token or None
        self.dispatcher.ask(partial(self._task_store.save_token, task))

    def _progress(self, task: QueueTask, position: int, size: int | None, moved: int) -> None:
        task.touched = True
        if task.lot is not None and (needed := max(position, size or 0)) > task.claimed:
            wished = needed if size else 2 * needed
            task.claimed, refusal = self.dispatcher.ask(
                partial(self._task_store.lots.claim, task, needed, wished)
            )
            if refusal:
                raise PermanentError(refusal, task.destination())
        if moved and (rate := self.dispatcher.settings.bandwidth):
            self._bandwidth.spend(moved, rate, lambda: task.is_unwanted)
        if moved and (bandwidth := task.work.bandwidth):
            bandwidth.spend(moved, task.work.request.bwlimit, lambda: task.is_unwanted)
        task.position, task.size = position, size
        task.moved += moved
        if task.probes and moved and time.monotonic() - task.began > _PROOF_OF_LIFE_SECONDS:
            self.dispatcher.host_answers(task)

    def _list(self, task: QueueTask) -> Finished:
        """The names go to the database in parts, and become tasks when the listing is whole."""
        work, request = task.work, task.work.request
        source, destination, *_ = work.routes[task.route]
        assert source
        is_check = request.dap_type == "check"
        listing = Listing(
            work.drivers,
            source,
            destination,
            request.recursive_copy,
            request.filters(),
            links=request.links(),
            make_folders=not is_check,
            looks_for_hidden=is_check or request.leaves_same_files,
        )
        listed = chain(listing, self._extras(task) if is_check and not request.one_way else ())
        if task.token:
            listed = chain(_only(listed, set(task.token["only"])))
        for part in count():
            files = list(islice(listed, _LISTED_AT_ONCE))
            if not (files or part or task.token) and task.route:
                raise NotFound(f"is empty, and {work.routes[0].source} could not be listed", source)
            self.dispatcher.ask(partial(self._task_store.add_listed, task, files, part == 0))
            if work.removed or len(files) < _LISTED_AT_ONCE:
                break
        return Finished(task, note=listing.note())

    def _extras(self, task: QueueTask) -> Iterator[ListedFile]:
        work, source = task.work, task.source()
        destination = work.routes[0].destination
        may_be_tree = work.request.recursive_copy and not source.has_wildcard
        if may_be_tree and folders.is_tree(work.drivers, source, True):
            for path in deleting.extras(work.drivers, source, destination, work.request.filters(), "follow"):
                if not path.endswith("/"):
                    yield ListedFile(
                        path, problem=PermanentError("is not in the source", destination.below(path))
                    )

    def _compare(self, task: QueueTask) -> Finished:
        work = task.work
        ends = task.source(), task.destination()
        return Finished(
            task,
            CopyResult(compare.check(work.drivers, *ends, self._options(work), work.request.size_only), 0),
        )

    def _delete_source(self, task: QueueTask) -> Finished:
        assert task.token
        deleting.delete_source(
            task.work.drivers, task.source(), task.destination(), task.token["state"], task.token["size"]
        )
        return Finished(task)

    def _prune(self, task: QueueTask) -> Finished:
        work, request = task.work, task.work.request
        only = None if request.deletions is None else set(request.deletions)
        if only is not None and not only:
            return Finished(task)
        deleted = deleting.prune(
            work.drivers,
            task.source(),
            work.routes[0].destination,
            request.filters(),
            only,
            request.backups(),
            request.uploads_folder,
        )
        return Finished(task, deleted=sum(1 for _ in deleted))

    def _remove(self, task: QueueTask) -> Finished:
        work = task.work
        deleting.remove(work.drivers, work.routes[0].destination, work.request.recursive_copy)
        return Finished(task)

    def _discard(self, task: QueueTask) -> Finished:
        work = task.work
        scheme = task.history.scheme
        route = next((one for one in work.routes if one.destination.scheme == scheme), work.routes[0])
        discard(work.drivers, work.destination(route, task.name), task.tag, task.token)
        task.touched, task.token = False, None
        return Finished(task)


class _StreamSlots(NamedTuple):
    """The `Slots` of a task."""

    dispatcher: TransferDispatcher
    task: QueueTask

    def take(self) -> bool:
        return self.dispatcher.take_stream(self.task)

    def give_back(self) -> None:
        self.dispatcher.give_back_stream(self.task)


def _only(listed: Iterable[ListedFile], paths: set[str]) -> Iterator[ListedFile]:
    """The entries at these paths and below them. All are below the empty path."""
    with suppress(NothingMatches):
        for one in listed:
            if "" in paths or not paths.isdisjoint(accumulate(one.name.split("/"), "{}/{}".format)):
                yield one


def _is_worth_keeping(failed: QueueTask) -> bool:
    """Whether a retry could build on its partial file, as after an outage or a token that has expired."""
    error = failed.errors[-1]
    is_hopeless = isinstance(error, NotFound) or (
        isinstance(error, PermanentError) and error.url == failed.destination()
    )
    return bool(failed.token) and not is_hopeless
