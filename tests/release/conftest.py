from pathlib import Path

import pytest

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that `record.py` wrote for a release. Do not change its files."""
    return request.param
