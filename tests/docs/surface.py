"""The public surface as the code has it today, to compare with promised.txt.

`python -m tests.docs.surface` prints the lines of that file.
"""

import dataclasses
import inspect
import json
import shutil
import subprocess
import tempfile
from enum import Enum
from pathlib import Path

import dagman
import dagman.backend
import dagman.batch
import dagman.job
import dagman.problems
import stork
from dagman._backends.base.host_settings import READERS
from dagman._backends.batch import settings as batch
from dagman._backends.batch.gridengine.dialect import GridEngine
from dagman._backends.batch.slurm.dialect import Slurm
from dagman._backends.htcondor import settings as htcondor
from dagman._backends.ssh import settings as ssh
from dagman.loading import config, rules
from stork.protocols.settings import S3_SETTINGS, WebSettings
from stork.settings import StorkSettings as StorkSettings
from tests.docs.reference import commands
from tests.waiting import until
from tests.warm.python import DAG, STORK, warm_python

# A run with something of everything in it, so that every list in the JSON has an item.
FILES = {
    "d.dag": """
        JOB good {\n shell = echo words\n output = out\n request_memory = 10\n }
        JOB bad {\n shell = echo trouble >&2; exit 1\n error = err\n }
        JOB below absent.sub
        JOB slow {\n shell = until test -e go; do sleep 0.1; done\n }
        DATA copy copy.stork
        SUBDAG EXTERNAL inner inner.dag
        PARENT bad CHILD below
        PARENT good CHILD copy
        PARENT copy CHILD slow
        RETRY bad 1
        CATEGORY ALL_NODES all
        MAXJOBS all 9
        SCRIPT PRE good /bin/true
    """,
    "dagman.toml": "[[rules]]\ndefault = { request_disk = 1 }",
    "inner.dag": "JOB held {\n shell = true\n hold = true\n }",
    "copy.stork": '[ dap_type = transfer; src_url = "d.dag"; dest_url = "copied"; ]',
    "lot.stork": '[ dap_type = reserve; dest_host = "."; reserve_size = 1; reserve_id = "a"; ]',
}
KEYED_BY_DATA = ("counts", "states", "would_fail", "reasons")


def flags():
    return {
        name: {opt for each in command.params for opt in (*each.opts, *each.secondary_opts) if opt[0] == "-"}
        for name, command in commands().items()
    }


def settings():
    return {
        "dagman.toml": {"backend", "notify", "categories.NAME.backend", "NAME.type", "rules"},
        "[[rules]]": set(rules.READERS),
        "[dag]": set(config._OF_SITE),
        "[local]": set(READERS),
        "[slurm]": {
            *Slurm.requests,
            *Slurm.own_settings,
            *batch.SETTINGS,
            *batch.PACK_READERS,
            "time",
            "categories",
        },
        "[gridengine]": {
            *GridEngine.requests,
            *GridEngine.own_settings,
            *batch.SETTINGS,
            *batch.PACK_READERS,
            "time",
            "categories",
        },
        "[ssh]": set(ssh._OF_ALL),
        "[ssh.hosts.NAME]": set(ssh._OF_A_HOST),
        "[htcondor]": set(htcondor._READERS),
        "[stork]": {"queue", *StorkSettings._fields},
        "[http]": set(WebSettings._fields),
        "[s3]": set(S3_SETTINGS),
        "[s3.BUCKET]": set(S3_SETTINGS),
        "[fsspec.SCHEME]": set(),  # its keys are those of the scheme's class
    }


def python_names():
    """For a class: its fields and properties, and its methods with their arguments."""
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (dagman, stork, dagman.batch, dagman.problems)
        for name in module.__all__
    }
    for module in (dagman.backend, dagman.job):
        own = (
            each
            for each in vars(module).values()
            if inspect.isclass(each) and each.__module__ == module.__name__
        )
        exported |= {f"{module.__name__}.{each.__name__}": each for each in own}
    return {name: set(_members(kind)) for name, kind in exported.items()}


def _members(kind):
    if inspect.isfunction(kind) or kind is dagman.batch.BatchBackend:  # only its `dialect` is public
        return
    if issubclass(kind, Enum):
        yield from kind.__members__
        return
    yield from getattr(kind, "_fields", ())
    yield from (field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        function = getattr(member, "__func__", member)
        if isinstance(member, property) and name[0] != "_":
            yield name
        elif inspect.isfunction(function) and (
            name[0] != "_" or (name == "__init__" and kind in (dagman.Workflow, stork.Queue))
        ):
            arguments = [
                each for each in inspect.signature(function).parameters if each not in ("self", "cls")
            ]
            yield f"{name}({', '.join(arguments)})"


def json_keys(folder):
    def output(line):
        program, *words = line.split()
        command = [warm_python(DAG if program == "dag" else STORK), shutil.which(program), *words, "--json"]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return json.loads(ended.stdout.splitlines()[0] if " logs " in line else ended.stdout)

    for name, text in FILES.items():
        (folder / name).write_text(text)
    subprocess.run(
        ["dag", "submit", "--cpus", "4", "--detach", "d.dag"], cwd=folder, check=True, capture_output=True
    )
    try:
        until(
            lambda: (
                [
                    (status := output("dag status"))["counts"].get(word)
                    for word in ("done", "failed", "running")
                ]
                == [2, 1, 2]
                and status["running"]
            )
        )
        outputs = {"dag status": output("dag status"), "dag hold": output("dag hold below --dry-run")}
    finally:
        subprocess.run(["dag", "stop"], cwd=folder, check=True, capture_output=True)
    lines = [
        "dag check d.dag",
        "dag graph d.dag",
        "dag why bad",
        "dag logs good",
        "dag report",
        "dag history",
    ]
    outputs |= {" ".join(line.split()[:2]): output(line) for line in lines}
    outputs["dag submit --dry-run"] = output("dag submit --dry-run -force d.dag")
    output("stork submit --queue q --wait lot.stork")
    outputs["stork status"] = output("stork status --queue q --all")
    del outputs["dag report"]["summary"]  # which is that of dag status
    rows = {}
    for name, value in outputs.items():
        for path, key in _keys(value, f"{name} --json "):
            rows.setdefault(path.strip(), set()).add(key)
    rows["dag report --json"].add("summary")
    return rows


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path, key
            if key not in KEYED_BY_DATA:
                yield from _keys(item, f"{path}.{key}")


def promised():
    lines = Path(__file__).with_name("promised.txt").read_text().splitlines()
    rows = (line.partition(":") for line in lines if not line.startswith("#"))
    return {name: {item.strip() for item in items.split(";") if item} for name, _, items in rows}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for section in (flags(), json_keys(Path(folder)), settings(), python_names()):
            for name, items in section.items():
                print(f"{name}: {'; '.join(sorted(items))}".rstrip())
