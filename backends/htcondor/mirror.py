"""Bringing back what a job has made and not declared, from a sandbox that stands for its folder (`dag_mirror_folder`).

HTCondor returns the listed files, or else those at the top, and writes over what is in their way. So a shell around the
program gathers the others in one folder, which is listed, and they are put in their places here.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator

from dagman._backends.worker.files.kept_files import place_to_keep
from dagman._backends.worker.files.mirror import TEMPORARY, lies_in, normalized
from dagman.job import Job

# HTCondor's own files, some of which are credentials, and what no job means to keep.
_STAYS_BEHIND = (
    *("./.dagman-*", "./_condor_*", "./.condor_*", "./.*.ad", "./.chirp.config", "./.docker_*", "./docker_stderror"),
    "*/__pycache__",
)  # fmt: skip
# An argument cannot hold a line break, so each of these lines is a whole command.
_SCRIPT = f"""\
home=$1 made=$2 signal=$3 sent=$4 program=$5 declared=$6; shift 6
if [ . -ef "$home" ]; then exec "$program" "$@"; fi
if [ "$sent" = yes ]; then program=./${{program##*/}}; chmod +x "$program"; fi
mkdir -p "$made" {TEMPORARY} || exit
export TMPDIR="$PWD/{TEMPORARY}" TMP="$PWD/{TEMPORARY}" TEMP="$PWD/{TEMPORARY}"
[ -e .dagman-began ] || touch .dagman-began
until touch .dagman-now || exit; [ "$(find .dagman-now -newer .dagman-began)" ]; do :; done
exec 3<&0; "$program" "$@" <&3 3<&- & child=$!
trap 'kill -$signal $child' "$signal"
while wait $child; code=$?; kill -0 $child 2>/dev/null; do :; done
newer=-cnewer; find .dagman-now -cnewer .dagman-began >/dev/null 2>&1 || newer=-newer
proxy=${{X509_USER_PROXY##*/}}; set -- -path "./${{proxy:-.dagman-now}}"
for own in /tmp /var/tmp; do if [ ".$own" -ef $own ]; then set -- "$@" -o -path ".$own"; fi; done
find . \\( "$@" {" ".join(f"-o -path '{each}'" for each in _STAYS_BEHIND)} \\) -prune -o -type f $newer .dagman-began \
-exec /bin/sh -c 'for file; do to=$0/$file; [ -d "${{to%/*}}" ] || mkdir -p "${{to%/*}}"; \
ln -f "$file" "$to" 2>/dev/null || cp -p "$file" "$to" || exit; done' "$made" {{}} + || [ $code != 0 ] || code=1
set -f; IFS=,; for name in $declared; do case /$name/ in */../*) ;; *) rm -rf "$made/$name" ;; esac; done
mkdir -p "$made"; exit $code"""


def is_gathered(job: Job) -> bool:
    """A job that sends its files elsewhere, or whose program no list of files can name, is left to HTCondor's rules."""
    may_get_sandbox = job.commands.get("should_transfer_files", "").upper() != "NO"
    is_on_a_slot = job.universe in ("vanilla", "container", "docker")
    transfer = job.transfer
    is_plain = (
        bool(job.executable) and "," not in job.executable and not (transfer.destination or transfer.remaps)
    )
    return transfer.mirrors_folder and may_get_sandbox and is_on_a_slot and is_plain


def folder_for(tag: str) -> str:
    return f".dagman-made.{tag}"


def shell_arguments(job: Job, tag: str) -> list[str]:
    """Those with which /bin/sh runs the job's program."""
    return [
        *("-c", _SCRIPT.replace("\n", "; "), "dagman", job.folder, folder_for(tag)),
        *(str(job.supervision.kill_signal), "yes" if job.transfer.executable else "no", job.executable),
        *(",".join(job.transfer.outputs or ()), *job.arguments),
    ]


def put_in_place(job: Job, tag: str, began: float) -> list[str]:
    """Returns the files that were in the way, and are kept beside their places. It can be repeated after a crash."""
    top, inputs, kept = os.path.join(job.folder, folder_for(tag)), normalized(job.transfer.inputs), []
    for name in _files_in(top):
        new, target = os.path.join(top, name), os.path.realpath(os.path.join(job.folder, name))
        if os.path.isfile(target) and filecmp.cmp(new, target, shallow=False):
            os.unlink(new)
            continue
        # The job may update a file that it got, unless that has changed here since.
        if os.path.isfile(target) and not (lies_in(name, inputs) and os.path.getmtime(target) <= began):
            os.rename(target, place_to_keep(target))
            kept.append(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(new, target)
    shutil.rmtree(top, ignore_errors=True)
    return kept


def _files_in(top: str) -> Iterator[str]:
    for folder, _, names in os.walk(top):
        yield from (os.path.relpath(os.path.join(folder, name), top) for name in names)
