from pathlib import Path

import pytest


@pytest.fixture
def shared_data():
    directory = Path(__file__).parents[4] / "shared" / "data"
    if not (directory / "insulators").is_dir():
        pytest.skip(f"the insulator images are not in {directory}")
    return directory
