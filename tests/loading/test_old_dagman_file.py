"""A NAME.dag.condor.sub that HTCondor has written."""

import pytest

from dagman.loading.check import check_dag
from dagman.settings import Options


@pytest.mark.parametrize("given", ["outer.dag", "a.dag.condor.sub"])
def test_it_is_refused_with_what_to_write_instead(tmp_path, given):
    (tmp_path / "a.dag.condor.sub").write_text(
        "universe = scheduler\nexecutable = /usr/bin/condor_dagman\n"
        "arguments = \"-f -Dag a.dag -CsdVersion $CondorVersion:' '25.7.2' '$\"\nqueue\n"
    )
    (tmp_path / "outer.dag").write_text("JOB inner a.dag.condor.sub\n")
    (problem,) = check_dag(Options((str(tmp_path / given),)), str(tmp_path)).problems
    assert (problem.warning, problem.place.line) == (False, 2)
    assert "SUBDAG EXTERNAL NAME a.dag" in problem.hint and "dag submit a.dag" in problem.hint
