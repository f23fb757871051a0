"""The phases in the life of a task."""

from enum import IntEnum, auto

from .. import protocol


class Phase(IntEnum):
    """Where a task is in its life, in the usual order. It skips the phases that it has no work for."""

    PREPARING = auto()  # its streams are checked, and it gets a scratch folder
    FETCHING = auto()  # its inputs go into its sandbox
    COPYING_PROGRAM = auto()  # which cannot run where it is
    PULLING_IMAGE = auto()
    PRE_HOOK = auto()
    AWAITING_FORK = auto()  # its fork server has no process ready for it
    RUNNING = auto()
    STOPPING = auto()  # the program is gone after a verdict, and its other processes have the grace period
    SAVING_CHECKPOINT = auto()  # then it runs again
    REMOVING_CONTAINER = auto()  # from here on, the program has ended for good
    SAVING_SANDBOX = auto()  # of an evicted job, under ON_EXIT_OR_EVICT
    POST_HOOK = auto()
    ENDING_CHIRP = auto()  # what it has put through Chirp is written
    DELIVERING = auto()  # its outputs leave its sandbox
    OVER = auto()  # its last report is out


#: What a fault in a phase holds the job for, if not as one that cannot start.
HOLD_CODES = {
    Phase.FETCHING: protocol.INPUT_TRANSFER,
    Phase.SAVING_CHECKPOINT: protocol.OUTPUT_TRANSFER,
    Phase.SAVING_SANDBOX: protocol.OUTPUT_TRANSFER,
    Phase.REMOVING_CONTAINER: protocol.BAD_CONTAINER,
    Phase.DELIVERING: protocol.OUTPUT_TRANSFER,
}
#: The phases before the start that can take long, in words for `dag status`.
SLOW_STARTS = {
    Phase.FETCHING: "it is fetching its input files",
    Phase.PULLING_IMAGE: "it is pulling its container_image",
    Phase.PRE_HOOK: "its +PreCmd is running",
}
SAVING = (Phase.SAVING_CHECKPOINT, Phase.SAVING_SANDBOX)
