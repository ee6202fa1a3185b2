import pytest

from twinpass import LLM


@pytest.fixture(params=[False, True], ids=["in_turn", "overlapped"])
def make(request, tiny):
    """`make(folder=None, **options)`: a CPU engine, once with each step read before the next and once as on a GPU."""

    def engine(folder=None, **options):
        llm = LLM(folder or tiny(), **{"device": "cpu", "block_size": 8, "num_kv_blocks": 96, **options})
        llm.engine.overlap = request.param
        return llm

    return engine
