"""A run's part in the user's history: one small file, which `dag history` takes in later.

So a run never opens the database, and cannot be held up by it.
"""

import json
import os
import time
from contextlib import suppress
from itertools import takewhile

from dagman.common.site import state_folder
from dagman.common.whole_files import replace_file
from dagman.engine.facts import RunStarted
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import PRIVATE
from dagman.journal.file import read_facts

VERSION = 1
_FOLDED_BYTES_PER_SECOND = 10e6
_UNNOTICED_SECONDS = 0.005
_UNNOTICED_SHARE = 0.01
_LONGEST_DELAY_SECONDS = 6


def entry_folder() -> str:
    return os.path.join(state_folder(), "new-runs")


def write(folder: RunFolder, started: RunStarted, offset: int, account: object = None) -> None:
    """The run begins at `offset` in the journal."""
    with suppress(OSError):  # a full or read-only home folder must not stop a run
        os.makedirs(entry_folder(), mode=0o700, exist_ok=True)
        entry = {"version": VERSION, "file": folder.dag_file, "offset": offset, "account": account}
        replace_file(
            os.path.join(entry_folder(), f"{started.run_id}.json"), [json.dumps(entry)], mode=PRIVATE
        )


def load_accounts() -> None:
    """Call it in an idle moment, so that `add_account` has nothing to import while the user waits for the end."""
    with suppress(OSError, ImportError):
        import dagman.journal.accounts  # noqa: F401


def add_account(folder: RunFolder, started: RunStarted, offset: int) -> None:
    """Put the account of the run that begins at `offset` in its entry, so that it outlives the run's folder.
    After a great many jobs, or very short ones, the delay would show, and that is left to `dag history`."""
    # An ImportError, after an uninstall during the run, must not turn its success into a failure.
    with suppress(OSError, ImportError):
        cost = (os.path.getsize(folder.journal) - offset) / _FOLDED_BYTES_PER_SECOND
        unnoticed = max(_UNNOTICED_SECONDS, (time.time() - started.time) * _UNNOTICED_SHARE)
        if cost <= min(unnoticed, _LONGEST_DELAY_SECONDS):
            from dagman.journal.accounts import account_of

            facts = read_facts(folder.journal, offset, lambda _: None)
            own = takewhile(lambda fact: type(fact) is not RunStarted or fact.run_id == started.run_id, facts)
            write(folder, started, offset, account_of(own))
