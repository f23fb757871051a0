"""Seeded tests on generated descriptions. FUZZ_ROUNDS makes them longer."""

import os
import random
import shlex

from dagman.common.problems import InvalidInput
from dagman.language.submit.catalogue import ALIASES
from tests.language.submit.node import Node

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
MACROS = ["a", "b", "c"]
SCRAPS = [
    *"$()\"'\\,;=:#[]{}%+-.*/ \t\x1fé\udce9",
    *["$(", "$$(", "$$([", "])", "$INT(", "$REAL(", "$Fdnq(", "$SUBSTR(", "$CHOICE(", "$EVAL(", "$STRING("],
    *["$RANDOM_INTEGER(", "$RANDOM_CHOICE(", "$ENV(", "$(a)", "$(b)", "$(Item)", "%d", "%s", "%f", "a", "b"],
    *["0", "1", "2", "1e400", "9" * 30, "²", "true", "GB", "undefined", "error", "time()", " in ", " from "],
]
OPENINGS = [
    "if ",
    "elif ",
    "else",
    "endif",
    "queue ",
    "queue a,b in ",
    "include : ",
    "+A = ",
    "a @=",
    "@",
    ")",
]
# Values that are right for each command, whichever of 1, 2 and 3 stands for the @.
SOUND = {
    "arguments": "x @",
    "output": "o@",
    "initialdir": "d@",
    "environment": "A=@",
    "request_memory": "@GB",
    "request_cpus": "NumJobStarts + @",
    "retry_request_memory_increase": "@",
    "transfer_input_files": "f@",
    "max_retries": "@",
    "periodic_hold": "$CHOICE(@,x,false,MemoryUsage,Own)",
    "+Own": "$CHOICE(@,x,1,DiskUsage,2)",
    "+PeriodicRemove": "$CHOICE(@,x,false,A,B)",
    "error": "$CHOICE(@,x,e,$$(Name),f)",
    "universe": "$CHOICE(@,x,local,vanilla,java)",
    "container_image": "i@",
    "shell": "$SUBSTR(two,@)",
    "hold": "@ == 1",
}


def test_junk_gives_jobs_or_a_problem_with_a_place(tmp_path):
    chance = random.Random(1)
    node = Node(tmp_path, run_programs=False)
    starts = [*OPENINGS * 4, *(f"{name} = " for name in [*ALIASES, *MACROS * 10])]
    outcomes = set()
    for _ in range(ROUNDS * 5):
        lines = [
            chance.choice(starts) + "".join(chance.choices(SCRAPS, k=chance.choice([1, 1, 2, 3, 8])))
            for _ in range(chance.randint(1, 4))
        ]
        try:
            outcomes.add(all(dict(job.commands) for job in node.jobs("\n".join(lines))))
        except InvalidInput as error:
            assert all(problem.place.file and problem.hint for problem in error.problems), lines
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_what_is_kept_from_earlier_nodes_never_changes_a_job(tmp_path):
    chance = random.Random(2)
    numbers = ["1", "2", "$(a)", "$(b:2)", "$(c:3)", "$(JOB)", "$(Cluster)", "$(Item:1)"]
    for _ in range(ROUNDS // 3):
        lines = ["two = xy"]
        for name in chance.sample(list(SOUND), 5):
            line = f"{name} = {SOUND[name].replace('@', chance.choice(numbers))}"
            lines.append(f"if $(a) == 1\n{line}\nendif" if chance.random() < 0.1 else line)
        lines.append(chance.choice(["queue", "queue 2", "queue in (1 2 3)", "queue b in (3 1)"]))
        text, veteran = "\n".join(lines), Node(tmp_path)
        for _ in range(6):
            context = {
                "before": {name: chance.choice("123") for name in chance.choice(["a", "ab"])},
                "after": {name: chance.choice("123") for name in chance.choice(["", "", "c"])},
                "name": chance.choice("123"),
                "cluster": chance.randint(1, 3),
            }
            assert veteran.jobs(text, **context) == Node(tmp_path).jobs(text, **context), text


def test_any_words_survive_quoting(node):
    chance = random.Random(3)
    for _ in range(ROUNDS):
        words = ["".join(chance.choices("ab '\"\\\t#;é\xa0", k=chance.randint(0, 5))) for _ in range(3)]
        quoted = " ".join("'" + word.replace("'", "''").replace('"', '""') + "'" for word in words)
        assert node.job(f'arguments = "{quoted}"').arguments == tuple(words), shlex.join(words)
