"""The `[[rules]]` of dagman.toml, which adapt jobs to a site without a change to their submit files."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dagman.backend import Launch
from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.common.site import Site
from dagman.common.tables import Readers, read_table, required
from dagman.job import Job
from dagman.jobad import job_ad
from dagman.language import classad
from dagman.language.submit import advice
from dagman.language.submit.clashes import clash_between
from dagman.language.submit.parts.amending import Amender, Amendment, command_of, spellings_of
from dagman.language.submit.parts.draft import SubmitCommands
from dagman.language.submit.syntax import standard_name
from dagman.language.text import shown

_NAME = re.compile(r"\+?[A-Za-z_][\w.]*", re.ASCII)
_BATCH_COMMAND = re.compile(r"(?:slurm|gridengine|batch)_(\w+)")
_TIME_LIMITS = (
    *("slurm_time", "gridengine_time", "batch_runtime", "my.maxruntime", "my.requestruntime", "my.jobflavour"),
    *spellings_of("allowed_job_duration"),
    *spellings_of("allowed_execute_duration"),
)  # fmt: skip
# A job that says the same in other words does not lack the command.
_SAID_OTHERWISE = {
    "time": _TIME_LIMITS,
    "runtime": _TIME_LIMITS,
    "partition": ("batch_queue",),
    "queue": ("batch_queue",),
    "account": ("batch_project",),
    "project": ("batch_project",),
}
# What a condition is likely to ask about, though many jobs do not have it.
_USUAL_ATTRIBUTES = ("GPUsMinMemory", "GPUsMinCapability", "JobFlavour", "MaxRuntime", "RequestRuntime")


@dataclass(eq=False)
class Rule:
    place: Place
    when: classad.Expr | None  # None: every job
    defaults: Mapping[str, str]
    settings: Mapping[str, str]  # `backend` is among them, as dag_backend
    #: By the names that it changes in a job.
    amendments: dict[tuple[str, ...], Amendment] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.title = f"the rule at {self.place}"
        self.spellings = {name: _all_that_state(name) for name in self.defaults}

    @property
    def backends(self) -> list[str]:
        """Those that it names without a macro."""
        names = (commands.get("dag_backend", "") for commands in (self.defaults, self.settings))
        return [name for name in names if name and "$" not in name]

    def amendment(self, names: tuple[str, ...]) -> Amendment:
        """Its label has no values but the backend, as they may be secret."""
        if names not in self.amendments:
            commands = {name: {**self.defaults, **self.settings}[name] for name in names}
            told = [f"backend {text}" if name == "dag_backend" else name for name, text in commands.items()]
            label = f"{self.title} set {', '.join(told)}"
            self.amendments[names] = Amendment(label, self.place, tuple(commands.items()))
        return self.amendments[names]


def read_rules(site: Site) -> list[Rule]:
    rules: list[Rule] = []
    problems: list[Problem] = []
    for table, file, line in site.get("rules", ()):
        try:
            rules.append(_rule(table, Place(shown(file), line)))
        except InvalidInput as error:
            problems += error.problems
    if problems:
        raise InvalidInput(*problems)
    return rules


def _rule(table: Mapping[str, Any], place: Place) -> Rule:
    values = read_table(table, "[[rules]]", READERS, place)
    settings = values.get("set", {})
    if "backend" in values:
        settings = {"dag_backend": values["backend"], **settings}
    if not (settings or values.get("default")):
        raise InvalidInput(Problem("this rule changes nothing", place, "Give it backend, default or set."))
    return Rule(place, values.get("when"), values.get("default", {}), settings)


def _condition(value: Any) -> classad.Expr:
    if not isinstance(value, str | bool):
        raise ValueError('must be text in quotes, such as "RequestGPUs > 0"')
    try:
        return classad.parse(str(value))
    except classad.ClassAdSyntaxError as error:
        raise ValueError(f"is no ClassAd expression: {error}") from None


def _commands(table: Any) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError('must be a table of submit commands, such as { request_memory = "4GB" }')
    commands = {}
    for name, value in _flattened(table):
        if not _NAME.fullmatch(name):
            raise ValueError(f'has "{name}", which cannot be the name of a submit command')
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise ValueError(f"must give {name} as text in quotes, as a submit file would have it")
        commands[standard_name(name)] = str(value).lower() if isinstance(value, bool) else str(value)
    return commands


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `My.Name = 1` as a table within the table."""
    for name, value in table.items():
        if isinstance(value, dict) and name.lower() == "my":
            yield from ((f"my.{attribute}", each) for attribute, each in value.items())
        else:
            yield name, value


READERS: Readers = {
    "when": (_condition, ""),
    "backend": (lambda value: required(value, isinstance(value, str) and bool(value)), "a backend's name"),
    "default": (_commands, ""),
    "set": (_commands, ""),
}


def _all_that_state(name: str) -> list[str]:
    found = _BATCH_COMMAND.fullmatch(name)
    return [*spellings_of(name), *_SAID_OTHERWISE.get(found[1] if found else "", ())]


class Rules:
    """Applies them in order, each to the job as those before have left it."""

    def __init__(self, site: Site, warn: Callable[[Problem], None]) -> None:
        self.rules = read_rules(site)
        self._warn = warn
        self._amender = Amender()
        self._advised: set[Amendment] = set()

    def applied(self, jobs: Sequence[Job], node: str, edited: Collection[str]) -> list[Job]:
        """`edited` are the commands that `dag edit` has set, which beat the rules."""
        kept = set(map(command_of, edited))
        adapted = [self._adapted(job, node, kept) for job in jobs]
        if len(adapted) > 1 and any(new is not old for new, old in zip(adapted, jobs, strict=True)):
            _refuse_what_cannot_share_a_node(adapted, node, self.rules[0].place.file)
        return adapted

    def _adapted(self, job: Job, node: str, edited: Collection[str]) -> Job:
        ad = None
        defaulted: dict[str, str] = {}  # each command that a default gave, with the file of that rule
        for rule in self.rules:
            if rule.when:
                ad = ad or _ad(job, node)
                if not _holds(rule, ad, job, node):
                    continue
            lacking = [name for name in rule.defaults if _lacks(job, name, rule, defaulted)]
            names = [*dict.fromkeys([*lacking, *rule.settings])]
            if edited:
                names = [name for name in names if command_of(name) not in edited]
            if not names:
                continue
            for name in names:
                defaulted[command_of(name)] = "" if name in rule.settings else rule.place.file
            amendment = rule.amendment(tuple(names))
            job, ad = self._amender.amended(job, amendment), None
            if amendment not in self._advised:
                self._advised.add(amendment)
                for problem in advice.about_added(names, _commands_of(job).draft.table, rule.place):
                    self._warn(problem)
        return job


def _commands_of(job: Job) -> SubmitCommands:
    assert isinstance(job.commands, SubmitCommands)
    return job.commands


def _lacks(job: Job, name: str, rule: Rule, defaulted: Mapping[str, str]) -> bool:
    """The first default counts, but the file beside the DAG is laid over the user's."""
    if file := defaulted.get(command_of(name)):
        return file != rule.place.file
    commands = job.commands
    return not any(spelling in commands and commands[spelling] for spelling in rule.spellings[name])


def _ad(job: Job, node: str) -> classad.Ad:
    """With the requests as numbers, also where the job gives an expression or asks for no GPU."""
    draft = _commands_of(job).draft
    ad = job_ad(
        Launch("", job, node, None, draft.context.cluster, draft.process, queued_at=draft.submitted_at)
    )
    cpus, memory_mib, disk_kib, gpus = job.resources
    ad.set("RequestCpus", cpus)
    ad.set("RequestGPUs", gpus)
    if memory_mib:
        ad.set("RequestMemory", memory_mib)
    if disk_kib:
        ad.set("RequestDisk", disk_kib)
    if job.container:
        ad.set("ContainerImage", job.container.image)
    return ad


def _holds(rule: Rule, ad: classad.Ad, job: Job, node: str) -> bool:
    """Whoever describes the job again must get the same answer, also from time() and random()."""
    assert rule.when
    draft = _commands_of(job).draft
    seed = f"{draft.context.seed}.{draft.process} {rule.place.line}".encode()
    value = classad.evaluate(rule.when, ad, now=draft.submitted_at, seed=seed)
    if value is classad.UNDEFINED or isinstance(value, int | float):
        return classad.is_true(value)
    if value is classad.ERROR and any(name not in ad for name in classad.references(rule.when)):
        return False  # some functions make an error of what is undefined
    message = f'when is neither true nor false for the node "{node}"'
    hint = "Compare numbers with numbers and text with text. Memory is in MiB and disk in KiB, with no unit."
    raise InvalidInput(Problem(message, rule.place, hint))


def _refuse_what_cannot_share_a_node(jobs: Sequence[Job], node: str, file: str) -> None:
    if other := next((index for index, job in enumerate(jobs) if job.backend != jobs[0].backend), None):
        first, second = (job.backend or "the run's backend" for job in (jobs[0], jobs[other]))
        message = f'the rules send job 0 of the node "{node}" to {first}, and job {other} to {second}'
        hint = "The jobs of a node share one backend. Widen the rule's when, or give them nodes of their own."
        raise InvalidInput(Problem(message, Place(file), hint))
    if clash := clash_between(jobs):
        raise _commands_of(jobs[0]).draft.fault(*clash)


def misspelt_attributes(rule: Rule, job: Job, stated: Collection[str]) -> Iterator[Problem]:
    """For a rule that has touched no job. `job` is any, and `stated` are the attributes that some job has."""
    known = [*_ad(job, "").texts(), *stated, "ContainerImage", "UserLog", *_USUAL_ATTRIBUTES]
    for name in sorted(classad.references(rule.when) - set(map(str.lower, known))) if rule.when else ():
        if meant := nearest(name, known):
            message = f'when reads "{name}", which no job has'
            yield Problem(message, rule.place, f'Did you mean "{meant}"?', warning=True)
