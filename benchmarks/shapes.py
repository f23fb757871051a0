"""DAGs of awkward shapes, each at two sizes. Nodes are NOOP unless the shape needs a job.

shapes.py [DEPTH]    of the smaller chain, 10,000 unless given. The other shapes are in proportion.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from measuring import measure, new_folder, print_row, write_lines

NO_WORK = ["executable = /bin/true", "queue"]


def noop_nodes(prefix: str, count: int) -> list[str]:
    return [f"JOB {prefix}{number} j.sub NOOP" for number in range(count)]


def join(size: int, _: Path) -> Iterator[str]:
    yield from noop_nodes("p", size) + noop_nodes("c", size)
    parents, children = (" ".join(f"{side}{number}" for number in range(size)) for side in "pc")
    yield f"PARENT {parents} CHILD {children}"


def chain(size: int, _: Path) -> Iterator[str]:
    yield from noop_nodes("n", size)
    yield from (f"PARENT n{number + 1} CHILD n{number}" for number in range(size - 1))


def categories(size: int, _: Path) -> Iterator[str]:
    yield from noop_nodes("n", 10 * size)
    yield from (f"CATEGORY n{number} c{number % size}" for number in range(10 * size))
    yield from (f"MAXJOBS c{number} 1" for number in range(size))


def subdags(size: int, folder: Path) -> Iterator[str]:
    for number in range(size):
        write_lines(folder / f"s{number}.dag", noop_nodes("n", 100))
        yield f"SUBDAG EXTERNAL s{number} s{number}.dag"


def splices(size: int, folder: Path) -> Iterator[str]:
    for level in range(size):
        deeper = [f"SPLICE S s{level + 1}.dag", "PARENT n0 CHILD S"] if level + 1 < size else []
        write_lines(folder / f"s{level}.dag", noop_nodes("n", 10) + deeper)
    yield "SPLICE S s0.dag"


def files(size: int, folder: Path) -> Iterator[str]:
    for number in range(size):
        write_lines(folder / f"n{number}.sub", [f"arguments = {number}", *NO_WORK])
        yield f"JOB n{number} n{number}.sub"


def queue(size: int, folder: Path) -> Iterator[str]:
    write_lines(folder / "j.sub", ["executable = /bin/true", "arguments = $(Process)", f"queue {size}"])
    yield "JOB n j.sub"


USUAL_DEPTH = 10_000
SHAPES = {
    "{0:,} parents joined to {0:,} children": (join, 3000),
    "a chain {:,} deep": (chain, USUAL_DEPTH),
    "{:,} categories of ten nodes": (categories, 1000),
    "{:,} sub-DAGs of 100 nodes": (subdags, 100),
    "splices nested {:,} deep": (splices, 100),
    "{:,} jobs, each with its own submit file": (files, 1000),
    "`queue {}`": (queue, 10_000),
}


def main(depth: int = USUAL_DEPTH) -> None:
    for title, (write, usual) in SHAPES.items():
        small = max(1, usual * depth // USUAL_DEPTH)
        cells, costs = [title.format(small)], []
        for size in (small, 10 * small):
            with new_folder() as folder:
                write_lines(folder / "w.dag", write(size, folder))
                costs.append(measure("dag submit --cpus 2 w.dag", folder))
                kept = sum(path.is_file() for path in (folder / "w.dag.run").rglob("*"))
            cells.append(f"{costs[-1].seconds:.2f} s, {costs[-1].mib:.0f} MiB")
        growth = f"{costs[1].seconds / costs[0].seconds:.1f}, {costs[1].mib / costs[0].mib:.1f}"
        print_row(*cells, growth, str(kept))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
