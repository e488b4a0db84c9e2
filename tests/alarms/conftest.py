import pytest

import bladenet
from tests.alarms.trained import write_trained_model


@pytest.fixture
def node(tmp_path):
    return write_trained_model(tmp_path / "node")


@pytest.fixture
def detector(node):
    return bladenet.load(node)
