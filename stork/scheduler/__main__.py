"""How a client starts the scheduler. The last line that it prints is shown to the client's user."""

import gc
import sqlite3
import sys

from dagman.common.problems import DagmanError
from dagman.common.system_errors import installation_has_changed
from stork.scheduler.log import describe_fault
from stork.scheduler.loop import serve
from stork.state.folder import QueueFolder

gc.freeze()
gc.set_threshold(20_000)  # a folder's tasks come by the thousand, and are no garbage
try:
    serve(QueueFolder(sys.argv[1]), forever=False)
except (DagmanError, OSError, sqlite3.Error) as error:
    sys.exit(str(error))
except MemoryError:
    sys.exit("out of memory")
except Exception as error:
    if not installation_has_changed():  # else the next scheduler is of the new version, and goes on
        sys.exit(f"an unexpected {describe_fault(error)}")
