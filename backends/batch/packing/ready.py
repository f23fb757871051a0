"""A launch that packing has, and has not yet sent anywhere."""

from dataclasses import dataclass

from dagman._backends.base.launches import LaunchEntry
from dagman._backends.worker.protocol import Task


@dataclass(eq=False, slots=True)
class ReadyLaunch(LaunchEntry):
    task: Task
    since: float  # by the monotonic clock
