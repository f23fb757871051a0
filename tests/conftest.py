"""Keep every test away from the real home folder, the site's settings and cloud metadata services."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import pytest

# A shell's background job ignores Ctrl-C, and so would every command that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

XDG_FOLDERS = {
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}


def live_in(home, patch):
    patch.setenv("HOME", str(home))
    patch.setenv("DAGMAN_CACHE", str(home / ".cache/dagman"))
    patch.setenv("DAGMAN_LEND_FOLDER", str(home))
    # Otherwise tests that run side by side would wait for each other.
    patch.setenv("DAGMAN_ACCOUNT", f"{home}-account")
    for name, folder in XDG_FOLDERS.items():
        patch.setenv(name, str(home / folder))


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory):
    """Comes before every other fixture, so that those of wide scope are isolated too."""
    with pytest.MonkeyPatch.context() as patch:
        live_in(tmp_path_factory.mktemp("home"), patch)
        patch.delenv("DAGMAN_SETTINGS", raising=False)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def unused_homes(tmp_path_factory):
    """Numbered here, since `mktemp` lists all the folders that it has ever made."""
    homes = tmp_path_factory.mktemp("homes")
    return (homes / str(number) for number in count())


@pytest.fixture(autouse=True)
def isolated_home(isolated_session, unused_homes):
    """An empty home folder for each test, so that none sees the history or settings of another."""
    (home := next(unused_homes)).mkdir(mode=0o700)
    with pytest.MonkeyPatch.context() as patch:
        live_in(home, patch)
        yield home
