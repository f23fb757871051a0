"""Settings, submit files and Slurm's words, without a cluster."""

import pytest

from dagman._backends.base.commands import Answer, RateLimit
from dagman._backends.batch.dialect import QueueRow
from dagman._backends.batch.slurm import refusals, replies
from dagman._backends.batch.slurm.dialect import Slurm, SlurmBackend
from dagman._backends.batch.slurm.replies import cluster_in, job_id_in, rows_in
from dagman.backend import Context, Launch, Notice, Refused
from dagman.common.problems import InvalidInput
from dagman.job import Container, Job, Resources, Supervision
from dagman.testing import Driver
from tests.waiting import until

NEEDED = ("sbatch", "squeue", "scancel", "scontrol")


def job(**fields):
    return Job("/bin/true", (), "/", **fields)


def options(table=None, category=None, **fields):
    request = Slurm(table or {}, "slurm").request(job(**fields), category)
    return [*request.queue, *request.rest]


def problems(job, **settings):
    return [str(each) for each in SlurmBackend(Context("r", "/x/slurm", settings, {})).check(job)]


@pytest.fixture
def only_slurm(tmp_path, monkeypatch):
    for name in NEEDED:
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_requests_become_options():
    asked = options({"gpu_type": "a100"}, resources=Resources(4, 2048, 10, 2))
    assert asked == ["--nodes=1", "--cpus-per-task=4", "--mem=2048M", "--gres=gpu:a100:2"]


def test_nothing_is_ever_asked_for_as_zero():
    assert options(resources=Resources(0, 0)) == ["--nodes=1", "--cpus-per-task=1"]
    assert "--mem=128M" in options(resources=Resources(1, 1))
    assert "--time=1" in options(commands={"batch_runtime": "0"})


@pytest.mark.parametrize(
    ("time", "minutes"),
    [(90, 90), ("90", 90), (0.1, 1), ("5s", 1), ("2h", 120), ("1.5 Days", 2160), ("10:01", 11), (" 1:00:00", 60),
     ("2-3", 3060), ("2-3:04", 3064), ("2-03:04:05", 3065)],
)  # fmt: skip
def test_times_are_read_as_slurm_reads_them_and_rounded_up(time, minutes):
    assert options({"time": time})[-1] == f"--time={minutes}"


def test_the_submit_file_beats_the_category_which_beats_the_table():
    table = {
        "partition": "all",
        "account": "lab",
        "qos": "low",
        "options": ["--nice=1"],
        "categories": {"big": {"partition": "fat", "qos": "long", "options": "-C 'a&b'"}},
    }
    commands = {"batch_queue": "ignored", "slurm_partition": "mine", "slurm_options": "--nice=2"}
    assert options(table, "other")[:3] == ["--partition=all", "--account=lab", "--qos=low"]
    asked = options(table, "big", commands=commands)
    assert asked[:3] == ["--partition=mine", "--account=lab", "--qos=long"]
    assert asked[-4:] == ["--nice=1", "-C", "a&b", "--nice=2"]


def test_htcondors_own_commands_for_batch_systems_are_read():
    commands = {
        "batch_queue": "q",
        "batch_project": "p",
        "batch_runtime": "61",
        "batch_extra_submit_args": "-H",
    }
    asked = options(commands=commands)
    assert (asked[:2], asked[-2:]) == (["--partition=q", "--account=p"], ["--time=2", "-H"])


def test_quotes_around_a_value_in_the_submit_file_are_dropped():
    asked = options(commands={"slurm_partition": '"gpu"', "slurm_options": '"-H --nice=1"', "slurm_qos": ""})
    assert asked == ["--partition=gpu", "--nodes=1", "--cpus-per-task=1", "-H", "--nice=1"]


def test_an_allowed_duration_gives_the_time_limit():
    assert options({"time": 5}, supervision=Supervision(execute_seconds=3600))[-1] == "--time=61"
    checkpointing = Supervision(execute_seconds=3600, checkpoint_exit_code=85)
    assert options({"time": 5}, supervision=checkpointing)[-1] == "--time=5"


def test_options_that_clash_with_ours_replace_them():
    asked = options({"options": "--mem-per-cpu=1G --gpus-per-node=1"}, resources=Resources(1, 500, 0, 1))
    assert asked[2:] == ["--gpus-per-node=1", "--mem-per-cpu=1G"]


@pytest.mark.parametrize(
    ("site", "own", "count", "sent", "needed"),
    [
        ("", "", 0, "", 0),
        ("", "--gres=lscratch:10", 1, "--gres=gpu:1,lscratch:10", 1),
        ("--gres lscratch:10,nic", "--gres=lscratch:20", 2, "--gres=gpu:2,nic,lscratch:20", 2),
        ("--gres=gpu:v100:1", "--gres=tmp:5G", 0, "--gres=gpu:v100:1,tmp:5G", 1),
        ("--gres=gpu:v100:1", "", 2, "--gres=gpu:v100:2", 2),
        ("--gres=gres/gpu:v100", "", 2, "--gres=gpu:v100:2", 2),
        ("--gres=gpu:1,nic", "--gres=none", 0, "", 0),
        ("", "--gres=gpu:a:1,gpu:b:2", 1, "--gres=gpu:a:1,gpu:b:2", 3),
        ("", "--gres=gpumem:10G", 1, "--gres=gpu:1,gpumem:10G", 1),
        ("", "-G2", 0, "--gpus=2", 2),
        ("-G 1", "", 3, "--gpus=3", 3),
        ("", "--gpus a100:4", 1, "--gpus=a100:4", 4),
        ("", "--gpus-per-t=2", 0, "--gpus-per-task=2", 2),
        ("", "--tres-per-task=cpu=2,gres/gpu:a100=2", 1, "--tres-per-task=cpu=2,gres/gpu:a100=2", 2),
        ("", "--tres-per-task=cpu=2", 1, "--tres-per-task=cpu=2 --gres=gpu:1", 1),
        ("", "--gpu-bind=none --gres-flags=x", 1, "--gres=gpu:1 --gpu-bind=none --gres-flags=x", 1),
        ("", "-N 2 --gpus=4", 4, "--gpus=4 -N 2", 1),
        ("", "--nodes=2 --gpus-per-node=2", 4, "--gpus-per-node=2 --nodes=2", 2),
        ("", "-N2", 2, "--gres=gpu:2 -N2", 2),
    ],
)
def test_every_way_to_ask_for_gpus_adds_up(site, own, count, sent, needed):
    asking = job(commands={"slurm_options": own}, resources=Resources(1, 0, 0, count))
    request = Slurm({"options": site}, "slurm").request(asking, None)
    assert (" ".join(request.rest[2:]), request.gpus) == (sent, needed)


def test_the_shell_may_ask_for_gpus_but_not_an_enclosing_job(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:2")
    assert options({"options": "--gres=nic"})[2:] == ["--gres=gpu:2,nic"]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert options()[2:] == []


def test_memory_is_left_out_where_the_site_forbids_it():
    assert options({"send_memory": False}, resources=Resources(1, 500))[2:] == []


@pytest.mark.parametrize(
    ("table", "commands", "words"),
    [
        ({}, {}, "Raise time in [big] of"),
        ({"time": 1, "categories": {"c": {"time": 2}}}, {}, "Raise time in [big.categories.c] of"),
        ({"time": 1}, {"batch_runtime": "5"}, "Raise slurm_time"),
        ({"options": "-t 5"}, {"slurm_time": "9"}, "Raise --time in options in [big] of"),
        ({"options": "-t 5"}, {"slurm_options": "--time=6"}, "Raise --time in slurm_options"),
    ],
)
def test_the_advice_for_a_time_limit_names_the_setting_that_wins(table, commands, words):
    assert words in Slurm(table, "big").advice_on_time(job(commands=commands), "c")


def test_request_memory_is_not_advised_where_it_would_do_nothing():
    def advice(**table):
        return Slurm(table, "slurm").advice_on_memory(job(), None)

    assert advice(options="--mem-bind=local") is None
    assert "options in [slurm]" in advice(options="--mem-per-cpu=1G")
    assert "send_memory is false" in advice(send_memory=False)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"partiton": "x"}, 'Did you mean "partition"'),
        ({"partition": ""}, "the name of a partition"),
        ({"account": "a\nb"}, "the name of an account"),
        ({"time": 0}, "above zero"),
        ({"time": "00:00:00"}, "above zero"),
        ({"time": "soon"}, "above zero"),
        ({"time": True}, "above zero"),
        ({"options": "--array=1-3"}, "other than --array"),
        ({"options": ["-oout"]}, "other than --array"),
        ({"options": "--arr=1-3"}, "other than --array"),
        ({"options": "-vW"}, "--wait"),
        ({"options": "--version"}, "--version"),
        ({"options": "--requeue"}, "--requeue"),
        ({"options": "exclusive"}, "options of sbatch"),
        ({"options": "--comment='open"}, "options of sbatch"),
        ({"cluster": "a,b"}, "one cluster"),
        ({"arrays": "no"}, "true or false"),
        ({"poll_interval": 0}, "above 0"),
        ({"categories": {"big": 3}}, "a table for each category"),
        ({"categories": {"big": {"python": "x"}}}, '[slurm.categories.big] has no setting "python"'),
    ],
)
def test_a_bad_setting_is_named(table, words):
    with pytest.raises(InvalidInput) as caught:
        Slurm(table, "slurm")
    assert words in str(caught.value)


def test_check_finds_what_cannot_work(only_slurm):
    assert problems(job(resources=Resources(512, 2**22, 0, 8))) == []
    assert "slurm_time in the submit file" in problems(job(commands={"slurm_time": "x"}))[0]
    assert '"slurm_partition"?' in problems(job(commands={"slurm_partiton": "x"}))[0]
    assert "only HTCondor" in problems(job(universe="grid"))[0]
    picky = job(attributes={"Requirements": 'Site == "lab"'})
    assert "Site is undefined" in problems(picky)[0]
    assert problems(picky, attributes={"Site": "lab"}) == []


def test_a_container_needs_a_runtime_or_a_way_to_one(only_slurm):
    contained = job(container=Container("docker://debian"))
    assert "needs Apptainer, Podman or Docker" in problems(contained)[0]
    assert problems(contained, setup="module load apptainer") == []


@pytest.mark.parametrize("name", NEEDED)
def test_each_command_that_is_missing_is_named(only_slurm, tmp_path, name):
    (tmp_path / name).unlink()
    assert f"no {name} on PATH" in problems(job())[0]


def test_options_that_only_begin_like_reserved_ones_pass():
    given = ["--wait-all-nodes=1", "--cluster-constraint=x", "-Amine", "-Hv"]
    assert options({"options": given})[2:] == given


def test_python_may_be_under_the_home_folder(isolated_home):
    assert Slurm({"python": "~/bin/python"}, "slurm").settings.python == f"{isolated_home}/bin/python"


def test_without_slurm_a_job_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no sbatch on PATH" in problems(job())[0]
    driver = Driver(SlurmBackend, tmp_path)
    assert isinstance(driver.run(), Refused)
    driver.finish()


def test_a_run_warns_once_of_each_request_that_slurm_does_not_get(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    backend, events = SlurmBackend(Context("r", str(tmp_path / "slurm"), {}, {})), []
    monkeypatch.setattr(backend, "emit", lambda *more: events.extend(more))
    asking = job(commands={"slurm_acount": "lab"}, attributes={"RequireGPUs": "Capability > 8"})
    backend.submit([Launch(f"1.{process}.1", asking, "A") for process in range(2)])
    until(lambda: sum(isinstance(event, Refused) for event in events) == 2)
    backend.close()
    misspelt, cards = (event.text for event in events if isinstance(event, Notice))
    assert misspelt == 'A: "slurm_acount" is not passed on to Slurm. Did you mean "slurm_account"?'
    assert "so the job may get any" in cards


@pytest.mark.parametrize(("text", "words"), [('[2, "", []]', "newer version"), ("\0\0", "damaged")])
def test_a_list_of_jobs_that_cannot_be_read_is_left_alone(tmp_path, text, words):
    driver = Driver(SlurmBackend, tmp_path)
    path = tmp_path / "backend" / driver.context.run_id / "batches" / "x.json"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    driver.backend.adopt([Launch("1.0.1", job(), "node")])
    with pytest.raises(InvalidInput, match=words):
        driver.backend.close()
    assert path.read_text() == text


def test_rows_are_read_whatever_the_folder_is_called():
    output = (
        "CLUSTER: test\n"
        "7|5_2|RUNNING|1:00|n1|None|/a|b\nc/batches/ab-12.sh\n"
        "8|8|PENDING|UNLIMITED||ReqNodeNotAvail, UnavailableNodes:n[1-2]|/x/cd-34.sh\n"
        "9|9|RUNNING|1:00|n1|None|bash\n"
    )
    assert rows_in(output) == [
        QueueRow("7", "5_2", 2, "RUNNING", "1:00", "n1", "None", "ab-12"),
        QueueRow(
            "8", "8", 0, "PENDING", "UNLIMITED", "", "ReqNodeNotAvail, UnavailableNodes:n[1-2]", "cd-34"
        ),
        QueueRow("9", "9", 0, "RUNNING", "1:00", "n1", "None", ""),
    ]


def test_an_id_is_found_with_or_without_its_cluster():
    texts = ("12\n", "12;big\r\n", "Welcome\n12\n", "Submitted batch job 12 on cluster big\n", "")
    assert [job_id_in(text) for text in texts] == ["12", "12", "12", "12", None]


@pytest.mark.parametrize(
    ("lines", "size"),
    [
        ("MaxArraySize = 1001", 1001),
        ("MaxArraySize = 0", 1),
        ("MaxArraySize = 1001\nSchedulerParameters = defer,max_array_tasks=50", 50),
    ],
)
def test_the_largest_array_is_read(lines, size):
    assert cluster_in(f"ClusterName     = big\n{lines}\n")[:2] == ("big", size)


@pytest.mark.parametrize(
    ("lines", "told"),
    [
        ("TaskPlugin = task/none\nPreemptType = preempt/none", (False, False)),
        ("TaskPlugin = (null)\nPreemptType = (null)\nProctrackType = proctrack/cgroup", (False, False)),
        ("TaskPlugin = task/affinity,task/cgroup\nPreemptType = preempt/qos", (True, True)),
        ("", (True, True)),
    ],
)
def test_a_cluster_may_kill_for_memory_and_preempt_unless_it_says_not(lines, told):
    assert cluster_in(f"ClusterName = big\nMaxArraySize = 9\n{lines}\n")[2:] == told


POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


@pytest.mark.parametrize(
    ("errors", "failure"),
    [
        ("Socket timed out on send/recv operation", "OUTAGE"),
        ("Unable to contact slurm controller (connect failure)", "OUTAGE"),
        ("Controller is in standby mode, try a different controller", "OUTAGE"),
        ("Zero Bytes were transmitted or received", "OUTAGE"),
        ("Rate limit exceeded, please retry later", "OUTAGE"),
        ("Process is shutting down and closing all communications", "OUTAGE"),
        ("Protocol authentication error", "TROUBLE"),
        ("Invalid user id", "TROUBLE"),
        ("Unable to connect to database", "TROUBLE"),
        ("Resource temporarily unavailable", "FULL"),
        ("MaxJobCount limit reached", "FULL"),
        ("Required ports are in use", "FULL"),
        ("Required partition not available (inactive or drain)", "FULL"),
        ("System submissions disabled", "FULL"),
        (f"AssocGrpSubmitJobsLimit\n{POLICY}", "FULL"),
        (f"MaxSubmitJobsPerAccount\n{POLICY}", "FULL"),
        (f"QOSMaxSubmitJobPerUserLimit\n{POLICY}", "QUEUE_LIMIT"),
        (f"AssocMaxSubmitJobLimit\n{POLICY}", "QUEUE_LIMIT"),
        (POLICY, "QUEUE_LIMIT"),
        ("You have too many pending jobs\nUnspecified error", "QUEUE_LIMIT"),
        (f"QOSMaxWallDurationPerJobLimit\n{POLICY}", "FINAL"),
        (f"AssocMaxCpuPerJobLimit\n{POLICY}", "FINAL"),
        (f"QOSMaxCpuPerUserLimit\n{POLICY}", "FINAL"),
        (f"QOSMinGRES\n{POLICY}", "FINAL"),
        ("Invalid account or account/partition combination specified", "FINAL"),
        ("Requested node configuration is not available", "FINAL"),
        ("Slurm job queue full, sleeping and retrying\nInvalid qos specification", "FINAL"),
        ("Give a time limit, and try again\nUnspecified error", "FINAL"),
    ],
)
def test_errors_of_sbatch_are_told_apart(errors, failure):
    *before, last = errors.split("\n")
    said = "".join(f"sbatch: error: {line}\n" for line in (*before, f"Batch job submission failed: {last}"))
    assert refusals.failure_of(Answer(1, "", said)).name == failure


BANNER = (
    "Welcome!\nAt most 50 jobs may wait. Scratch is temporarily down.\n" + "-----\nNews of the day\n" * 40
)


@pytest.mark.parametrize("stream", ["output", "errors"])
@pytest.mark.parametrize(
    ("words", "alone", "in_an_array"),
    [
        ("No such allocation: lab7", "FINAL", "QUEUE_LIMIT"),
        ("The standby queue is for four hours or less", "FINAL", "QUEUE_LIMIT"),
        ("\x1b[31mJob arrays are not allowed here\x1b[0m", "FINAL", "FINAL"),
        ("This would exceed your limit of 20 queued jobs", "QUEUE_LIMIT", "QUEUE_LIMIT"),
        ("The time exceeds the maximum for jobs in this queue", "FINAL", "QUEUE_LIMIT"),
        ("The filter is busy, try again later", "TROUBLE", "TROUBLE"),
        ("fatal: Unable to process configuration file", "TROUBLE", "TROUBLE"),
    ],
)
def test_a_filter_is_heard_on_either_stream_below_its_banner(stream, words, alone, in_an_array):
    answer = Answer(1, "", "")._replace(**{stream: f"{BANNER}{words}\n"})
    assert [refusals.failure_of(answer, size).name for size in (1, 5)] == [alone, in_an_array]
    assert words.removeprefix("\x1b[31m").removesuffix("\x1b[0m") in answer.complaint
    assert "Welcome" not in answer.complaint


@pytest.mark.parametrize(
    ("reason", "lasts"),
    [
        *(
            (reason, False)
            for reason in ("Priority", "Resources", "QOSMaxJobsPerUserLimit", "AssocGrpCpuLimit")
        ),
        *((reason, True) for reason in ("PartitionTimeLimit", "QOSMaxCpuPerJobLimit", "AssocMaxMemPerNode")),
        *(
            (reason, True)
            for reason in ("ReservationInvalid", "JobHoldMaxRequeue", "launch failed requeued held")
        ),
        *((reason, False) for reason in ("JobHeldAdmin", "JobHeldUser", "PartitionDown")),
    ],
)
def test_reasons_that_will_not_clear_are_flagged(reason, lasts):
    said = replies.why_waiting(QueueRow("1", "1", 0, "PENDING", "", "", reason, "b"))
    assert reason in said
    assert ("will not start" in said) == lasts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Detected 1 oom-kill event(s) in StepId=4.batch. Some of your processes", "OUT_OF_MEMORY"),
        ("Detected 1 oom_kill event in StepId=4.batch. Some of the step tasks", "OUT_OF_MEMORY"),
        ("*** JOB 4 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***", "TIMEOUT"),
        ("*** JOB 4 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO PREEMPTION ***", "PREEMPTED"),
        ("*** JOB 4 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO NODE FAILURE, SEE", "NODE_FAIL"),
        ("*** JOB 4 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO JOB REQUEUE ***", "REQUEUED"),
        ("*** JOB 4 ON n1 CANCELLED AT 2026-01-02T03:04:05 ***", "CANCELLED"),
        ("something else", ""),
    ],
)
def test_the_log_tells_the_cause_once_slurm_has_forgotten(line, cause):
    assert replies.cause_of(None, f"slurmstepd: error: {line}") == cause


@pytest.mark.parametrize(
    ("state", "reason", "alone"),
    [("PENDING", "QOSMaxGRESPerUser", True), ("COMPLETED", "None", True), ("RUNNING", "None", False),
     ("PENDING", "Resources", False), ("PENDING", "QOSMaxJobsPerUserLimit", False)],
)  # fmt: skip
def test_a_limit_for_each_user_lasts_only_if_no_other_job_can_make_room(state, reason, alone):
    ours = QueueRow("1", "1", 0, "PENDING", "", "", "QOSMaxCpuPerUserLimit", "b")
    assert replies.breaks_limit_alone([ours, ours._replace(state=state, reason=reason)]) == alone


def test_calls_are_paced_after_a_burst():
    pace, made = RateLimit(5, burst=3), []
    for now in range(21):
        if pace.allows(now):
            pace.spend(now)
            made.append(now)
    assert made == [0, 1, 2, 5, 10, 15, 20]
