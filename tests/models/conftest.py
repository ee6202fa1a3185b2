import shutil

import pytest


@pytest.fixture
def copy(tiny, tmp_path):
    """`copy(family, **config)`: a tiny checkpoint that the test may change."""
    return lambda *args, **config: shutil.copytree(tiny(*args, **config), tmp_path / "model")
