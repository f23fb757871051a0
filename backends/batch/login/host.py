"""A host that submits, behind a login: one connection after another, for as long as the run lasts."""

import os
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from dagman._backends.base.host_settings import HostSettings
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.login.connection import LinkCut, LoginConnection, RemoteCommand
from dagman._backends.batch.login.record import record_path
from dagman._backends.batch.submit_host import HostFacts, LeftUnreached
from dagman._backends.pools.connection import pause_after
from dagman._backends.pools.link import out_of_resources
from dagman._backends.ssh.session import SshSession
from dagman._backends.ssh.settings import Target
from dagman._backends.worker.batch import login_server
from dagman.backend import Context
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.setting_places import place_of
from dagman.common.site import FILE_NAME
from dagman.common.transfer_errors import HostDown, PermanentError, TransferError
from dagman.ssh.connect import connection_to

_SKEW_SECONDS = 2.0  # a clock that differs by less is taken to be right
_CLOSING_SECONDS = 30  # for the calls that the manager makes as it leaves


class LoginHost:
    """Like a file server that is mounted hard, it makes its callers wait while it is out of reach."""

    session_word = "channel"
    facts: HostFacts  # from the first connection on, like the next three
    is_shared: bool
    stages: str
    had_folder: bool  # whether the run's folder on the cluster was there before this manager came

    def __init__(
        self,
        context: Context,
        dialect: Dialect,
        tell_fault: Callable[[TransferError | None], None],
        wake: Callable[[], None],
    ) -> None:
        self._tell_fault, self._wake = tell_fault, wake
        self._connection: LoginConnection | None = None
        self._changed = threading.Event()
        self._is_leaving = False
        self.has_answered = False
        self.change_target(context, dialect)

    def change_target(self, context: Context, dialect: Dialect) -> None:
        """From any thread. The settings apply to the next connection, which is tried at once if one is needed."""
        settings = dialect.settings
        assert settings.login
        python = settings.python or "python3"
        python = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
        try:
            connection_to(settings.login, dict(context.site))  # which checks the name, and opens nothing
        except TransferError as error:
            place = place_of(context.settings, "login") or Place(FILE_NAME)
            raise InvalidInput(Problem(f"cannot use login in [{settings.table}]: {error}", place)) from None
        self._target = Target(
            settings.login, dict(context.site), HostSettings(gpus=0), folder=settings.folder, python=python
        )
        self._context, self._dialect = context, dialect
        self.name = settings.login
        self._tries, self.next_try_at = 0, 0.0
        self._changed.set()

    def connect(self) -> TransferError | None:
        """Try once, and return why it failed."""
        connection = self._connection = LoginConnection(self._target, self._context, self._wake)
        try:
            self._set_up(connection, connection.open())
        except (TransferError, LinkCut) as error:
            fault = error if isinstance(error, TransferError) else HostDown(str(error.strerror))
        except OSError as error:
            fault = PermanentError(f"{error.filename}: {error.strerror}")
        except RuntimeError as error:
            fault = out_of_resources(error)
        else:
            self._tries, self.has_answered = 0, True
            self._tell_fault(None)
            return None
        connection.close()
        self._tries += 1
        self.next_try_at = time.monotonic() + pause_after(self._tries, fault)
        self._tell_fault(fault)
        return fault

    def wait_until_up(self) -> LoginConnection:
        while not (self._connection and self._connection.is_up):
            self._changed.clear()
            if self._is_leaving:
                raise LeftUnreached
            if not self._changed.wait(self.next_try_at - time.monotonic()):
                self.connect()
        return self._connection

    def call(self, function: Callable[..., Any], *arguments: Any, repeatable: bool = False) -> Any:
        while repeatable:
            with suppress(LinkCut):
                return self.wait_until_up().ask(function, *arguments)()
        return self.wait_until_up().ask(function, *arguments)()

    def call_if_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        connection = self._connection
        if not (connection and connection.is_up):
            raise ConnectionError("the connection was lost")
        return connection.ask(function, *arguments)()

    def start(self, words: Sequence[str]) -> RemoteCommand:
        return RemoteCommand(self.wait_until_up(), words)

    def start_for_check(self, words: Sequence[str]) -> RemoteCommand:
        """For `dag check`, which has no run's folder there, and does not wait for the host. Raises TransferError."""
        if not self._connection:
            dialect = self._dialect
            self._connection = connection = LoginConnection(self._target, self._context, lambda: None)
            weakref.finalize(self, connection.close)
            connection.open()
            connection.ask(
                login_server.prepare, dialect.programs, dialect.dropped_variables, sys.executable
            )()
        return RemoteCommand(self._connection, words)

    def new_session(self) -> SshSession:
        """From any thread, and without waiting."""
        if not (self._connection and self._connection.is_up):
            raise HostDown("the connection was lost")
        return self._connection.new_session()

    def stop_waiting(self) -> None:
        """From the manager's thread, as it leaves."""
        self._is_leaving = True
        self._changed.set()
        timer = threading.Timer(_CLOSING_SECONDS if self.has_answered and not self._tries else 0, self.close)
        timer.daemon = True
        timer.start()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _set_up(self, connection: LoginConnection, greeting: dict[str, Any]) -> None:
        lag, dialect, settings = time.time() - greeting["time"], self._dialect, self._dialect.settings
        there = connection.ask(
            login_server.prepare, dialect.programs, dialect.dropped_variables, sys.executable
        )()
        if missing := there["missing"]:
            advice = "Have your login shell there find it, as by a line in ~/.bash_profile."
            raise PermanentError(f"there is no {missing} on its PATH. {advice}")
        if self.has_answered:
            return
        self.stages, own_folder = greeting["stages"], os.path.dirname(greeting["stages"])
        self.is_shared = self._is_spool_here(connection)
        if not self.is_shared:
            self.had_folder = connection.ask(login_server.has_file, own_folder)()
        # With the manager's own Python, jobs can transfer URLs and run Python functions.
        python = (
            sys.executable
            if self.is_shared and there["has_our_python"] and not settings.python
            else there["python"]
        )
        folder = self._context.folder if self.is_shared else own_folder
        lag = lag if abs(lag) > _SKEW_SECONDS else 0
        self.facts = HostFacts(folder, there["user_id"], there["user_name"], python, greeting["survey"], lag)

    def _is_spool_here(self, connection: LoginConnection) -> bool:
        """It stays where it is for as long as the run has jobs. Else the settings decide, or a look from there."""
        context, setting = self._context, self._dialect.settings.shared_filesystem
        if os.path.exists(record_path(context)):
            return False
        has_spool = os.path.exists(os.path.join(context.folder, context.run_id))
        if setting is False and not has_spool:
            return False
        os.makedirs(context.folder, exist_ok=True)
        marker = os.path.join(context.folder, f"marker-{os.urandom(6).hex()}")
        open(marker, "x").close()
        try:
            is_seen = connection.ask(login_server.has_file, marker)()
        finally:
            os.unlink(marker)
        if has_spool and not (is_seen or setting):
            raise PermanentError(
                f"it does not see {context.folder}, which has the records of this run's jobs"
            )
        return bool(is_seen or setting)
