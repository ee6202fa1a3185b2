"""Where snapshots of recurrent state are taken, and which are kept."""

import pytest

from tests.support.scheduler_device import Device, make_scheduler


def text(number, length):
    return range(1000 * number, 1000 * number + length)


@pytest.fixture(params=[[], [(400, None)], [(400, None), (100, 9)]], ids=["recurrent", "hybrid", "windowed_hybrid"])
def make(request):
    def device(block_size=4, snapshots=16, **options):
        return Device(make_scheduler(request.param, block_size, snapshots=snapshots, **options))

    return device


def computed_tokens(device):
    return sum(step.num_tokens for step in device.steps)


def test_a_repeated_prompt_resumes_after_its_last_page(make):
    device = make()
    assert [device.cached_tokens(text(1, 39)) for _ in range(2)] == [[0], [36]]


def test_prompts_of_one_call_compute_their_shared_start_once(make):
    device = make(min_saved_pages=100)
    prompts = [[*text(1, 42), *text(number, 30)] for number in range(2, 9)]
    assert device.cached_tokens(*prompts) == [0] + [40] * 6
    assert computed_tokens(device) == 72 + 6 * 32


def test_a_prompt_that_waits_for_a_snapshot_holds_up_no_other(make):
    device = make()
    requests = device.generate([text(1, 41), text(1, 43), text(2, 3)])
    assert [chunk.sequence.request for chunk in device.steps[0].chunks] == [requests[0], requests[2]]


@pytest.mark.parametrize(("question", "cached"), [(2, 160), (6, 160), (12, 152), (50, 144)])
def test_a_second_question_resumes_near_the_end_of_the_text_and_a_third_at_it(make, question, cached):
    device = make()
    results = [device.cached_tokens([*text(1, 160), *text(number, question)]) for number in (2, 3, 4)]
    assert results == [[0], [cached], [160]]


def test_the_next_turn_resumes_in_the_answer_or_if_that_is_rewritten_in_the_prompt(make):
    device = make(snapshots=4, max_num_seqs=1)
    (request,) = device.generate([text(1, 22)], max_tokens=101)
    assert device.cached_tokens([*request.sequences[0].token_ids, 7]) == [120]
    assert device.cached_tokens(text(1, 30)) == [20]


def test_the_next_turn_may_lack_the_last_tokens_of_the_prompt(make):
    device = make(block_size=64)
    device.generate([text(1, 258)])
    assert device.cached_tokens([*text(1, 254), *text(2, 50)]) == [192]


def test_a_prompt_is_cut_only_where_that_saves_enough(make):
    device = make(min_saved_pages=4)
    device.generate([text(1, 16)])
    assert len(device.steps) == 1
    device.generate([text(2, 150)])
    assert [step.num_tokens for step in device.steps] == [84, 48, 16, 2]


def test_siblings_that_start_late_resume_from_a_snapshot(make):
    device = make(max_num_seqs=1)
    device.generate([text(1, 42)], n=3)
    assert computed_tokens(device) == 42 + 2 * 2


def test_the_least_recently_used_snapshot_is_evicted(make):
    device = make(snapshots=2, max_num_seqs=1)
    for number in (1, 2, 1, 3):
        device.generate([text(number, 6)])
    assert [device.cached_tokens(text(number, 6)) for number in (1, 2)] == [[4], [0]]


def test_without_the_prefix_cache_nothing_is_cut_or_copied(make):
    device = make(caching=False)
    device.generate([text(1, 30), text(1, 30)], max_tokens=10)
    assert len(device.steps) == 10
    assert not any(step.slot_copies for step in device.steps)
