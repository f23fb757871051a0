import pytest

from dagman.backend import Launch
from dagman.job import Job, Resources, Transfer
from dagman.jobad import job_ad
from dagman.matching import UnsettledMacro, machine_ad, mismatch, rank, settle

MACHINE = machine_ad(
    name="n1",
    cpus=8,
    memory_mib=1000,
    disk_kib=10**7,
    gpus=0,
    system="Linux",
    machine="x86_64",
    extra={"Site": '"north"'},
    os_release={"ID": "ubuntu", "VERSION_ID": "22.04"},
)


def launch(arguments=(), history=None, **fields):
    return Launch("t", Job("/bin/x", arguments, "/data", **fields), "A", history=history or {})


def test_a_job_that_fits_has_no_mismatch():
    wanted = 'OpSys == "linux" && Arch == "X86_64" && OpSysAndVer == "Ubuntu22" && OpSysVer == 2204'
    assert (
        mismatch(launch(attributes={"requirements": wanted}, resources=Resources(8, 1000)), MACHINE) is None
    )
    assert mismatch(launch(universe="local", resources=Resources(99)), MACHINE) is None


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resources": Resources(9)}, "9 CPUs, but n1 has only 8. Lower request_cpus"),
        ({"resources": Resources(gpus=1)}, "1 GPU, but n1 has none"),
        ({"attributes": {"RequestMemory": "Memory + 1"}, "needs_match": True}, "1,001 MiB"),
        ({"attributes": {"RequestDisk": "Size * 2"}, "needs_match": True}, "where Size is undefined"),
    ],
)
def test_a_request_that_cannot_be_met_is_named(fields, words):
    assert words in mismatch(launch(**fields), MACHINE, ignore_requirements=True)


def test_the_failing_clause_is_named_with_what_it_reads():
    job = launch(
        attributes={"Requirements": "Cpus > 1 && (TARGET.Site == MY.Home) && false", "Home": '"south"'}
    )
    assert (
        'TARGET.Site == MY.Home is false, where TARGET.Site is "north", MY.Home is "south"; false is false.'
        in mismatch(job, MACHINE)
    )
    assert mismatch(job, MACHINE, ignore_requirements=True) is None
    assert ": HasIt is undefined." in mismatch(launch(attributes={"Requirements": "HasIt"}), MACHINE)


@pytest.mark.parametrize(("text", "value"), [("Memory", 1000), ("Cpus > 1", 1), ("Site", 0), ("Nope", 0)])
def test_rank(text, value):
    assert rank(launch(attributes={"Rank": text}), MACHINE) == value


@pytest.mark.parametrize(("starts", "asked", "granted"), [(0, 300, 384), (2, 900, 1000)])
def test_a_request_is_worked_out_for_each_start(starts, asked, granted):
    job = launch(
        ["$$(Memory)", "$$([TARGET.Cpus])"],
        {"NumJobStarts": str(starts)},
        attributes={"requestmemory": "300 * (NumJobStarts + 1)"},
        resources=Resources(2),
        needs_match=True,
    )
    settled = settle(job, MACHINE)
    assert settled.job.arguments == (str(granted), "2")
    assert settled.job.resources == Resources(2, granted)
    assert job_ad(settled).evaluate("RequestMemory") == asked
    assert job.job.arguments[0] == "$$(Memory)"


def test_macros_are_replaced_everywhere():
    job = launch(
        ["", "x y", "$$([Two])", "$$([1", "+", "2])", "$$(No:a:b)", "$$(No:)", "$$([1.5])", "$$(open"],
        environment={"A": "$$([Two])"},
        output="/data/$$(OpSys).out",
        transfer=Transfer(inputs=("a", '$$([strcat("b, "', "Site)])")),
        attributes={"Two": '"a b"', "Where": r'"$$([ifThenElse(No is undefined, \"far\", No)])"'},
        needs_match=True,
    )
    settled = settle(job, MACHINE).job
    assert settled.arguments == ("", "x y", "a", "b", "3", "a:b", "1.500000000000000E+00", "$$(open")
    assert (settled.environment, settled.output) == ({"A": "a b"}, "/data/LINUX.out")
    assert settled.transfer.inputs == ("a", "b", "north")
    assert settled.attributes["Where"] == '"far"'


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("$$(No)", "$$(No:none)"),
        ("$$(Own)", "$$([Own])"),
        ("$$([No])", "No is undefined"),
        ("$$([1+])", "a value"),
    ],
)
def test_a_macro_without_a_value_says_what_to_do(macro, words):
    with pytest.raises(UnsettledMacro) as caught:
        settle(launch([macro], attributes={"Own": "1"}, needs_match=True), MACHINE)
    assert words in str(caught.value)


def test_what_only_a_lent_host_measures_is_not_to_be_stated_by_hand():
    reason = mismatch(launch(attributes={"requirements": "LoadAvg < 0.3 && HasMatlab"}), MACHINE)
    assert "attributes = { HasMatlab = true }" in reason
    assert "with `lend` in dagman.toml has LoadAvg" in reason
