"""condor_version, which pycondor calls before it lets a DAG go."""

from collections.abc import Sequence

from dagman.condor.stand_in_scripts import VERSION_LINES
from dagman.stand_ins.flags import read_flags


def main(words: Sequence[str]) -> int:
    list(read_flags("condor_version", (), words))
    print(VERSION_LINES)
    return 0
