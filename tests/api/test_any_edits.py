"""Random workflows under random edits, failures and kills. After each, the results are those of a run from nothing,
and exactly the nodes ran that had to. The model below says both, and shares no code with dagman."""

import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from dagman import Workflow
from tests.api.edited_workflow import SPREAD, fill
from tests.waiting import until

SEEDS = range(int(os.environ.get("DAGMAN_TEST_SEEDS", 3)))
STEPS = 8
TOOL = 'factor={}; sum=$1; shift; for each in $(cat "$@"); do sum=$((sum + factor * each)); done; echo $((sum % {}))\n'


def build(nodes):
    return fill(Workflow("w"), nodes)


class Model:
    def __init__(self, seed):
        self.dice, self.nodes, self.factor = Random(seed), {}, 1
        self.sources = {f"in{number}": 0 for number in range(3)}
        self.made_from = {}  # by node: all that its standing result rests on
        self.names = (f"n{number}" for number in range(1000))
        for _ in range(5):
            self.add_node()
        self.save(*self.sources, "tool.sh")

    def save(self, *files):
        for name in files:
            text = TOOL.format(self.factor, SPREAD) if name == "tool.sh" else f"{self.sources[name]}\n"
            Path(name).write_text(text)

    def results(self):
        results = {}
        for name, node in self.nodes.items():
            read = self.sources[node["source"]] + sum(results[each] for each in node["parents"])
            results[name] = (node["number"] + read * (1 if node["is call"] else self.factor)) % SPREAD
        return results

    def rests_on(self, name):
        node, results = self.nodes[name], self.results()
        parents = [(each, results[each]) for each in node["parents"]]
        return (
            node["number"],
            node["source"],
            self.sources[node["source"]],
            parents,
            node["is call"] or self.factor,
        )

    def due(self):
        return {name for name in self.nodes if self.made_from.get(name) != self.rests_on(name)}

    def descendants(self, first):
        found = {first}
        for name, node in self.nodes.items():
            found |= {name} if found.intersection(node["parents"]) else set()
        return found - {first}

    def any_node(self):
        return self.dice.choice(list(self.nodes))

    # Edits

    def add_node(self):
        parents = self.dice.sample(list(self.nodes), min(len(self.nodes), self.dice.randrange(3)))
        source, is_call = self.dice.choice(list(self.sources)), self.dice.random() < 0.4
        node = {"parents": parents, "source": source, "is call": is_call, "number": 0, "priority": 0}
        self.nodes[next(self.names)] = node

    def drop_node(self):
        if len(self.nodes) > 3:
            del self.nodes[name := self.any_node()]
            for node in self.nodes.values():
                node["parents"] = [each for each in node["parents"] if each != name]

    def drop_edge(self):
        del self.nodes[self.any_node()]["parents"][:1]

    def change_number(self):
        self.nodes[self.any_node()]["number"] += self.dice.choice([1, SPREAD])

    def change_priority(self):
        self.nodes[self.any_node()]["priority"] += 1

    def edit_source(self):
        self.sources[name := self.dice.choice(list(self.sources))] += self.dice.choice([0, 1, SPREAD])
        self.save(name)

    def edit_tool(self):
        self.factor += 1
        self.save("tool.sh")

    def delete_output(self):
        Path(f"out/{(name := self.any_node())}").unlink(missing_ok=True)
        self.made_from.pop(name, None)

    def edit(self):
        edits = [self.add_node, self.drop_node, self.drop_edge, self.change_number, self.change_priority]
        self.dice.choice([*edits, self.edit_source, self.edit_source, self.edit_tool, self.delete_output])()


def ran():
    names = Path("ran").read_text().split() if os.path.exists("ran") else []
    Path("ran").write_text("")
    return sorted(names)


def run_with_failure(model, victim):
    Path(f"{victim}.fails").touch()
    assert not build(model.nodes).run(quiet=True).ok
    os.unlink(f"{victim}.fails")
    reached = model.due() - model.descendants(victim)
    assert ran() == sorted(reached)
    model.made_from |= {name: model.rests_on(name) for name in reached}
    model.made_from.pop(victim)


def run_until_killed(model, victim):
    """The jobs that it leaves are taken up, so the next run's account covers both."""
    Path(f"{victim}.waits").touch()
    code = f"import dagman, json, sys; from {fill.__module__} import fill\n"
    code += "fill(dagman.Workflow('w'), json.loads(sys.argv[1])).run(quiet=True)"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    script = subprocess.Popen([sys.executable, "-c", code, json.dumps(model.nodes)], env=environment)
    until(lambda: os.path.exists("ran") and victim in Path("ran").read_text().split())
    script.kill(), script.wait()
    os.unlink(f"{victim}.waits")


@pytest.mark.parametrize("seed", SEEDS)
def test_results_are_as_from_nothing_and_no_node_runs_without_need(seed):
    model = Model(seed)
    for _ in range(STEPS):
        mishap = model.dice.choice([None, None, None, run_with_failure, run_until_killed])
        if mishap and model.due():
            mishap(model, model.dice.choice(sorted(model.due())))
        wf = build(model.nodes)
        planned = wf.plan()
        run = wf.run(quiet=True)
        assert run.ok
        assert ran() == sorted(model.due())
        assert mishap is run_until_killed or model.due() == run.reasons.keys() <= planned.keys()
        assert {name: int(Path(f"out/{name}").read_text()) for name in model.nodes} == model.results()
        assert all(run[name] == model.results()[name] for name in model.nodes if model.nodes[name]["is call"])
        model.made_from = {name: model.rests_on(name) for name in model.nodes}
        for _ in range(model.dice.randrange(3)):
            model.edit()
