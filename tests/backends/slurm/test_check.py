"""What `dag check` learns from Slurm before a run."""

import re

import pytest

from dagman._backends.base.commands import Answer
from dagman._backends.batch.slurm.dialect import Slurm, SlurmBackend
from dagman.backend import Context, Launch
from dagman.job import Job, Resources, Supervision
from tests.backends.slurm.clusters import failing

NODES = Answer(
    0,
    "main*|32|64000|1-00:00:00|up|mixed|(null)\n"
    "big|64|512000|infinite|up|drained|(null)\n"
    "gpu|16|128000|8:00:00|up|idle|gpu:a100:4(S:0-1),gpu:v100:2\n",
    "",
)
PARTITIONS = Answer(
    0,
    "PartitionName=main Default=YES DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED TRES=cpu=32\n"
    "PartitionName=big Default=NO DefMemPerNode=UNLIMITED MaxMemPerCPU=8000 TRES=cpu=64\n"
    "PartitionName=gpu Default=NO DefMemPerNode=UNLIMITED MaxMemPerNode=100000 TRES=cpu=16\n",
    "",
)
LIMITS = NODES, PARTITIONS, Answer(0, "MaxJobCount = 10000\nMaxMemPerNode           = 32000\n", "")
NO_NODE = Answer(1, "", "allocation failure: Requested node configuration is not available\n")


def taken(partition):
    return Answer(0, "", f"sbatch: Job 5 to start in partition {partition}")


def job(resources=Resources(), **commands):  # noqa: B008
    return Job("/bin/true", (), "/", resources=resources, commands=commands)


def checked(launches, **settings):
    backend = SlurmBackend(Context("check", "/x/slurm", settings, {}))
    return [str(problem) for launch in launches for problem in backend.check_launch(launch)]


def test_slurm_is_asked_once_for_each_request_and_given_no_job(calls):
    jobs = [job(), job(Resources(memory_mib=16384)), job(Resources(gpus=3)), job(slurm_partition="mian")]
    launches = [Launch("", each, "") for each in jobs * 50] + [Launch("", job(), "", "wide")]
    memory, gpus, partition, category = checked(
        launches, categories={"wide": {"options": "--constraint=none"}}
    )
    assert "No node of main has more than 16,000 MiB. Lower request_memory" in memory
    assert "more than 2 GPUs" in gpus
    assert 'Did you mean "main"? Check slurm_partition' in partition
    assert "Invalid feature" in category
    assert ["--test-only" in call for call in calls.of("sbatch")] == [True] * 5


@pytest.mark.parametrize(
    ("said", "words"),
    [
        (
            "Invalid account or account/partition combination specified",
            ["error", "Check slurm_account, or account in"],
        ),
        ("Unable to contact slurm controller (connect failure)", ["warning: cannot ask Slurm"]),
        ("Resource temporarily unavailable", []),
    ],
)
def test_only_a_refusal_for_good_is_an_error(calls, said, words):
    calls.spoil("sbatch", failing(f"allocation failure: {said}"))
    problems = checked([Launch("", job(), "")])
    assert len(problems) == bool(words)
    assert all(word in problems[0] for word in words)


@pytest.mark.parametrize(
    ("asked", "trial", "words"),
    [
        (job(Resources(gpus=1)), NO_NODE, "error.*No node of main has GPUs. Choose gpu with slurm_partition"),
        (job(Resources(gpus=1), slurm_partition="gpu", slurm_gpu_type="h100"), NO_NODE, "types a100, v100"),
        (job(Resources(memory_mib=99000), slurm_options="-p big"), NO_NODE, "warning.*down or drained"),
        (job(slurm_time="2d"), taken("main"), "error.*partition big"),
        (job(Resources(memory_mib=32001)), taken("main"), "error.*main allows 32,000 MiB.*Choose big, gpu"),
        (job(slurm_options="-p gpu --mem 100g"), taken("gpu"), "error.*allows 100,000 MiB.*Choose big with"),
        (job(Resources(memory_mib=40000)), NO_NODE, "error.*would refuse.*MaxMemPerNode"),
        (job(Resources(memory_mib=32000)), taken("main"), "^None$"),
        (job(Resources(memory_mib=40000), slurm_partition="main,big"), taken("main"), "^None$"),
    ],
)
def test_the_partitions_tell_what_the_trial_does_not(asked, trial, words):
    dialect = Slurm({}, "slurm")
    assert re.search(words, str(dialect.problem_of_trial(dialect.request(asked, None), trial, LIMITS)), re.S)


@pytest.mark.parametrize(
    ("fields", "minutes"),
    [
        ({}, 120),
        ({"commands": {"slurm_time": "5"}}, 5),
        ({"supervision": Supervision(job_seconds=600)}, 11),
        ({"supervision": Supervision(job_seconds=86400)}, 120),
    ],
)
def test_a_sites_run_time_is_the_time_limit(fields, minutes):
    request = Slurm({"time": "3d"}, "slurm").request(Job("", (), "/", stated_seconds=7200, **fields), None)
    assert f"--time={minutes}" in request.rest
