"""The form of a text that anyone who can see the run may read.

A reason may quote a file name, a URL, a line of a submit file or another program's words, and any of those may
hold a secret. So we do not search for secrets: we keep the words that our own messages are made of, and small
numbers, and leave out the rest. A word that is missing from the list costs a colleague a little, and leaks nothing.
"""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from dagman.folder.permissions import has_no_more_readers

LEFT_OUT = "..."
_PUNCTUATION = ".,:;()\"'`"
_HARMLESS = re.compile(
    r"-?\d{1,4}([.,]\d{1,3})?([KMGT](i?B)?|[smhd%]|ms)?|SIG[A-Z]{3,6}[12]?|[-+*/%<>=!?&|]{1,3}|"
)
_SECRET_NAME = (
    r"(?i)^env(ironment)?$|passw|passphrase|secret|token|credential|auth(?!or)"
    r"|(^|[._]|api|access|private)(key|pass|pwd?)$"
)
_TAIL_BYTES = 1 << 16
# Nodes in other states wait for limits and for other nodes, which the engine tells in words of its own.
_STATES_WITH_CAUSES = ("failed", "held", "stopping", "retrying", "queued")
_WORDS = """
    --backend --ignore-requirements -maxidle -maxjobs -maxpost -maxpre a abnormal aborted above access
    account accounting_group add address adds administrator ads after again all allocate allowed
    allowed_execute_duration allowed_job_duration allows already also amount an ancestor and another answer
    answered answers any anyway apptainer are arguments array as aside ask asked asks associated at attempt
    attempts attribute available back backend batch be because become been before began begin begins
    begintime belongs beside booleans boot both break bring build busy but by byte bytes cache can can't
    cancel cancelled cannot category cause change changed check checkpoint checksum child children chmod
    classad close closed cluster cluster's clusterid code come command commands completed completing compute
    condor_q condor_status condor_submit configuration configuring confirmed connect connection constraint
    container_image convert copy's could count cpu cpus crashed crlf cut dag dag's dagman
    dagman_max_job_holds dagman_prohibit_multi_jobs dagman_use_strict damaged data days deep default
    deferral_time deferral_window delete deleted delivered denied dependency device did differs digits dir
    directory disk disowned do docker does done drain drained due each edit effect end ended ends enter
    entries entry environment error evaluated everything evicted exceed exceeded exec executable exist exit
    exited expand expired expression extra failed failure false fetch few fewer file files final find finds
    finish finished first fits folder folders following for forbidden fork format found free from full
    further gave gb gib give given gives giving go goes going gone gpu gpus group had halt halted handle has
    have held here history hold holds home host host's hosts hours htcondor htcondor's id idle ids if image
    import in info initialdir input input/output inputs inside install interpreter interrupted invalid is it
    its itself job job's jobheldadmin jobhelduser jobs jobstatus kb keep kib kill killed kills know known
    lack larger last lasts late later launch leads left length less let limit limits line link linked list
    lists load loader log login long longer looked lost lower machine made main make manager manager's many
    mark match matches matching maxjobs may mb mean memory mend mended mib might minutes missed missing
    module more most moved must name named names needs neither nested network never newer next no node
    node's nodes noexec none noop nor normal not nothing now number numbers numjobstarts of off older on one
    onexithold onexitremove only open operation options or order other out outputs over overwrite own parent
    parents partition pass passed path paused peer pending periodichold periodicrelease periodicremove
    permission permitted podman point policy pool pool's post power pre preempted preemption priority
    process processes procid program programs provisioner put python qos queue queued quota quote quotes
    raise ran reach reached read read-only reads ready reason received records recursive refused relative relay
    release released remote removal remove removed removing rename reqnodenotavail request request_cpus
    request_disk request_gpus request_memory requests requeue requeued requirements rerun reservation reset
    resolve resource resources restarted result results retries retry room row run run's running runs
    sandbox save says sbatch scancel schedd schedd's scontrol scratch script second seconds see seen send
    sent server serves service set setting settings setup shared_filesystem shares shell short
    should_transfer_files shows signal silent since sinfo single site size slot slurm slurm's slurm_options
    so some something source's space squeue ssh stale stands start started starts state status still stop
    stopped stork strings sub-dag subcode submit submitted succeeded success such suit sure suspended system
    systems table take taken takes tb tells temporarily termination than that the their them then there
    these they this those thread through tib time timed timeout times to told too tools transfer
    transfer_checkpoint_files transfer_input_files transfer_output_files transfer_output_remaps transfers
    tried true try trying turn twice type ulimit unauthorized unavailable under universe unknown unreachable
    until up update upgrade url us usage use used user user's uses using value vanished variable verify
    verify_filesize version violates virtual visible wait waiting waits was well went were what when where
    which while whole why wider will with withdrawn within without words worker works would write writes
    writing written wrong yet you your yours zero
    [gridengine] [slurm] +precmd cron_ fetching gridengine max_idle max_materialize max_pending pulling
"""
_VOCABULARY = frozenset(_WORDS.split())


@lru_cache(maxsize=1024)
def redacted(text: str) -> str:
    """`text` itself if all of it is harmless."""
    words = text.split()
    if all(map(_is_harmless, words)):
        return text
    kept: list[str] = []
    for word in words:
        if _is_harmless(word):
            kept.append(word)
        elif kept[-1:] != [LEFT_OUT]:
            kept.append(LEFT_OUT)
    return " ".join(kept)


def is_name_of_a_secret(variable: str) -> bool:
    return bool(re.search(_SECRET_NAME, variable))


def private_words(text: str) -> list[str]:
    """Those that `redacted` leaves out."""
    return [word for word in text.split() if not _is_harmless(word)]


@lru_cache(maxsize=64)
def is_shared_stderr(stderr: str, error_file: str, target: str) -> bool:
    """Whether these lines stand in an error file that all readers of `target` can read anyway."""
    try:
        if not (os.path.isfile(error_file) and has_no_more_readers(target, [error_file])):
            return False
        with open(error_file, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return stderr.strip() in file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return False


def redacted_summary(summary: Mapping[str, Any], target: str) -> dict[str, Any]:
    """A run's `Summary`, for the readers of the file `target`."""

    def of_group(group: Mapping[str, Any]) -> Mapping[str, Any]:
        if group["state"] in _STATES_WITH_CAUSES:
            group = _with_redacted_fields(group)
        stderr = group.get("stderr")
        if stderr and not is_shared_stderr(stderr, group.get("error_file", ""), target):
            return {**group, "stderr": LEFT_OUT}
        return group

    def of_field(name: str, value: Any) -> Any:
        if name == "groups":
            return list(map(of_group, value))
        if isinstance(value, list):
            return [_with_redacted_fields(row) if isinstance(row, dict) else row for row in value]
        return value

    return {name: of_field(name, value) for name, value in _with_redacted_fields(summary).items()}


def _with_redacted_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, **{name: redacted(row[name]) for name in ("reason", "detail", "text") if row.get(name)}}


def _is_harmless(word: str) -> bool:
    core = word.strip(_PUNCTUATION)
    return core.lower() in _VOCABULARY or _HARMLESS.fullmatch(core) is not None
