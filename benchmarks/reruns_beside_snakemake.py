"""Put one pipeline through everyday changes under dagman and under Snakemake, and print the manual's table.

    python benchmarks/reruns_beside_snakemake.py [PATH_OF_SNAKEMAKE]

Each change is made to a project that has just run. A result is stale if it differs from that of a run
from nothing. It needs bwa, samtools and bcftools. The exit code is 1 if dagman leaves a stale result.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLE = HERE.parent / "examples" / "python" / "variants"
LONG_AGO = (1e9, 1e9)


def edit(old, new, *files):
    def change(folder):
        for path in (folder / name for name in files or ("pipeline.py", "Snakefile")):
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))

    return change


def other_reads(folder):
    samples = folder / "data/samples"
    (samples / "B.fastq").write_bytes((samples / "C.fastq").read_bytes())


def older_reads(folder):
    other_reads(folder)
    os.utime(folder / "data/samples/B.fastq", LONG_AGO)


def new_times(folder):
    """As a copy that keeps no times leaves them: in the order of the names."""
    for path in sorted(folder.glob("[!.]*/**/*")):
        if path.is_file() and not path.relative_to(folder).parts[0].startswith("variants."):
            path.touch()
            time.sleep(0.01)


CHANGES = {
    "Nothing": lambda folder: None,
    "A sample is added": edit('["A", "B"]', '["A", "B", "C"]'),
    "A sample is dropped": edit('["A", "B"]', '["A"]'),
    "A sample's reads are replaced": other_reads,
    "The same, by a file with an older date": older_reads,
    "A sample's reads are only touched": lambda folder: (folder / "data/samples/B.fastq").touch(),
    "All files get new dates, as from `cp -r`": new_times,
    "A parameter of the caller changes": edit("MUTATION_RATE = 0.001", "MUTATION_RATE = 1e-9"),
    "The mapper gets more threads": edit("THREADS = 1", "THREADS = 2"),
    "The indexing command changes, but not what it writes": edit("samtools index", "samtools index -b"),
    "The plotting script is edited": edit("BINS = 10", "BINS = 20", "scripts/plot_quals.py"),
    "A module that it imports is edited": edit("steelblue", "firebrick", "scripts/histogram.py"),
    "An intermediate file is deleted": lambda folder: (folder / "mapped/A.bam").unlink(),
    "The plot is deleted": lambda folder: (folder / "plots/quals.svg").unlink(),
}


def new_project(folder):
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(HERE / "variants.smk", folder / "Snakefile")
    subprocess.run([sys.executable, "simulate.py"], cwd=folder, check=True)
    return folder


def run_dagman(folder):
    """The number of jobs that ran."""
    journal = folder / "variants.dag.run/journal"
    before = journal.read_text().count('"e":"Submitted"') if journal.exists() else 0
    subprocess.run([sys.executable, "pipeline.py"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return journal.read_text().count('"e":"Submitted"') - before


def run_snakemake(folder):
    command = [sys.argv[1] if sys.argv[1:] else "snakemake", "--cores", "2"]
    said = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return len(re.findall(r"^Finished job.*\(Rule: (?!all\))", said, re.MULTILINE))


def results(folder):
    calls = [
        line for line in (folder / "calls/all.vcf").read_text().splitlines() if not line.startswith("##")
    ]
    return calls, (folder / "plots/quals.svg").read_text()


def from_nothing(changed, folder):
    new_project(folder)
    shutil.copy(changed / "pipeline.py", folder)
    for name in ("scripts", "data/samples"):
        shutil.copytree(changed / name, folder / name, dirs_exist_ok=True)
    run_dagman(folder)
    return results(folder)


def main(top):
    print("| Change | dagman | Snakemake |\n| --- | --- | --- |")
    is_ours_stale = False
    for number, (name, change) in enumerate(CHANGES.items()):
        cells, right = [], None
        for run in (run_dagman, run_snakemake):
            folder = new_project(top / f"{number}-{run.__name__}")
            run(folder)
            change(folder)
            jobs = run(folder)
            right = right or from_nothing(folder, top / f"{number}-right")
            is_stale = results(folder) != right
            is_ours_stale |= is_stale and run is run_dagman
            cells.append(f"{jobs}, **stale**" if is_stale else str(jobs))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return int(is_ours_stale)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
