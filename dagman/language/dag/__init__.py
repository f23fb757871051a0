"""The DAG language: from files to a `Dag`.

`lines` gives a file's lines and `words` takes one apart. A `Scope` is one DAG file or one copy of a splice:
it reads its lines into the graph, with the help of `settings` and `variables` for nodes and `extras` for the
DAG as a whole. `reader` walks the scopes, and `marks` reads rescue files.
"""

from dagman.language.dag.marks import read_marks
from dagman.language.dag.reader import read_dag

__all__ = ["read_dag", "read_marks"]
