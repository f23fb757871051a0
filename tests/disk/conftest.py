from tests.results.conftest import lab  # noqa: F401
