"""Whether any queue could take a job if the cluster were empty.

`qalter -w v` tells that, and changes nothing, even with other requests. It counts disabled and full queues as free.
But it knows no load value, such as mem_free, and so finds no queue for any job that asks for one.
"""

import re

from dagman._backends.base.commands import Answer
from dagman._backends.batch.dialect import Inquiry

_TOTALS = {"mem_free": "mem_total", "swap_free": "swap_total", "virtual_free": "virtual_total"}
# Hosts report these as load values too, but they do not change, and the check knows them.
_STATIC = frozenset(("arch", "num_proc", "m_socket", "m_core", "m_thread", "m_topology", *_TOTALS.values()))
_ANY_HOST = "hostname=*"


def why_no_queue_suits(number: str, table: str) -> Inquiry:
    verified = yield ["qalter", "-w", "v", number]
    if not _finds_none(verified):
        return None
    shown = yield ["qstat", "-j", number]
    listed = re.search(r"(?m)^hard[ _]resource_list: +(.+)", shown.output)
    asked = dict(re.findall(r"([^,=]+)=([^,]*)", listed[1].strip() if listed else ""))
    hosts = yield ["qhost", "-F", ",".join(asked) or "arch"]
    # A cluster that starts its hosts on demand may have none for now.
    if shown.code or hosts.code or not re.search(r"(?m)^(?!HOSTNAME |global )\w", hosts.output):
        return None
    if loads := set(re.findall(r"\b[gh][lL]:([\w.-]+)=", hosts.output)) - _STATIC:
        lasting = {name: value for name, value in asked.items() if name not in loads}
        lasting |= {total: asked[name] for name, total in _TOTALS.items() if name in loads & asked.keys()}
        requests = ",".join(f"{name}={value}" for name, value in lasting.items())
        verified = yield ["qalter", "-w", "v", "-l", requests or _ANY_HOST, number]
    if not _finds_none(verified):
        return None
    return (
        f"No queue could take it even if the cluster were empty: {verified.complaint}. "
        f"Ask for fewer CPUs or less memory or time, or check [{table}] in dagman.toml."
    )


def _finds_none(answer: Answer) -> bool:
    return "no suitable queues" in f"{answer.output}\n{answer.errors}"
