"""Between the manager and the worker: launches become tasks, and reports become events."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dagman._backends.base.hooks import NO_HOOKS, Hooks, hooks_of, why_unreadable
from dagman._backends.worker import reports
from dagman._backends.worker.protocol import Shape, Task
from dagman.backend import (
    Checkpointed,
    Chirped,
    Context,
    Ended,
    Event,
    HoldCode,
    Interrupted,
    Launch,
    Notice,
    Progress,
    Refused,
    Started,
    Stopped,
    Suspended,
    Waiting,
    checkpoint_name,
)
from dagman.job import NOTHING, Job, Transfer
from dagman.jobad import ad_file_text, job_ad_text
from dagman.language.classad import Ad, literal
from dagman.matching import UnsettledMacro, machine_ad, mismatch, settle, slot_ad, suitable_gpus

if TYPE_CHECKING:
    from dagman._backends.base.launches import LastEvent

UNIVERSES = ("vanilla", "local", "scheduler", "script")
_SHAPES_KEPT = 256
_NOT_FOR_THE_WORKER = ("stream_output", "stream_error")
_EVENTS: dict[object, Callable[..., Event]] = {
    reports.CLASS_OF_KIND[event.__name__.lower()]: event
    for event in (
        Started,
        Ended,
        Stopped,
        Interrupted,
        Refused,
        Waiting,
        Progress,
        Checkpointed,
        Suspended,
        Chirped,
    )
}
_EVENTS[reports.LendingReport] = lambda when, _, reason, *rest: Notice(
    when, f"Jobs wait, as {reports.NOT_FREE}{reason}."
)


def event_of(report: reports.Report) -> Event:
    return _EVENTS[type(report)](*report)


def report_of(last: "LastEvent") -> reports.Report:
    """For a launch that ends on the manager's side, and is put on record as if the worker had told it."""
    if isinstance(last, Refused):  # which has a field more than a worker knows of
        return reports.RefusedReport(last.time, last.tag, last.reason)
    return reports.from_message((type(last).__name__.lower(), *last))


def ad_of_survey(survey: Mapping[str, Any], gpus: int, attributes: Mapping[str, str] = NOTHING) -> Ad:
    """The machine ad of a host, from `worker.system.machine.survey` and the user's own ClassAd text."""
    runtime = os.path.basename(survey["container_runtime"] or "")
    containers = dict.fromkeys(("HasContainer", "HasDockerURL"), "true") if runtime else {}
    if runtime:
        containers["HasSingularity" if runtime in ("apptainer", "singularity") else "HasDocker"] = "true"
    processor = {name: literal(value) for name, value in survey["processor"].items()}
    release = (row.partition("=") for row in survey["os_release"].splitlines())
    return machine_ad(
        **{key: survey[key] for key in ("name", "cpus", "memory_mib", "disk_kib", "system", "machine")},
        gpus=gpus,
        extra={**containers, **processor, **attributes},
        os_release={key: value.strip("\"'") for key, _, value in release},
    )


def checkpoint_folder(context: Context, launch: Launch) -> str:
    """Where a job's checkpoint is kept between its launches, as this machine sees it."""
    name = checkpoint_name(context.run_id, launch.cluster, launch.process, launch.checkpoint_number)
    return os.path.join(context.folder, "checkpoints", launch.inherited_checkpoint or name)


class Tasks:
    """Makes the tasks for one machine. Like jobs get the very same `Shape`, which is then sent only once."""

    def __init__(self, context: Context, machine: Ad) -> None:
        self.machine = machine
        self._context = context
        self._table = os.path.basename(context.folder)
        # After a power cut, a job whose launch the journal has lost may find its own outputs from before this time.
        self._made_at = time.time()
        # Holding the environment keeps its id from passing to another.
        self._shapes: dict[tuple[object, ...], tuple[Shape, Mapping[str, str]]] = {}
        self._machine_ads: dict[object, str] = {}

    def match(self, launch: Launch) -> Task | Refused | Stopped:
        """The task for a launch, or the last event of one that cannot run on this machine."""
        job = launch.job
        if not (job.attributes or job.needs_match) and (known := self._shapes.get(_likeness(launch))):
            return self._task(launch, known[0])
        settled = self.settle(launch)
        return self.make(settled) if isinstance(settled, Launch) else settled

    def settle(self, launch: Launch) -> Launch | Refused | Stopped:
        """The launch with its $$() macros and requests worked out for this machine, or its last event."""
        if reason := self.why_not(launch):
            return Refused(time.time(), launch.tag, reason)
        try:
            return settle(launch, self.machine)
        except UnsettledMacro as error:
            return Stopped(time.time(), launch.tag, HoldCode.MATCH_MACRO, str(error))

    def why_not(self, launch: Launch) -> str | None:
        if launch.job.universe not in UNIVERSES:
            return f"only HTCondor runs the {launch.job.universe} universe. Use --backend htcondor."
        reason = mismatch(
            launch, self.machine, ignore_requirements=self._context.ignore_requirements, table=self._table
        )
        return reason or why_unreadable(launch, self.machine)

    def make(self, launch: Launch) -> Task:
        """The task for a launch that is settled, and known to fit."""
        job, likeness = launch.job, _likeness(launch)
        hooks = hooks_of(launch)
        if hooks is not NO_HOOKS:
            likeness += hooks
        usable_gpus = suitable_gpus(launch, self.machine) if job.resources.gpus else None
        if self._context.ignore_requirements and len(usable_gpus or ()) < job.resources.gpus:
            usable_gpus = None
        if usable_gpus is not None:
            likeness += (usable_gpus,)
        if likeness not in self._shapes:
            if len(self._shapes) >= _SHAPES_KEPT:
                self._shapes.clear()
                self._machine_ads.clear()
            self._shapes[likeness] = (
                self._shape(launch, hooks)._replace(usable_gpus=usable_gpus),
                job.environment,
            )
        return self._task(launch, self._shapes[likeness][0])

    def _task(self, launch: Launch, shape: Shape) -> Task:
        job = launch.job
        ad = "" if job.universe == "script" else job_ad_text(launch)
        keeps = shape.sandbox and job.keeps_checkpoints
        checkpoints = checkpoint_folder(self._context, launch) if keeps else None
        streams = job.input, job.output, job.error
        ready_at = max(launch.ready_at, self._made_at) if shape.sandbox and launch.ready_at else 0
        return Task(
            shape,
            launch.tag,
            job.arguments,
            *streams,
            ad,
            launch.order,
            checkpoints,
            ready_at,
            job.value_file,
        )

    def _shape(self, launch: Launch, hooks: Hooks) -> Shape:
        job = launch.job
        transfer, resources = _transfer_of(job), job.resources
        if job.universe != "script" and resources not in self._machine_ads:
            self._machine_ads[resources] = ad_file_text(slot_ad(self.machine, resources).texts())
        # The fields of these parts reach the worker by name, so a new one needs no line here.
        fields = {**resources._asdict(), **transfer._asdict(), **job.supervision._asdict()}
        fields["transfer_executable"] = fields.pop("executable")
        fields["sandbox"] = transfer.sandbox and job.universe == "vanilla"
        return Shape(
            **{name: value for name, value in fields.items() if name not in _NOT_FOR_THE_WORKER},
            executable=job.executable,
            folder=job.folder,
            environment=dict(job.environment),
            universe=job.universe,
            machine_ad="" if job.universe == "script" else self._machine_ads[resources],
            image=job.container and job.container.image,
            image_folder=job.container and job.container.target_folder,
            site_folder=self._context.site_folder,
            pre=hooks[0],
            post=hooks[1],
            is_service=launch.is_service,
            claims_folder=os.path.join(os.path.dirname(self._context.folder), "claims"),
        )


def _transfer_of(job: Job) -> Transfer:
    """Outputs tend to differ from job to job, and only a sandbox needs to know them."""
    transfer = job.transfer
    return transfer if transfer.sandbox or not transfer.outputs else transfer._replace(outputs=None)


def _likeness(launch: Launch) -> tuple[object, ...]:
    job = launch.job
    environment = id(job.environment) if job.environment else 0
    return (
        job.executable,
        job.folder,
        environment,
        job.universe,
        job.resources,
        _transfer_of(job),
        job.supervision,
        job.container,
        launch.is_service,
    )
