"""For how long condor_submit is tried again after each kind of failure, and the reason once it no longer is."""

import time
from collections.abc import Callable

from dagman._backends.htcondor.schedd import LoginRefused, MaybeSubmitted, NoAccess, NoAnswer, NoCredential

# For how long a schedd that has never taken a job of ours may be unknown or refuse us: by a name from the settings,
# which is likely a slip, and as this machine's own, which may be starting.
_WRONG_NAME_SECONDS = 15.0
_NO_SCHEDD_SECONDS = 120.0
_NO_CREDENTIAL_SECONDS = 60.0  # in which something else may renew it
# For so long a schedd that has taken our jobs may refuse the login, or each submission.
LOCKED_OUT_SECONDS = 3600.0
_MOST_FIRST_FAILURES = 5  # of a condor_submit that has never worked, and does not say why

RENEW = "Renew your token, ticket or proxy"
_NO_ACCESS_HINT = (
    'Check schedd and pool under [htcondor] in dagman.toml, and that "condor_submit" works for you here.'
)


class SubmitFailures:
    """Those since the last success. Each `why_` method gives the reason to give up, or nothing to try again.
    `has_submitted` is whether the schedd has ever taken a job of this run."""

    def __init__(self) -> None:
        self._no_access_since: float | None = None
        self._no_credential_since: float | None = None
        self._unclear = 0  # in a row, without a clear answer
        self._unclear_since = 0.0
        self._last_unclear = ""

    def note_unclear(self, error: MaybeSubmitted) -> None:
        if not self._unclear:
            self._unclear_since = time.monotonic()
        self._unclear, self._last_unclear = self._unclear + 1, str(error)

    def why_hopeless(self, has_submitted: bool) -> str:
        """The schedd answers questions, and yet condor_submit keeps failing with no clear cause."""
        has_lasted = not has_submitted or time.monotonic() - self._unclear_since >= LOCKED_OUT_SECONDS
        is_hopeless = self._unclear >= _MOST_FIRST_FAILURES and has_lasted
        return f"{self._last_unclear}. {_NO_ACCESS_HINT}" if is_hopeless else ""

    def why_no_credential(self, error: NoCredential, has_submitted: bool) -> str:
        longest_wait = _NO_CREDENTIAL_SECONDS if has_submitted else _WRONG_NAME_SECONDS
        self._no_credential_since = self._no_credential_since or time.monotonic()
        return f"{error}. {RENEW}." if time.monotonic() - self._no_credential_since >= longest_wait else ""

    def why_no_access(
        self, error: NoAnswer, has_submitted: bool, schedd_name: Callable[[], str | None]
    ) -> str:
        if not isinstance(error, LoginRefused if has_submitted else NoAccess):
            self._no_access_since = None
            return ""
        self._no_access_since = self._no_access_since or time.monotonic()
        at_first = _WRONG_NAME_SECONDS if schedd_name() else _NO_SCHEDD_SECONDS
        if time.monotonic() - self._no_access_since < (LOCKED_OUT_SECONDS if has_submitted else at_first):
            return ""
        return f"{error}. {RENEW}." if has_submitted else f"{error}. {_NO_ACCESS_HINT}"
