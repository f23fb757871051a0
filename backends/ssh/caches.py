"""Looking into the caches of this machine and of SSH hosts, and clearing them, for `dag cache`."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dagman._backends.base.host_settings import read_host_settings
from dagman._backends.worker.files.cache import HostCache
from dagman.backend import Context
from dagman.common.setting_places import only
from dagman.common.site import Site
from dagman.common.transfer_errors import TransferError

_MOST_LOGINS = 16


def cache_here(table: Mapping[str, Any], name: str, clear: bool) -> dict[str, Any]:
    """Under the settings of a backend's table."""
    own = only(table, lambda key: key in ("cache", "cache_size"))
    settings = read_host_settings(own, f"[{name}]")
    return HostCache(settings.cache, settings.cache_size).summary(clear)


def caches_of_hosts(table: Mapping[str, Any], site: Site, clear: bool) -> dict[str, dict[str, Any]]:
    from dagman._backends.ssh.session import SshSession
    from dagman._backends.ssh.settings import Target, read_targets

    context = Context("cache", "", table, site)

    def ask(target: Target) -> dict[str, Any]:
        session = SshSession(target, context)
        try:
            return session.open("clear-cache" if clear else "cache")
        except TransferError as error:
            return {"folder": "", "limit": 0, "error": str(error), "entries": []}
        finally:
            session.close()

    targets = read_targets(context)
    with ThreadPoolExecutor(_MOST_LOGINS) as threads:
        return dict(zip((target.name for target in targets), threads.map(ask, targets), strict=True))
