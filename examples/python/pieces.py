"""Data that is split into pieces, whose number is known only when the split has run.

Raise LINES and run it again: the pieces that came out as before are not counted again.
The lines `# %%` divide it into the cells of a notebook.
"""

import random
from collections import Counter
from pathlib import Path

from dagman import Workflow


def write_text(path, lines):
    draw = random.Random(0)
    words = ["the", "quick", "brown", "fox"]
    Path(path).write_text("".join(" ".join(draw.choices(words, k=8)) + "\n" for _ in range(lines)))
    return lines


def count_words(path):
    return Counter(Path(path).read_text().split())


def add_up(counts):
    return {"pieces": len(counts), "words": sum(counts, Counter())}


wf = Workflow("pieces")

# %% The data
LINES = 1000
lines = wf.python(write_text, "text.txt", LINES, outputs="text.txt", name="text")

# %% Split, count each piece, and add up
command = "mkdir -p pieces; split -l 400 text.txt pieces/; ls pieces/*"
split = wf.shell(command, inputs="text.txt", outputs="pieces", name="split")
paths = wf.python(str.split, split, name="paths")
counts = wf.map(count_words, paths, inputs=lambda path: path)
total = wf.python(add_up, counts)

# %% Run it
run = wf.run()
word, times = run[total["words"]].most_common(1)[0]
print(f"Of {run[lines]} lines in {run[total['pieces']]} pieces, {word!r} is commonest: {times} times")
