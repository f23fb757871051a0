import pytest

from dagman.cli.condor_flags import parse_condor_flags
from dagman.common.problems import InvalidInput
from dagman.language.dag import read_dag
from dagman.loading.config import resolve_settings


@pytest.fixture
def resolve(tmp_path):
    def resolve(config, *flags, site=None, environ=None):
        (tmp_path / "d.dag").write_text("CONFIG c")
        (tmp_path / "c").write_text(config)
        dag = read_dag(["d.dag"], str(tmp_path))
        settings = resolve_settings(dag, parse_condor_flags(flags).options, site or {}, environ or {})
        return settings, dag.warnings

    return resolve


def test_flags_beat_the_file_which_beats_variables_which_beat_the_site(resolve):
    site = {"dag": {"max_jobs": 1, "max_idle": 1, "max_pre": 1, "max_post": 1}}
    environ = {f"_condor_DAGMAN_MAX_{name}": "2" for name in ("JOBS_SUBMITTED", "JOBS_IDLE", "PRE_SCRIPTS")}
    config = "\ufeffdagman_max_jobs_submitted\t=3\r\nDAGMAN_MAX_JOBS_IDLE = 1 + 2\r\n"
    settings, _ = resolve(config, "-MaxJ", "4", site=site, environ=environ)
    assert settings[:4] == (4, 3, 2, 1)


@pytest.mark.parametrize(
    ("config", "rate"),
    [
        ("DAGMAN_SUBMIT_DELAY = 4", 0.25),
        (
            "DAGMAN_MAX_SUBMITS_PER_INTERVAL = 10\nDAGMAN_USER_LOG_SCAN_INTERVAL = 5\nDAGMAN_SUBMIT_DELAY = 0",
            2,
        ),
    ],
)
def test_dagmans_pacing_becomes_a_rate(resolve, config, rate):
    assert resolve(config)[0].starts_per_second == rate


@pytest.mark.parametrize("line", ["PUT_FAILED_JOBS_ON_HOLD = true", "MUNGE_NODE_NAMES = False"])
def test_a_setting_that_we_do_not_follow_is_named(resolve, line):
    (warning,) = resolve(f"DAGMAN_VERBOSITY = 4\nDAGMAN_{line}\nDAGMAN_METRICS_FILE_VERSION = 2")[1]
    assert warning.place.line == 2


def test_a_pools_own_lines_are_passed_over(resolve):
    assert resolve("use FEATURE : GPUs\nX = $(X\nDAGMAN.DAGMAN_MAX_JOBS_IDLE = 7")[0].max_idle == 7


@pytest.mark.parametrize(
    ("config", "site", "words"),
    [
        ("DAGMAN_MAX_JOBS_IDLE = many", {}, "c:1: error: DAGMAN_MAX_JOBS_IDLE must be a whole number"),
        ("\nDAGMAN_ALWAYS_RUN_POST", {}, "c:2: error: this line is not a command or setting"),
        ("A = $(B)\nB = $(A)\nDAGMAN_MAX_JOBS_IDLE = $(A)", {}, "defined in a circle"),
        ("include : c", {}, "includes itself"),
        ("", {"dag": {"maxjobs": 1}}, 'Did you mean "max_jobs"?'),
        ("", {"dag": {"max_jobs": "1"}}, "Give a whole number"),
    ],
)
def test_a_bad_setting_is_explained(resolve, config, site, words):
    with pytest.raises(InvalidInput, match=words):
        resolve(config, site=site)
