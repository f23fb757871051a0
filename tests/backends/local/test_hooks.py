"""+PreCmd and +PostCmd, where the recorded cases do not reach."""

import pytest

from dagman._backends.worker.system import processes
from dagman.backend import Ended, HoldCode, Refused, Stopped
from dagman.job import Supervision
from dagman.language.classad import literal
from dagman.language.classad.words import join_words
from tests.waiting import until


def shell(when, script):
    return {f"{when}Cmd": '"/bin/sh"', f"{when}Arguments": literal(join_words(["-c", script]))}


def test_a_like_job_without_them_does_not_run_them(driver):
    driver.run(
        "echo job >>steps", attributes=shell("Pre", "echo pre >>steps") | shell("Post", "echo post >>steps")
    )
    driver.run("echo plain >>steps")
    assert driver.lines("steps") == ["pre", "job", "post", "plain"]


def test_they_run_once_around_all_the_checkpoints(driver):
    hooks = shell("Pre", "echo pre >>steps") | shell("Post", "echo post >>steps")
    script = "echo job >>steps; test -e saved && exit 4; echo >saved; exit 85"
    end = driver.run(script, attributes=hooks, supervision=Supervision(checkpoint_exit_code=85))
    assert (type(end), end.code) == (Ended, 4)
    assert driver.lines("steps") == ["pre", "job", "job", "post"]


@pytest.mark.parametrize("when", ["Pre", "Post"])
def test_a_time_limit_ends_one_that_hangs(driver, when):
    end = driver.run(
        "true", attributes=shell(when, "exec /bin/sleep 600"), supervision=Supervision(job_seconds=0.3)
    )
    assert (type(end), end.code) == (Stopped, HoldCode.JOB_DURATION)


@pytest.mark.skipif(not processes.LINUX, reason="only Linux tells whose an orphan is")
@pytest.mark.parametrize("executable", ["/bin/true", "/absent"])
def test_what_a_pre_cmd_leaves_running_ends_with_the_job(driver, executable):
    driver.run(executable=executable, attributes=shell("Pre", "/bin/sleep 600 & echo $! >pid"))
    until(lambda: not processes.identity(int(driver.lines("pid")[0])))


def test_a_signal_may_be_the_wanted_end(driver):
    wanted = {"SuccessPreExitSignal": "9", "SuccessPreExitBySignal": "true"}
    assert isinstance(driver.run("true", attributes=shell("Pre", "kill -9 $$") | wanted), Ended)
    end = driver.run("true", attributes=shell("Pre", "true") | wanted)
    assert (end.code, "+PreCmd /bin/sh exited with 0" in end.reason) == (HoldCode.PRE_CMD, True)


@pytest.mark.parametrize(
    ("name", "text", "cause"), [("PostArguments", "'a", "never closed"), ("PostEnv", "A", "no NAME=")]
)
def test_a_job_whose_hook_cannot_be_read_is_refused(driver, name, text, cause):
    end = driver.run("true", attributes={"PostCmd": '"/bin/true"', name: literal(text)})
    assert isinstance(end, Refused)
    assert cause in end.reason
