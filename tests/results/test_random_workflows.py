"""Random DAGs through random edits, failures and kills. Afterwards the results are those of a run from nothing, and
no node has run that did not need to. SEEDS=200 in the environment tries more."""

import os
import random
import subprocess
from collections import Counter

import pytest

# Its output is one of three values, so that a changed node often makes the same as before.
STEP = """#!/bin/sh
name=$1 parameter=$2; shift 2
echo $name >> trouble/ran
if [ -e trouble/$name.kills ]; then rm trouble/$name.kills; echo half > $name.out; kill -9 $(cat trouble/manager); fi
if [ -e trouble/$name.fails ]; then echo half > $name.out; exit 1; fi
echo $(($( (echo VERSION $parameter; cat "$@") | cksum | cut -d' ' -f1) % 3)) > $name.out
"""
SUBMIT = """executable = step$(program).sh
arguments = $(JOB) $(parameter) $(reads)
dag_inputs = $(reads)
dag_expected_outputs = $(JOB).out
request_memory = $(memory)
queue
"""
SOURCES = ("s0", "s1", "s2")
ROUNDS = 5


class Model:
    """The workflow, and what each node has seen when it last succeeded."""

    def __init__(self, lab, chance):
        self.lab, self.chance = lab, chance
        self.nodes, self.seen, self.count = {}, {}, 0
        self.sources, self.versions = dict.fromkeys(SOURCES, 0), [0, 0]
        self.inside = chance.random() < 0.3  # whether it all is a sub-DAG
        lab.write("step.sub", SUBMIT)
        lab.write("trouble/ran")
        for _ in range(chance.randint(3, 6)):
            self.add_node()

    def add_node(self):
        files = [*SOURCES, *(f"{name}.out" for name in self.nodes)]
        reads = ["s0", *self.chance.sample(files[1:], self.chance.randint(1, 2))]
        self.count += 1
        self.nodes[f"n{self.count}"] = {
            "parameter": 0,
            "program": self.count % 2,
            "memory": 10,
            "reads": reads,
        }

    def edit(self):
        chance = self.chance
        name, node = chance.choice(list(self.nodes.items()))
        match chance.choice(["parameter", "source", "program", "memory", "add", "drop", "delete", "touch"]):
            case "parameter":
                node["parameter"] += 1
            case "source":
                self.sources[chance.choice(SOURCES[1:])] += 1
            case "program":
                self.versions[node["program"]] += 1
            case "memory":
                node["memory"] += 1
            case "add":
                self.add_node()
            case "drop":
                del node["reads"][max(1, len(node["reads"]) - 1) :]
            case "delete" if name in self.seen and (self.lab.folder / f"{name}.out").exists():
                self.lab.remove(f"{name}.out")
                del self.seen[name]

    def write(self):
        """Every file is written anew, so that only its content can tell a change."""
        lines = []
        for name, node in self.nodes.items():
            values = " ".join(
                f'{key}="{value}"' for key, value in (node | {"reads": " ".join(node["reads"])}).items()
            )
            lines += [f"JOB {name} step.sub", f"VARS {name} {values}"]
            lines += [f"PARENT {each[:-4]} CHILD {name}" for each in node["reads"] if each.endswith(".out")]
        self.lab.write("d.dag", "SUBDAG EXTERNAL all in.dag\n")
        self.lab.write("in.dag" if self.inside else "d.dag", "\n".join(lines) + "\n")
        for name, value in self.sources.items():
            self.lab.write(name, f"{value}\n")
        for number, version in enumerate(self.versions):
            self.lab.write(f"step{number}.sh", STEP.replace("VERSION", str(version)))

    def from_nothing(self):
        """By node: all that it sees, and what it makes."""
        texts, nodes = {name: f"{value}\n" for name, value in self.sources.items()}, {}
        for name, node in self.nodes.items():
            text = f"{self.versions[node['program']]} {node['parameter']}\n" + "".join(
                map(texts.get, node["reads"])
            )
            texts[f"{name}.out"] = f"{cksum(text) % 3}\n"
            nodes[name] = (text, *node["reads"]), texts[f"{name}.out"]
        return nodes


def cksum(text):
    return int(subprocess.run(["cksum"], input=text, capture_output=True, text=True).stdout.split()[0])


def submit_and_be_killed(lab):
    with subprocess.Popen(
        ["sh", "-c", "echo $$ > trouble/manager; exec dag submit --cpus 4 --redo-changed d.dag"],
        cwd=lab.folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as manager:
        assert manager.wait() == -9


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 4))))
def test_results_are_those_of_a_run_from_nothing_and_no_work_is_wasted(lab, seed):
    chance = random.Random(seed)
    model = Model(lab, chance)
    for _ in range(ROUNDS):
        model.write()
        lab.write("trouble/ran")
        expected = model.from_nothing()
        needed = Counter(name for name, (sees, _) in expected.items() if model.seen.get(name) != sees)
        victim, trouble = (
            chance.choice([*needed] or [None]),
            chance.choice(["none", "none", "fails", "kills"]),
        )
        if victim and trouble == "fails":
            lab.write(f"trouble/{victim}.fails")
            lab.submit(changed="redo")
            assert lab.code == 1
            lab.remove(f"trouble/{victim}.fails")
            needed[victim] += 1
        elif victim and trouble == "kills":
            lab.write(f"trouble/{victim}.kills")
            submit_and_be_killed(lab)
        lab.submit()  # nothing was touched since the trouble, so there is nothing to ask
        assert lab.code == (0 if needed else "declined"), lab.said
        assert {name: lab.read(f"{name}.out") for name in expected} == {
            name: made for name, (_, made) in expected.items()
        }
        assert Counter(lab.read("trouble/ran").split()) == needed, lab.said
        model.seen = {name: sees for name, (sees, _) in expected.items()}
        for _ in range(chance.randint(0, 3)):
            model.edit()
