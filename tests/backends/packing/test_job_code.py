import pytest

from dagman._backends.batch.packing.job_code import CodeSearch
from dagman.job import Job


@pytest.mark.parametrize(("constant", "is_found"), [(b"SLURM_JOB_ID", True), (b"TMPDIR", False)])
def test_a_variable_is_found_anywhere_in_a_compiled_program(tmp_path, constant, is_found):
    program = tmp_path / "simulate"
    program.write_bytes(b"\x7fELF" + bytes(1 << 20) + constant + b"\0")
    program.chmod(0o755)
    assert CodeSearch("SLURM_JOB_ID").finds_in(Job(str(program), (), str(tmp_path))) == is_found
