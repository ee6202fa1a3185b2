import pytest

from twinpass.engine.cache.pool_sizes import PageKind, size_pools, total_bytes
from twinpass.engine.config import EngineConfig

GIB = 2**30
LAYER_PAGE = 2 * 4 * 64 * 256 * 2  # of Gemma 3 4B
GEMMA_4B = [PageKind(29 * LAYER_PAGE, 1024), PageKind(5 * LAYER_PAGE, None)]
GEMMA_27B = [PageKind(52 * 2 * LAYER_PAGE, 1024), PageKind(10 * 2 * LAYER_PAGE, None)]


def sizes(kinds, budget, **options):
    defaults = {"max_model_len": 131_072, "max_num_batched_tokens": 16384, "max_num_seqs": 256, "num_kv_blocks": None}
    return size_pools(EngineConfig(block_size=64, gpu_memory_utilization=0.9, **defaults | options), kinds, budget)


def test_groups_without_windows_share_the_budget_evenly():
    kinds = [PageKind(300, None), PageKind(700, None)]
    assert sizes(kinds, 50_999) == (49, 49)
    assert sizes(kinds, 1999) == (0, 0)
    assert sizes(kinds, GIB, max_num_seqs=2, max_model_len=130) == (6, 6)
    assert sizes(kinds, 0, num_kv_blocks=10**6) == (10**6, 10**6)


def test_one_long_sequence_takes_under_a_quarter_of_the_windowless_memory():
    options = {"max_num_seqs": 1, "max_model_len": 32_769}
    windowless = [PageKind(34 * LAYER_PAGE, None)]
    without, with_windows = (sizes(kinds, 60 * GIB, **options) for kinds in (windowless, GEMMA_4B))
    assert with_windows[1] == without[0] == 513
    assert total_bytes(GEMMA_4B, with_windows) <= total_bytes(windowless, without) / 4


def test_once_the_windows_hold_a_full_batch_the_rest_goes_to_long_sequences():
    windowed, full = sizes(GEMMA_4B, 60 * GIB)
    assert windowed == 256 * 17 + 32
    assert 60 * GIB - GEMMA_4B[1].page_bytes < total_bytes(GEMMA_4B, (windowed, full)) <= 60 * GIB


def test_a_small_budget_is_shared_evenly_unless_a_whole_context_then_does_not_fit():
    assert sizes(GEMMA_27B, 14 * GIB, max_model_len=8192) == (461, 461)
    windowed, full = sizes(GEMMA_27B, 14 * GIB)
    assert (full * 64, windowed) == (131_072, 156)


@pytest.mark.parametrize(("budget", "windowed"), [(0, 49), (GIB, 49), (4 * GIB, 391), (60 * GIB, 1000)])
def test_num_kv_blocks_is_that_of_the_groups_that_see_furthest(budget, windowed):
    assert sizes(GEMMA_4B, budget, num_kv_blocks=1000) == (windowed, 1000)
