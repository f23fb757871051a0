"""Reading +PreCmd and +PostCmd, and the attributes that go with them, from a job's ad."""

from contextlib import suppress

from dagman._backends.worker.protocol import Hook
from dagman.backend import Launch
from dagman.common.problems import DagmanError
from dagman.jobad import job_ad
from dagman.language.classad import Ad
from dagman.language.classad.words import split_words
from dagman.matching import UnsettledMacro, settle

Hooks = tuple[Hook | None, Hook | None]
NO_HOOKS: Hooks = None, None
_PROGRAMS = frozenset(("precmd", "postcmd"))


class _BadHook(DagmanError):
    """Its arguments or environment cannot be read."""


def hooks_of(launch: Launch) -> Hooks:
    if not _has_hooks(launch):
        return NO_HOOKS
    ad = job_ad(launch)
    return _hook(ad, "Pre"), _hook(ad, "Post")


def why_unreadable(launch: Launch, machine: Ad) -> str | None:
    if _has_hooks(launch):
        try:
            with suppress(UnsettledMacro):  # which holds the job when its turn comes
                hooks_of(settle(launch, machine))
        except _BadHook as error:
            return str(error)
    return None


def _has_hooks(launch: Launch) -> bool:
    """HTCondor runs them in its starter, which a job of the scheduler universe does without."""
    job = launch.job
    return not _PROGRAMS.isdisjoint(map(str.lower, job.attributes)) and job.universe != "scheduler"


def _hook(ad: Ad, when: str) -> Hook | None:
    program = _text(ad, f"{when}Cmd")
    if not program:
        return None
    arguments = _words(ad, f"{when}Arguments") or _text(ad, f"{when}Args").split()
    entries = _words(ad, f"{when}Environment") or _text(ad, f"{when}Env").split(";")
    variables = [entry.lstrip().partition("=") for entry in entries if entry.strip()]
    if not all(name and equals for name, equals, _ in variables):
        raise _BadHook(f"an entry in the environment of +{when}Cmd has no NAME=. Write NAME=value.")
    environment = tuple((name, value) for name, _, value in variables)
    return Hook(when, program, tuple(arguments), environment, _success(ad, when))


def _success(ad: Ad, when: str) -> int | None:
    code, signal = (ad.evaluate(f"Success{when}Exit{kind}") for kind in ("Code", "Signal"))
    if not isinstance(signal, int):
        return code if isinstance(code, int) else None
    if ad.evaluate(f"Success{when}ExitBySignal") is True:
        return -signal
    return code if isinstance(code, int) else 0


def _text(ad: Ad, name: str) -> str:
    value = ad.evaluate(name)
    return value if isinstance(value, str) else ""


def _words(ad: Ad, name: str) -> list[str]:
    words = split_words(_text(ad, name))
    if words is None:
        raise _BadHook(
            f"a single quote in +{name} is never closed. Close it; inside a group, write '' for one."
        )
    return words
