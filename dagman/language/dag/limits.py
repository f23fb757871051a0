"""How much a DAG may hold."""

LINE_CHARACTERS = 1 << 28  # one PARENT line may name ten million nodes
NODES = 100_000_000
FILES = 200_000  # spliced or included, each time counted
INCLUDE_DEPTH = 100
SPLICE_DEPTH = 2000
PROBLEMS = 100
