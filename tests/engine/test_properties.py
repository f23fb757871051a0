"""Random graphs through random orders of events, with the engine's promises checked after each one."""

import random
from collections import Counter

import pytest

from dagman.backend import Ended, Interrupted
from dagman.engine import actions, facts
from dagman.engine.stall import facts_to_end_stall
from dagman.engine.state.dag import HELD, IDLE
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, POST, PRE, READY, SUBMITTED, WAITING
from dagman.graph.spec import Kind
from dagman.job import Job, Policy
from dagman.run.steering.selection import with_descendants
from dagman.settings import Settings
from tests.engine.simulation import Simulation, state_of

INNER = "JOB x j\nJOB y j\nJOB z j\nPARENT x CHILD z\nRETRY y 1\n"
POLICIES = [
    {"OnExitRemove": "NumJobCompletions > 1 || ExitCode =?= 0"},
    {"OnExitHold": "ExitCode != 0 && NumJobStarts < 2", "PeriodicRelease": "true"},
    {"OnExitHold": "ExitCode == 2"},
]


class World:
    """A random DAG, and what the test knows of it without asking the engine."""

    def __init__(self, folder, seed):
        self.random = chance = random.Random(seed)
        self.names = names = [f"n{number}" for number in range(chance.randint(1, 14))]
        self.strong, self.weak = ({name: set() for name in names} for _ in range(2))
        lines = [line for name in names for line in self.node_lines(name)]
        for _ in range(chance.randint(0, len(names)) if len(names) > 1 else 0):
            cut = chance.randrange(1, len(names))
            parents, children = (
                chance.choices(side, k=chance.randint(1, 3)) for side in (names[:cut], names[cut:])
            )
            weak = chance.random() < 0.2
            lines.append(f"{'WEAK ' * weak}PARENT {' '.join(parents)} CHILD {' '.join(children)}")
            for child in children:
                (self.weak if weak else self.strong)[child].update(parents)
        lines += [f"MAXJOBS {category} {chance.randint(1, 3)}" for category in "ab"]
        lines += ["FINAL last j"] * (chance.random() < 0.2) + ["SERVICE aside j"] * (chance.random() < 0.1)
        settings = Settings(
            **{
                limit: chance.choice([0, 1, 2, 3])
                for limit in ("max_jobs", "max_idle", "max_pre", "max_post")
            },
            order=chance.choice(["breadth-first", "depth-first"]),
            starts_per_second=chance.choice([0, 0, 2]),
            retry_delay=chance.choice([0, 0, 3]),
            always_run_post=chance.random() < 0.3,
        )
        jobs = {name: self.jobs() for name in names if chance.random() < 0.3}
        self.simulation = Simulation(
            folder, "\n".join(lines), settings, jobs=jobs, inner=INNER, queue_length=3
        )
        self.simulation.before_action = self.check_action
        self.last_start = {}

    def node_lines(self, name):
        chance = self.random
        kind = chance.choice(["JOB", "JOB", "JOB", "JOB", "DATA", "SUBDAG EXTERNAL"])
        yield f"{kind} {name} j {chance.choice(['', '', '', '', '', 'NOOP', 'DONE']) if kind == 'JOB' else ''}"
        for line, odds in {
            f"SCRIPT DEFER 2 1 PRE {name} s": 0.25,
            f"SCRIPT POST {name} s": 0.25,
            f"SCRIPT HOLD {name} s": 0.1,
            f"RETRY {name} {chance.randint(1, 2)}": 0.4,
            f"CATEGORY {name} {chance.choice('abc')}": 0.6,
            f"PRIORITY {name} {chance.randint(-2, 2)}": 0.5,
            f"ABORT-DAG-ON {name} 2": 0.04,
        }.items():
            if chance.random() < odds:
                yield line

    def jobs(self):
        attributes = self.random.choice([None, *POLICIES])
        job = Job("/bin/true", (), "/", policy=attributes and Policy(), attributes=attributes or {})
        return [job] * self.random.randint(1, 3)

    # Events

    def happen(self):
        simulation, chance = self.simulation, self.random
        out = simulation.queued + simulation.running
        if not out or chance.random() < 0.1:
            simulation.now += 1
            for fact in facts_to_end_stall(simulation.engine, simulation.now):
                simulation.record(fact)
            return
        tag = chance.choice(out)
        if tag in simulation.cancelled and chance.random() < 0.8:
            simulation.end(tag, Interrupted(simulation.now, tag, "cancelled"))
        elif tag in simulation.queued:
            simulation.start(tag)
        elif chance.random() < 0.05:
            simulation.end(tag, Interrupted(simulation.now, tag, chance.choice(["lost", "evicted"])))
        else:
            simulation.end(tag, Ended(simulation.now, tag, chance.choice([0, 0, 0, 0, 0, 0, 1, 2])))

    def steer(self):
        simulation, chance = self.simulation, self.random
        root, now = simulation.root, simulation.now
        some = chance.sample(self.names, k=min(2, len(self.names)))
        below = with_descendants(root, [root.graph.index[name] for name in some])
        choices = [
            facts.Paused(now, chance.random() < 0.5),
            facts.Throttled(now, root.id, chance.randint(0, 3), {"a": chance.randint(1, 3)}),
            facts.NodesHeld(now, root.id, some),
            facts.NodesReleased(now, root.id, self.names),
            facts.NodesEdited(now, root.id, some, {"x": "1"}, priority=chance.randint(-3, 3)),
        ]
        if not (root.stop or root.winding_up):
            choices.append(facts.NodesReset(now, root.id, [root.graph.names[node] for node in below]))
        if chance.random() < 0.1:
            choices = [
                facts.DagStopping(now, root.id, chance.choice(["drained", "removed", "killed"]), "test")
            ]
        simulation.record(chance.choice(choices))

    def let_go(self):
        self.simulation.record(facts.Paused(self.simulation.now, False))
        self.simulation.record(facts.NodesReleased(self.simulation.now, self.simulation.root.id, self.names))

    # Promises

    def startable(self, dag):
        """The ready nodes that no limit holds back, found the slow way."""
        states, engine = dag.nodes.states, self.simulation.engine
        submitted = [
            node for node in range(dag.nodes.size) if states[node] == SUBMITTED and node not in dag.services
        ]
        used = Counter(dag.specs[node].category for node in submitted)
        idle = sum(
            job.status in (IDLE, HELD)
            for cluster in engine.jobs.clusters.values()
            if cluster.dag is dag
            and dag.specs[cluster.node].kind is Kind.JOB
            and cluster.node not in dag.services
            for job in cluster.jobs
        )
        if engine.paused or 0 < dag.max_jobs <= len(submitted):
            return []
        limits = {
            name: throttle.limit for name, throttle in dag.throttles.items() if throttle.limit is not None
        }
        return [
            node
            for node, spec in enumerate(dag.specs)
            if states[node] == READY
            and node not in dag.held_nodes
            and node not in dag.delayed
            and used[spec.category] < limits.get(spec.category, 1e9)
            and not (spec.kind is Kind.JOB and 0 < dag.settings.max_idle <= idle)
        ]

    def check_action(self, action):
        engine, now = self.simulation.engine, self.simulation.now
        if isinstance(action, actions.Submit):
            dag, node = action
            startable = self.startable(dag)
            assert node in startable, "a limit was passed"
            assert dag.specs[node].priority == max(dag.specs[each].priority for each in startable)
            if rate := dag.settings.starts_per_second:
                assert now - self.last_start.get(dag.id, 0) >= 1 / rate
            self.last_start[dag.id] = now
            self.check_parents(dag, node)
        elif isinstance(action, facts.ScriptLaunched) and action.kind != "hold":
            dag = engine.dags[action.dag]
            running = sum(run.dag is dag and run.kind == action.kind for run in engine.scripts.values())
            assert not 0 < getattr(dag.settings, f"max_{action.kind}") <= running
            self.check_parents(dag, dag.graph.index[action.node])
        elif isinstance(action, facts.Launched):
            assert not engine.paused
            assert action.tag not in {getattr(fact, "tag", None) for fact in self.simulation.journal}

    def check_parents(self, dag, node):
        name = dag.graph.names[node]
        if dag is self.simulation.root and name in self.strong:
            state = {each: dag.nodes.states[dag.graph.index[each]] for each in self.names}
            assert all(state[parent] == DONE for parent in self.strong[name])
            assert all(state[parent] in (DONE, FAILED) for parent in self.weak[name])

    def check_nothing_idles(self):
        simulation = self.simulation
        engine = simulation.engine
        for dag in engine.dags.values():
            assert dag.nodes.counts == [dag.nodes.states[: dag.nodes.size].count(state) for state in range(8)]
            assert not self.startable(dag) or simulation.now < dag.next_start
            for state, kind in ((PRE, "pre"), (POST, "post")):
                waiting = [node for node in dag.nodes.having(state) if dag.queue_keys[node] is not None]
                limit = getattr(dag.settings, f"max_{kind}")
                assert (
                    not waiting or 0 < limit <= dag.scripts_running[kind] or (engine.paused and kind == "pre")
                )
        jobs = [job for cluster in engine.jobs.clusters.values() for job in cluster.jobs]
        if any(job.status == IDLE and job.tag is None for job in jobs):
            assert engine.paused or len(simulation.queued) >= simulation.queue_length

    def check_ending(self):
        root = self.simulation.root
        state = {name: root.nodes.states[root.graph.index[name]] for name in self.names}
        assert not self.simulation.queued + self.simulation.running
        if root.stop:
            assert set(state.values()) <= {DONE, FAILED, FUTILE, WAITING}
            return
        for name in self.names:
            doomed = any(state[parent] in (FAILED, FUTILE) for parent in self.strong[name]) or any(
                state[parent] == FUTILE for parent in self.weak[name]
            )
            assert state[name] in ((FUTILE, DONE) if doomed else (DONE, FAILED)), (
                "a failure stops only descendants"
            )
        if root.final is None:
            assert self.simulation.engine.closed.code == int(set(state.values()) != {DONE})


@pytest.mark.parametrize("steered", [False, True])
@pytest.mark.parametrize("batch", range(4))
def test_promises_hold_after_every_event(tmp_path, batch, steered):
    for seed in range(batch * 40, batch * 40 + 40):
        print("seed", seed)
        run_world(World(tmp_path, seed), steered)


def run_world(world, steered):
    simulation, chance = world.simulation, world.random
    for turn in range(3000):
        while simulation.step():
            if chance.random() < 0.02:
                simulation.crash()
        assert state_of(simulation.replayed()) == state_of(simulation.engine)
        if simulation.engine.closed:
            world.check_ending()
            return
        world.check_nothing_idles()
        if steered and turn < 40 and chance.random() < 0.2:
            world.steer()
        elif steered and turn == 40:
            world.let_go()
        else:
            world.happen()
    pytest.fail("the run does not end")
