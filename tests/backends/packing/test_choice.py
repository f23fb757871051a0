"""Which jobs are packed."""

import pytest

from dagman._backends.batch.packing import trials
from dagman._backends.batch.packing.choice import Packable, PackChoice, Unpacked
from dagman._backends.batch.slurm.dialect import Slurm
from dagman.backend import Launch, Started
from dagman.common.problems import InvalidInput
from dagman.job import Job, Resources, Supervision


def launch_of(node="step1", category=None, earlier=None, history=None, **fields):
    job = Job(**{"executable": "/bin/true", "arguments": (), "folder": "/", **fields})
    return Launch("1.0.1", job, node, category, history=history or {}, earlier_seconds=earlier)


def choice_of(settings):
    choice = PackChoice(Slurm(settings, "slurm"))
    choice.launches_seen = 1000
    return choice


def word_for(choice):
    return "packed" if isinstance(choice, Packable) else choice.name.lower()


ALWAYS = {"pack": "always"}
CHOICES = {
    "nothing known": ({}, {}, "unknown"),
    "states a short time": ({}, {"commands": {"slurm_time": "2"}}, "packed"),
    "has a short limit": ({}, {"supervision": Supervision(job_seconds=30)}, "packed"),
    "a long limit says nothing": ({"time": "12h"}, {}, "unknown"),
    "was short before": ({"time": "12h"}, {"earlier": 3}, "packed"),
    "was long before": ({}, {"earlier": 900}, "alone"),
    "short by the setting": ({"pack_short": "20m"}, {"earlier": 900}, "packed"),
    "wide": ({}, {"earlier": 3, "resources": Resources(5)}, "alone"),
    "large": ({}, {"earlier": 3, "resources": Resources(1, 20_000)}, "alone"),
    "keeps being evicted": (ALWAYS, {"history": {"NumJobStarts": "3"}}, "alone"),
    "always": (ALWAYS, {"resources": Resources(8)}, "packed"),
    "always, with a long limit": ({**ALWAYS, "time": "12h"}, {}, "unknown"),
    "wider than any allocation": (ALWAYS, {"resources": Resources(9)}, "alone"),
    "longer than any allocation": (ALWAYS, {"earlier": 7200}, "alone"),
    "has a GPU": (ALWAYS, {"resources": Resources(gpus=1)}, "alone"),
    "has several nodes": (ALWAYS, {"commands": {"slurm_options": "--nodes=2"}}, "alone"),
    "has a constraint": (ALWAYS, {"commands": {"slurm_options": "--constraint=avx2"}}, "packed"),
    "never": ({"pack": "never"}, {"earlier": 3}, "alone"),
    "its category says never": (
        {**ALWAYS, "categories": {"a": {"pack": "never"}}},
        {"category": "a"},
        "alone",
    ),
    "its category says always": ({"pack": "never", "categories": {"a": ALWAYS}}, {"category": "a"}, "packed"),
}


@pytest.mark.parametrize(("settings", "fields", "word"), CHOICES.values(), ids=CHOICES)
def test_a_job_is_packed_if_it_is_short_and_can_share(settings, fields, word):
    assert word_for(choice_of(settings).of(launch_of(**fields))) == word


def test_a_small_run_is_not_packed():
    assert PackChoice(Slurm({}, "slurm")).of(launch_of(earlier=1)) is Unpacked.ALONE


def test_a_job_that_cannot_share_speaks_for_like_jobs_and_no_others():
    choice = choice_of(ALWAYS)
    assert [choice.rule_out_like(launch_of(name)) for name in ("solve_1", "solve_2")] == [True, False]
    assert [word_for(choice.of(launch_of(name))) for name in ("solve_9", "plot_1")] == ["alone", "packed"]
    for name in ("liver", "heart", "lung"):
        choice.rule_out_like(launch_of(name))
    assert choice.of(launch_of("brain")) is Unpacked.ALONE
    assert word_for(choice.of(launch_of("brain", executable="/bin/other"))) == "packed"


def test_a_packed_job_has_the_whole_minutes_that_slurm_would_give_it():
    assert choice_of({}).of(launch_of(commands={"batch_runtime": "70"})).stated_seconds == 120


def test_jobs_share_an_allocation_only_within_one_partition_and_account():
    choice = choice_of(ALWAYS)
    asked = [{}, {"slurm_time": "5"}, {"slurm_partition": "big"}, {"slurm_account": "other"}]
    plain, timed, *others = (choice.of(launch_of(commands=commands)).group for commands in asked)
    assert plain == timed and len({plain, *others}) == 3


def test_one_stage_of_a_wrapper_script_says_nothing_of_the_next():
    choice = choice_of({})
    for name in ("index_1", "index_2", "index_liver"):
        choice.lengths.note(launch_of(name), 2)
    assert [word_for(choice.of(launch_of(name))) for name in ("index_9", "train_1")] == ["packed", "unknown"]


def test_names_that_say_nothing_are_passed_over():
    choice = choice_of({})
    for name in ("liver", "heart", "lung", "skin"):
        choice.lengths.note(launch_of(name), 2)
    assert word_for(choice.of(launch_of("brain"))) == "packed"


@pytest.mark.parametrize(
    "setting", [{"pack": True}, {"pack_time": 30}, {"pack_idle": "0s"}, {"pack_cpus": 0}], ids=str
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InvalidInput, match=f"{next(iter(setting))} in .slurm. cannot be"):
        Slurm(setting, "slurm")


def many_like(driver, script, count):
    first = driver.launch(script)
    launches = [first, *(driver.like(first) for _ in range(count - 1))]
    driver.submit(*launches)
    return launches


def test_the_first_few_like_jobs_show_that_the_rest_are_short(toy, monkeypatch):
    monkeypatch.setattr(trials, "RUNNING_SECONDS", 600)
    monkeypatch.setattr(trials, "FEW_JOBS", 6)
    monkeypatch.setattr("dagman._backends.batch.packing.choice.SMALL_RUN", 0)
    driver = toy(pack="auto")
    launches = many_like(driver, "", 12) + many_like(driver, ":", 12)
    assert {driver.last(launch).code for launch in launches} == {0}
    assert list(map(driver.is_packed, launches)) == ([False] * 4 + [True] * 8) * 2


def test_long_jobs_wait_only_a_moment_for_the_first_few(toy, monkeypatch):
    monkeypatch.setattr(trials, "RUNNING_SECONDS", 0.2)
    monkeypatch.setattr(trials, "FEW_JOBS", 4)
    monkeypatch.setattr("dagman._backends.batch.packing.choice.SMALL_RUN", 0)
    driver = toy(pack="auto")
    launches = many_like(driver, driver.gate("gate"), 6)
    assert len({driver.wait_for(launch, Started).backend_id for launch in launches}) == 6
    driver.open_gate("gate")
    assert {driver.last(launch).code for launch in launches} == {0} and not driver.allocations
