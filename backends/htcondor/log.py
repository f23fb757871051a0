"""Reading an event log. Text, XML and JSON can stand in one file, as each job may choose its own."""

import html
import json
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

Record = dict[str, Any]  # an event or a job ad, by HTCondor's names for the attributes


class Code(IntEnum):
    """The events that we ask for."""

    SUBMITTED = 0
    EXECUTING = 1
    EVICTED = 4
    TERMINATED = 5
    IMAGE_SIZE = 6
    SHADOW_EXCEPTION = 7
    ABORTED = 9
    SUSPENDED = 10
    UNSUSPENDED = 11
    HELD = 12
    RELEASED = 13
    DISCONNECTED = 22
    RECONNECTED = 23
    RECONNECT_FAILED = 24
    FACTORY_MADE = 35
    FACTORY_REMOVED = 36


_END = re.compile(rb"^(?:\.\.\.|</c>|\})\n", re.M)
_HEADER = re.compile(r"(\d{3}) \((\d+)\.(-?\d+)\.-?\d+\) (\d[\d/-]+[ T]\d\d:\S+) ?")
_START = re.compile(rf"^(?:<c>$|\{{$|{_HEADER.pattern})", re.M)
_XML_ATTRIBUTE = re.compile(r'^    <a n="(\w+)"><([sir])>(.*?)</\2></a>$', re.M | re.S)
_XML_TYPES = {"s": html.unescape, "i": int, "r": float}
_NUMBERS_IN_TEXT = {
    Code.TERMINATED: {
        "ReturnValue": r"^\t\(1\) Normal termination \(return value (\d+)\)",
        "TerminatedBySignal": r"^\t\(0\) Abnormal termination \(signal (\d+)\)",
        "TotalSentBytes": r"^\t(\d+) +- +Total Bytes Sent",
        "TotalReceivedBytes": r"^\t(\d+) +- +Total Bytes Received",
    },
    Code.IMAGE_SIZE: {"ResidentSetSize": r"^\t(\d+) +- +ResidentSetSize"},
    Code.HELD: {
        "HoldReasonCode": r"^\tCode (\d+) Subcode -?\d+$",
        "HoldReasonSubCode": r"^\tCode \d+ Subcode (-?\d+)$",
    },
}
_FIRST_LINE_IS = {Code.HELD: "HoldReason", Code.ABORTED: "Reason", Code.SHADOW_EXCEPTION: "Message"}


class Log:
    def __init__(self, path: str) -> None:
        self.path = path
        self.fault = ""  # why it could not be read last time, though it is there
        self._offset = 0

    def read(self) -> Iterator[Record]:
        """The whole events that are new. Damaged ones are passed over: the queue and history make up for them."""
        self.fault = ""
        try:
            with open(self.path, "rb") as file:  # NFS shows what others wrote only to a new open
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return
        except OSError as error:
            self.fault = f"cannot read {self.path}: {error.strerror}"
            return
        start = 0
        for end in _END.finditer(data):
            text = data[start : end.end()].decode(errors="replace")
            self._offset += end.end() - start
            start = end.end()
            record = _parse(text)
            if record.keys() >= {"EventTypeNumber", "Cluster", "Proc"}:
                yield record


def _parse(text: str) -> Record:
    starts = list(_START.finditer(text))
    if not starts:
        return {}
    start = starts[-1]  # what stands before it was cut short by a full disk or a crash
    if start[1]:
        return _of_text(start, text[start.end() :])
    text = text[start.start() :]
    if text.count('EventTypeNumber"') > 1:
        return {}
    try:
        if start[0] == "{":
            return dict(json.loads(text))
        return {name: _XML_TYPES[kind](value) for name, kind, value in _XML_ATTRIBUTE.findall(text)}  # type: ignore[operator]
    except ValueError:
        return {}


def _of_text(header: re.Match[str], body: str) -> Record:
    if _HEADER.search(header.string, header.start() + 1):
        return {}  # cut short in mid-line, so this body is another event's
    code, cluster, process = map(int, header.groups()[:3])
    record: Record = {"EventTypeNumber": code, "Cluster": cluster, "Proc": process, "EventTime": header[4]}
    title, first_line, *_ = body.split("\n")
    patterns = _NUMBERS_IN_TEXT.get(code, {})  # type: ignore[call-overload]
    record |= {name: int(found[1]) for name in patterns if (found := re.search(patterns[name], body, re.M))}
    if code in _FIRST_LINE_IS and first_line != "...":
        record[_FIRST_LINE_IS[Code(code)]] = first_line.strip()
    elif code == Code.SUBMITTED:
        record["UserNotes"] = body
    elif code == Code.EXECUTING:
        record["ExecuteHost"] = title.partition(": ")[2]
    elif code == Code.TERMINATED and (usage := re.search(r"(Usr .*?) +- +Run Remote Usage", body)):
        record["RunRemoteUsage"] = usage[1]
    return record
