"""What a package needs to add a batch system: see docs/writing-a-dialect.md."""

from dagman._backends.base.commands import Answer
from dagman._backends.batch.backend import BatchBackend
from dagman._backends.batch.dialect import (
    BatchRequest,
    BatchSubmission,
    ClusterFacts,
    CommandFailure,
    Dialect,
    QueueRow,
    QueueState,
)
from dagman._backends.batch.settings import options_reader, read_name
from dagman._backends.worker.batch.node import EndCause, NodeConventions

__all__ = [
    "Answer",
    "BatchBackend",
    "BatchRequest",
    "BatchSubmission",
    "ClusterFacts",
    "CommandFailure",
    "Dialect",
    "EndCause",
    "NodeConventions",
    "QueueRow",
    "QueueState",
    "options_reader",
    "read_name",
]
