"""What a window frees, and what the prefix cache keeps of it."""

from tests.support.scheduler_device import Device, make_scheduler

BLOCK = 4
WINDOW = 9  # a token's window lies in 3 pages


def text(number, length):
    return range(1000 * number, 1000 * number + length)


def mixed(window_pages):
    return Device(make_scheduler([(200, None), (window_pages, WINDOW)], BLOCK))


def test_a_prompt_is_cut_into_chunks_that_the_windowed_pool_holds():
    device = mixed(window_pages=7)
    device.generate([text(1, 100)])
    assert [step.num_tokens for step in device.steps] == [28, 20, 20, 20, 12]


def test_long_chunks_are_cut_to_whole_tiles():
    device = Device(make_scheduler([(49, 1024)], 64, max_step_tokens=16384))
    device.generate([text(1, 8000)])
    assert [step.num_tokens for step in device.steps] == [3072, 2048, 2048, 832]


def test_a_hit_needs_only_the_pages_of_the_window():
    device = mixed(window_pages=4)
    (request,) = device.generate([text(1, 101)], max_tokens=4)
    assert device.cached_tokens([*request.sequences[0].token_ids, 1, 2]) == [104]


def test_a_long_prompt_leaves_the_windows_of_other_conversations_cached():
    device = Device(make_scheduler([(200, None), (18, WINDOW)], BLOCK, max_step_tokens=8))
    for number in range(1, 5):
        device.generate([text(number, 121)])
    assert [device.cached_tokens(text(number, 123)) for number in range(1, 5)] == [[120]] * 4


def test_the_window_before_the_end_of_the_prompt_outlasts_a_long_answer():
    device = mixed(window_pages=7)
    device.generate([text(1, 41)], max_tokens=80)
    assert device.cached_tokens(text(1, 50)) == [40]


def test_the_window_before_a_branch_point_is_kept():
    device = Device(make_scheduler([(200, None), (16, WINDOW)], BLOCK, max_step_tokens=8))
    cached = [device.cached_tokens([*text(1, 80), *text(number, 60)])[0] for number in range(2, 6)]
    assert cached[1] < 80
    assert cached[2:] == [80, 80]


def test_siblings_fork_from_the_window_of_the_prompt():
    device = Device(make_scheduler([(12, WINDOW)], BLOCK, caching=False))
    device.generate([text(1, 103)], max_tokens=2, n=4)
    assert sum(step.num_tokens for step in device.steps) == 102 + 4 * 2
