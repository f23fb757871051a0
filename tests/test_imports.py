"""No import circle, among modules or among the folders beside each other. pyproject.toml has the layers."""

import grimp
import networkx
import pytest

# Expressions call functions, and some functions evaluate expressions.
EVALUATOR = "dagman.language.classad."


@pytest.fixture(scope="module")
def imports():
    """Those inside functions and under TYPE_CHECKING too."""
    graph = grimp.build_graph("dagman", "stork", cache_dir=None)
    return [
        (module, each) for module in graph.modules for each in graph.find_modules_directly_imported_by(module)
    ]


def circles(edges):
    groups = networkx.strongly_connected_components(networkx.DiGraph(edges))
    return [
        sorted(group) for group in groups if len(group) > 1 and not all(EVALUATOR in name for name in group)
    ]


def test_no_module_imports_itself_through_others(imports):
    assert len(imports) > 1000
    assert circles(imports) == []


def test_no_folder_imports_itself_through_its_neighbours(imports):
    between_neighbours = []
    for importer, imported in imports:
        ours, theirs = importer.split("."), imported.split(".")
        depth = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False), 1) if a != b), 0)
        if depth > 1:  # backends are installed inside dagman, and use Stork
            between_neighbours.append((".".join(ours[:depth]), ".".join(theirs[:depth])))
    assert circles(between_neighbours) == []
