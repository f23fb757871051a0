"""dagman.toml does what it says, or is refused."""

from importlib.metadata import distribution

import pytest

from dagman.common.problems import InvalidInput
from dagman.common.site import BACKEND_ENTRY_POINTS, BUNDLED_BACKENDS
from dagman.common.tables import duration, read_table
from dagman.loading.check import check_dag
from dagman.settings import Options


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('\nbackned = "slurm"', ["dagman.toml:2", '"backned"', 'Did you mean "backend"?']),
        ('Backend = "slurm"', ['Did you mean "backend"?']),
        ('# ours\n[slrum]\npartition = "a"', ["dagman.toml:2", "[slrum]", 'Did you mean "slurm"?']),
        ('[bigmem]\npartition = "a"', ["[bigmem]", 'type = "slurm"']),
        ('[bigmem]\ntype = "slrum"', ['Did you mean "slurm"?']),
        ("max_jobs = 3", ['"max_jobs"', "[dag]"]),
        ('slurm = "yes"', ["must be a table"]),
        ("backend = 3", ['backend = "slurm"']),
        ('[dag]\nbackend = "slurm"', ['[dag] has no setting "backend"', "to the top"]),
        ('[slurm]\npartition = "a"\n\nnotify = "mail"', ['[slurm] has no setting "notify"', "to the top"]),
        ('[categories.big]\nbakend = "slurm"', ["dagman.toml:2", 'Did you mean "backend"?']),
        ('[categories]\nbig = "slurm"', ["[categories.big]"]),
        # These tables are of no use to this run.
        ('[slurm]\npartiton = "a"', ['Did you mean "partition"?']),
        ('[big]\ntype = "slurm"\npartiton = "a"', ['Did you mean "partition"?']),
        ('[htcondor]\nshedd = "a"', ['Did you mean "schedd"?']),
        ('[ssh]\nconfig_fil = "a"', ['Did you mean "config_file"?']),
        ("[ssh.hosts.a]\ncpu = 2", ['Did you mean "cpus"?']),
        ("[stork]\nquota = {}", ['Did you mean "quotas"?']),
        ('[http]\nca_fil = "a"', ['Did you mean "ca_file"?']),
        ('[s3.bucket]\nregoin = "a"', ['Did you mean "region"?']),
    ],
)
def test_an_unknown_name_anywhere_is_refused_before_a_job_runs(project, settings, words):
    project.dag("A")
    project.write("dagman.toml", settings + "\n")
    for command in ("check", "submit"):
        said = project.run(command, "d.dag", exits=1)
        assert all(word in said for word in words), said
    assert not project.ran


@pytest.mark.parametrize(
    "settings",
    [
        'backend = "slrum" #!',
        '[categories.a]\nbackend = "local"\n[categories.b]\nbackend = "slrum" #!',
        '[big]\ntype = "slrum" #!',
        '[gridengine]\ntime = "1h"\n# time = 1\n[slurm]\nsetup = """\ntime = 2\n"""\ntime = "soon" #!',
        '[slurm]\r\ntime = "1h"\r\n[slurm.categories.a]\r\n"time" = [ #!\r\n1]',
        "local.cpus = 1\nhtcondor.check_interval = 0 #!",
        "[local]\nlend = { other_load = true } #!",
        "[ssh.hosts]\na = { cpus = 1 }\n'b.org' = { cpus = 0 } #!",
        '[ssh.hosts.a]\nsleep = "true" #!',
        '[ssh]\nconfig_file = "/no/such/file" #!\n[ssh.hosts.a]',
        "[dag]\nmax_jobs = -1 #!",
        "[stork]\nmax_transfers = 0 #!",
        "[s3]\nregion = 1 #!\n[s3.bucket]",
    ],
)
def test_a_bad_value_is_named_by_its_file_and_line(tmp_path, isolated_home, settings):
    (own := isolated_home / ".config" / "dagman" / "dagman.toml").parent.mkdir(parents=True)
    own.write_text(f"# mine\n{settings}\n")
    (tmp_path / "dagman.toml").write_text("[slurm]\narrays = false\n")
    (tmp_path / "d.dag").write_text("JOB A a.sub NOOP\n")
    (problem,) = check_dag(Options((str(tmp_path / "d.dag"),)), str(tmp_path)).problems
    line = 2 + settings.partition("#!")[0].count("\n")
    assert f"{own}:{line}: " in str(problem)


def test_a_table_that_all_but_names_a_category_is_refused(project):
    project.dag("ABC", "CATEGORY A heavy", "CATEGORY B cpu", "CATEGORY C stage1")
    project.open("all")
    tables = "".join(f'[categories.{name}]\nbackend = "big"\n' for name in ("hevy", "gpu", "stage2"))
    settings = f'[big]\ntype = "local"\n{tables}'
    project.write("dagman.toml", settings)
    for command in ("check", "submit"):
        assert "Did you mean [categories.heavy]?" in project.run(command, "d.dag", exits=1)
    assert not project.ran
    project.write("dagman.toml", f"{settings}[categories.heavy]\n")
    project.submit()


def test_settings_in_the_working_folder_that_do_not_count_are_named(project):
    (project.folder / "sub").mkdir()
    project.write("sub/a.dag", "JOB A a.sub NOOP\n")
    project.write("dagman.toml", 'backend = "slurm"\n')
    assert "dagman.toml: warning: these settings do not count" in project.run("submit", "sub/a.dag")
    project.write("sub/dagman.toml")
    assert "warning" not in project.run("submit", "-f", "sub/a.dag")


def test_sound_tables_of_unused_backends_need_none_of_their_programs(project, monkeypatch):
    project.dag("A")
    project.open("all")
    project.write("dagman.toml", '[slurm]\npartition = "a"\n[htcondor]\nschedd = "a"\n[ssh]\n[stork]\n[s3]\n')
    project.submit()


def test_the_file_that_has_the_fault_is_named(project, isolated_home):
    (isolated_home / ".config" / "dagman").mkdir(parents=True)
    (isolated_home / ".config" / "dagman" / "dagman.toml").write_text('backned = "slurm"\n')
    project.write("dagman.toml", "[dag]\n")
    project.dag("A")
    assert ".config/dagman/dagman.toml:1" in project.run("check", "d.dag", exits=1)


def test_a_release_takes_up_changed_settings_and_refuses_bad_ones(project):
    project.write("dagman.toml", "[local]\nmemory = 100\n")
    project.write(
        "big.sub", "executable = gate.sh\narguments = A\nrequest_memory = $(size)\nhold = true\nqueue\n"
    )
    project.write("d.dag", 'JOB A big.sub\nVARS A size="50"\n')
    project.open("all")
    project.run("submit", "--detach", "d.dag")
    project.await_records("JobHeld")
    project.write("dagman.toml", "[local]\nmemroy = 900\n")
    assert 'Did you mean "memory"?' in project.run("release", "d.dag", "A", exits=1)
    project.write("dagman.toml", "[local]\nmemory = 900\n")
    project.run("edit", "d.dag", "A", "request_memory=800")
    project.run("release", "d.dag", "A")
    project.run("wait", "d.dag")
    assert project.ran == {"A": 1}


@pytest.mark.parametrize(
    ("given", "seconds"), [(90, 90), (0.5, 0.5), ("90s", 90), ("1.5 min", 90), ("90", 90)]
)
def test_a_time_is_seconds_or_has_a_unit(given, seconds):
    assert read_table({"wait": given}, "[t]", {"wait": duration()}) == {"wait": seconds}


@pytest.mark.parametrize("given", [0, "0s", -1, True, "soon", float("inf"), float("nan"), [1]])
def test_what_is_no_time_is_refused(given):
    with pytest.raises(InvalidInput, match='above 0, or a time such as "5 min"'):
        read_table({"wait": given}, "[t]", {"wait": duration(may_be_least=False)})


def test_the_bundled_backends_are_those_that_are_installed_with_us():
    ours = distribution("dagman").entry_points.select(group=BACKEND_ENTRY_POINTS)
    assert ours.names == {*BUNDLED_BACKENDS, "stork"}
