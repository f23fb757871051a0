"""Taking in what a job has said through Chirp: attributes for the journal, and lines for its event log."""

from collections.abc import Callable

from dagman.backend import Chirped, Notice
from dagman.language.classad import ClassAdSyntaxError, parse
from dagman.run.executor import Executor

_LONGEST_QUOTE = 60


def take_chirp(executor: Executor, event: Chirped, warn: Callable[[Notice], None]) -> None:
    """A backend may tell the same again, and so only what is new is kept."""
    job = executor.engine.jobs.live.get(event.tag)
    if job is None or event.updates <= job.chirp_updates:
        return
    changed = {}
    for name, text in event.attributes.items():
        if _is_expression(text):
            changed[name] = text
        else:
            node = job.cluster.node_name
            cause = f"{text[:_LONGEST_QUOTE]} is no ClassAd expression. A string needs double quotes."
            warn(Notice(event.time, f"{node} could not set the attribute {name}: {cause}"))
    for number, text in event.messages:
        if number > job.chirp_updates:
            executor.condor_files.log_message(job, text, event.time)
    changed = {name: text for name, text in changed.items() if job.chirped.get(name) != text}
    if changed or event.messages:
        executor.record(event._replace(attributes=changed, messages=()))


def _is_expression(text: str) -> bool:
    try:
        parse(text)
    except ClassAdSyntaxError:
        return False
    return True
