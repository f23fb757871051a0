import pytest

from tests.language.submit.node import Node


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)
