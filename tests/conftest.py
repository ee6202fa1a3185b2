import os
import shutil

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that a test builds

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from tests.support import checkpoints, interpreter  # noqa: E402
from twinpass.ops.runtime import replay  # noqa: E402

if not GPU:
    interpreter.hurry()


def pytest_collection_modifyitems(items):
    for item in items:
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if GPU and item.get_closest_marker("interpreter"):
            item.add_marker(pytest.mark.skip(reason="runs on the GPU instead"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_replays():
    replay.forget()  # a test may change the rules of launch sizes


@pytest.fixture(autouse=True)
def _share_the_gpu():
    yield
    torch.cuda.empty_cache()  # for the other workers


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)`: the folder of a random checkpoint saved by transformers. Do not change its files."""
    made = {}

    def folder(family="qwen3", **config):
        key = repr((family, config))
        if key not in made:
            made[key] = checkpoints.save_tiny(tmp_path_factory.mktemp(family), family, **config)
        return made[key]

    return folder


@pytest.fixture
def copy(tiny, tmp_path):
    """`copy(family, **config)`: a tiny checkpoint that the test may change."""
    return lambda *args, **config: shutil.copytree(tiny(*args, **config), tmp_path / "model")
