"""HTCondor's command-line tools, aimed at the jobs of one run."""

import errno
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

from dagman._backends.base.commands import Answer, CommandProcess
from dagman._backends.htcondor.description import RUN_ATTRIBUTE, TAG_ATTRIBUTE
from dagman._backends.htcondor.folder import note_process
from dagman._backends.htcondor.log import Record
from dagman._backends.htcondor.settings import HTCondorSettings
from dagman.common.problems import DagmanError
from dagman.common.stand_in_mark import real_command
from dagman.language.classad import literal

Order = Literal["cancel", "withdraw", "hold", "release"]

TOOLS = tuple(f"condor_{name}" for name in ("submit", "q", "history", "rm", "hold", "release", "config_val"))

# The reasons come back in the log, so a later manager too can tell who removed a job, and why.
CANCELLED = "removed by dag"
WITHDRAWN = "taken back by dag before it began"
ORDERS: dict[Order, tuple[str, str, str]] = {
    "cancel": ("condor_rm", CANCELLED, "!member(JobStatus, {3, 4})"),
    "withdraw": ("condor_rm", WITHDRAWN, "JobStatus == 1 && (NumJobStarts ?: 0) == 0"),
    "hold": ("condor_hold", "held by dag hold", "!member(JobStatus, {3, 4, 5})"),
    "release": ("condor_release", "released by dag release", "JobStatus == 5"),
}
_STATE = (
    f"{TAG_ATTRIBUTE},ClusterId,ProcId,JobStatus,RemoteHost,LastRejMatchReason,HoldReason,HoldReasonCode,"
    "HoldReasonSubCode,RemoveReason,ExitBySignal,ExitCode,ExitSignal,RemoteUserCpu,RemoteSysCpu,TransferringInput"
)
_TAGS_AT_ONCE = 2000  # an argument may hold 128 KiB
_TIMEOUT_SECONDS = 600

_NEVER_CONNECTED = re.compile(r"Can't find address of|Failed to connect to (?:local )?queue manager")
# condor_submit has the first and the last on its standard output.
_NO_CREDENTIAL = re.compile(
    r"(?s)Failed to process job credential.*?(?=; BAILING OUT|\Z)|proxy has expired|proxy lifetime too short"
)
_ASKS_FOR_A_VISIT = "Please visit: "
_NO_SUCH_SCHEDD = re.compile(r"Can't find address of")
_LOGIN_REFUSED = re.compile(r"AUTHENTICATE:|DENIED")
# The tools say this whether no job matched or they failed. A failure also has a line such as "CEDAR:6001:...".
_NOT_ALL_FOUND = re.compile(r"Couldn't find/\w+ all jobs matching constraint")
_ERROR_WITH_CODE = re.compile(r"^[\w:]+:-?[1-9]\d*:", re.M)
_FILE_CHECK = re.compile(r"executable file|Can't open \"", re.I)
_OVER_A_LIMIT = re.compile(r"would exceed MAX_JOBS_\w+")
# What condor_submit says when the connection breaks. If the schedd refuses, a further line gives its reason.
_CUT_OFF = re.compile(
    r"(?:\s*ERROR: Failed (?:to (?:commit job submission|create cluster|create proc|queue job)|submission for).*"
    rf"|\s*ERROR: Failed to set .*\({errno.ETIMEDOUT}\)"
    r"|\s*(?:CEDAR|SECMAN|AUTHENTICATE):.*)*\s*"
)


class NoAnswer(DagmanError):
    """The schedd could not be asked. What we asked for was not done, or can safely be asked again."""


class NoAccess(NoAnswer):
    """The schedd is not known or will not let us in. HTCondor says the same of one that is starting or down."""


class LoginRefused(NoAccess):
    """As after the user's token or ticket has expired. An overloaded schedd can cause it too."""


class NoCredential(NoAnswer):
    """A proxy, ticket or token that these jobs need is missing or has expired. None of them was taken."""


class MaybeSubmitted(NoAnswer):
    """The schedd may have taken the jobs all the same."""


class Rejected(Exception):
    """None of the jobs was taken, because of at least one of them."""


class FailedFileCheck(Rejected):
    """DAGMan submits such a job, since it checks no files. The pool then holds it."""


class OverLimit(Rejected):
    """There is no room for so many jobs now."""


class Schedd:
    def __init__(self, settings: HTCondorSettings, run_id: str, meanwhile: Callable[[], object]) -> None:
        """`meanwhile` is called again and again while a tool runs. If it raises, the tool is left to finish."""
        self._address = [
            *(("-name", settings.schedd) if settings.schedd else ()),
            *(("-pool", settings.pool) if settings.pool else ()),
        ]
        # The job router and the grid universe make copies of a job, with our attributes, and look after them.
        self._ours = (
            f"{RUN_ATTRIBUTE} =?= {literal(run_id)}"
            " && isUndefined(RoutedFromJobId) && isUndefined(SubmitterGlobalJobId)"
        )
        self._meanwhile = meanwhile

    def submit(self, text: str, lock: int) -> int:
        """Returns the cluster. condor_submit inherits the descriptor `lock`."""
        # As under DAGMan, a missing input holds its job when that starts, so that it can be mended.
        command = ["condor_submit", *self._address, "-terse", "-disable", "-allow-crlf-script", "-"]
        answer = self._run(command, text, lock)
        note_process(lock, 0)
        if found := re.search(r"^(\d+)\.\d+ - \d+\.\d+$", answer.output, re.M):
            return int(found[1])
        if found := _NO_CREDENTIAL.search(f"{answer.output}\n{answer.errors}"):
            raise NoCredential(f"condor_submit: {' '.join(found[0].split())[:1000]}")
        if _ASKS_FOR_A_VISIT in answer.output:  # the link is for the user's eyes only
            raise NoCredential(
                "condor_submit wants a login for a token, and shows the link if you run it yourself"
            )
        if _NEVER_CONNECTED.search(answer.errors):
            if _NO_SUCH_SCHEDD.search(answer.errors):
                raise NoAccess(f"condor_submit: {_words(answer)}")
            raise _failure("condor_submit", answer)
        if found := _OVER_A_LIMIT.search(answer.errors):
            raise OverLimit(f"The schedd takes no more jobs for now: they {found[0]}.")
        errors = re.sub(r"(?m)^WARNING.*", "", answer.errors)
        if answer.code != 1 or _CUT_OFF.fullmatch(errors):
            raise MaybeSubmitted(f"condor_submit: {_words(answer)}")
        rejection = FailedFileCheck if _FILE_CHECK.search(errors) else Rejected
        raise rejection(f"condor_submit refused it: {_words(answer._replace(errors=errors))}")

    def order(self, order: Order, tags: Sequence[str]) -> None:
        program, reason, condition = ORDERS[order]
        for chosen, _ in _choose(tags):
            # A factory's own ad has the tag of its first job, and to remove that would remove them all.
            self._act(program, reason, f"ProcId >= 0 && {condition} && {chosen}")

    def remove_factory(self, cluster: int) -> None:
        self._act("condor_rm", CANCELLED, f"ClusterId == {cluster}")

    def queue(self) -> list[Record]:
        return self._ask(["condor_q", "-attributes", _STATE], "true")

    def whole_ads(self, tags: Sequence[str]) -> list[Record]:
        return [ad for chosen, _ in _choose(tags) for ad in self._ask(["condor_q"], chosen)]

    def factories(self) -> set[int]:
        """The clusters that are still to add jobs to the queue."""
        return {
            ad["ClusterId"] for ad in self._ask(["condor_q", "-factory", "-attributes", "ClusterId"], "true")
        }

    def history(self, tags: Sequence[str]) -> list[Record]:
        ads = []
        for chosen, count in _choose(tags):
            try:
                ads += self._ask(["condor_history", "-attributes", _STATE, "-match", str(count)], chosen)
            except NoAnswer as error:
                if not re.search(r"HISTORY is (?:unset|not defined)|[Nn]o history file", str(error)):
                    raise
        return ads

    def configuration(self, *patterns: str) -> dict[str, str]:
        """This machine's settings whose names hold one of the patterns."""
        answer = self._run(["condor_config_val", "-dump", "-expand", *patterns])
        if answer.code < 0:  # killed, as for want of memory
            raise NoAnswer(f"condor_config_val: {_words(answer)}")
        return {name.upper(): text for name, text in re.findall(r"(?m)^([\w.]+) = (.+)$", answer.output)}

    def _act(self, program: str, reason: str, constraint: str) -> None:
        answer = self._run(
            [program, *self._address, "-reason", reason, "-constraint", f"{self._ours} && {constraint}"]
        )
        # That no job matches is no failure. Whether an order had its effect is seen in the log.
        if answer.code and (
            _ERROR_WITH_CODE.search(answer.errors) or not _NOT_ALL_FOUND.search(answer.errors)
        ):
            cause = _NOT_ALL_FOUND.split(answer.errors)[0]  # without our long constraint
            raise _failure(program, answer._replace(errors=cause))

    def _ask(self, command: list[str], constraint: str) -> list[Record]:
        answer = self._run(
            [*command, *self._address, "-json", "-constraint", f"{self._ours} && {constraint}"]
        )
        if not answer.code and "Failed to fetch ads" not in answer.errors:
            with suppress(ValueError):
                return list(json.loads(answer.output.strip() or "[]", strict=False))
        raise _failure(command[0], answer)

    def _run(self, words: list[str], text: str = "", lock: int | None = None) -> Answer:
        command = None
        try:
            command = CommandProcess(
                [real_command(words[0]) or words[0], *words[1:]],
                given=text,
                pass_fds=() if lock is None else (lock,),
            )
            if lock is not None:
                note_process(lock, command.pid)
            return command.wait(_TIMEOUT_SECONDS, self._meanwhile)
        except OSError as error:
            failure = MaybeSubmitted if text and command else NoAnswer
            raise failure(f"cannot run {words[0]}: {error.strerror}") from None


def _words(answer: Answer) -> str:
    text = answer.errors.partition("Extra Info:")[0] or answer.output
    return " ".join(text.replace("ERROR: ", "").split())[:1000] or f"it ended with code {answer.code}"


def _failure(program: str, answer: Answer) -> NoAnswer:
    return (LoginRefused if _LOGIN_REFUSED.search(answer.errors) else NoAnswer)(
        f"{program}: {_words(answer)}"
    )


def _choose(tags: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Constraints that together match these launches, each with how many it matches."""
    for start in range(0, len(tags), _TAGS_AT_ONCE):
        some = tags[start : start + _TAGS_AT_ONCE]
        yield f'stringListMember({TAG_ATTRIBUTE}, "{",".join(some)}")', len(some)
