"""A manager that is started from a job must outlive that job."""

import os

# The worker kills what a job leaves running, and knows those processes by this variable, as it was when they began.
_MARK, _OWN_VALUE = "_DAGMAN_LAUNCH", "manager"


def has_mark_of_job() -> bool:
    return os.environ.get(_MARK, _OWN_VALUE) != _OWN_VALUE


def environment_for_manager() -> dict[str, str]:
    gone_with_job = ("TMPDIR", "TMP", "TEMP") if "_CONDOR_SCRATCH_DIR" in os.environ else ()
    return {name: value for name, value in os.environ.items() if name not in gone_with_job} | {
        _MARK: _OWN_VALUE
    }
