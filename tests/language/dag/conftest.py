import pytest

from dagman.common.problems import InvalidInput
from dagman.language.dag import read_dag


@pytest.fixture
def read(tmp_path):
    """Read the text as d.dag. Keywords are further files, by their names without `.dag`."""

    def read(text, **others):
        for name, content in {"d": text, **others}.items():
            (tmp_path / f"{name}.dag").write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return read_dag(["d.dag"], str(tmp_path))

    return read


@pytest.fixture
def problems(read):
    def problems(text, **others):
        with pytest.raises(InvalidInput) as caught:
            read(text, **others)
        return caught.value.problems

    return problems
