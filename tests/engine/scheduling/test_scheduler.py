"""The scheduler, its pages and its slots under random loads, against a model of the device."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scheduler_device import Device, check_books, deliver, make_scheduler, next_token
from twinpass import SamplingParams
from twinpass.engine.scheduling.pages import pages_per_window
from twinpass.engine.scheduling.request import Request

STOP = 0


def answer(prompt, index, max_len):
    tokens = list(prompt)
    while len(tokens) < max_len and tokens[-1] != STOP:
        tokens.append(next_token(tuple(tokens), index))
    return tokens


arrival = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=14),  # two symbols, so that prefixes repeat
    st.integers(0, 20),  # it comes after this many tokens of the request before it and of its answer
    st.integers(1, 12),  # max_tokens
    st.sampled_from([1, 1, 2, 5]),  # n
    st.integers(0, 10),  # the steps after the request before it at which it arrives
    st.one_of(st.none(), st.none(), st.integers(0, 15)),  # steps until it is cancelled
)
paged_group = st.tuples(st.integers(0, 12), st.one_of(st.none(), st.integers(1, 9)))  # spare pages, and the window


@settings(derandomize=True, max_examples=900, deadline=None, database=None)
@given(
    arrivals=st.lists(arrival, min_size=1, max_size=8),
    block_size=st.integers(1, 5),
    groups=st.lists(paged_group, max_size=3),
    max_step_tokens=st.integers(1, 20),
    max_num_seqs=st.integers(1, 6),
    caching=st.sampled_from([True, True, True, False]),
    snapshots=st.one_of(st.none(), st.integers(0, 6)),
    min_saved_pages=st.integers(1, 2),
    overlap=st.booleans(),
    forgets_at=st.integers(0, 60),
)
def test_no_page_or_slot_leaks_none_has_two_writers_and_every_request_ends(
    arrivals, block_size, groups, overlap, forgets_at, **options
):
    prompts = []
    for new_tokens, num_shared, *_ in arrivals:
        history = answer(prompts[-1], 0, 40)[:num_shared] if prompts else []
        prompts.append(history + new_tokens)
    prompt_pages = -(-max(map(len, prompts)) // block_size)
    pools = [
        (spare + (prompt_pages if window is None else pages_per_window(window, block_size)), window)
        for spare, window in groups
    ]
    scheduler = make_scheduler(pools, block_size, **options)
    max_len = min((size for size, window in pools if window is None), default=100) * block_size + 1
    requests = [
        Request(prompt, SamplingParams(max_tokens=max_tokens, n=n), max_len=max_len, seed=0, eos_token_ids=[STOP])
        for prompt, (_, _, max_tokens, n, _, _) in zip(prompts, arrivals, strict=True)
    ]
    device = Device(scheduler)
    in_flight = []
    for now in range(20_000):
        arrives = 0
        for request, (*_, delay, cancelled) in zip(requests, arrivals, strict=True):
            arrives += delay
            if now == arrives:
                scheduler.add(request)
            if cancelled is not None and now == arrives + cancelled:
                for sequence in request.sequences:
                    sequence.finish_reason = sequence.finish_reason or "abort"
                    scheduler.remove(sequence)
        if now == forgets_at:
            scheduler.forget_prefixes()
        step = scheduler.schedule()
        check_books(scheduler, step)
        sampled = device.run(step) if step.chunks else []
        if overlap:
            sampled, in_flight = in_flight, sampled
        deliver(scheduler, sampled)
        if all(request.done for request in requests):
            break
    assert all(request.done for request in requests)
    assert not scheduler.running
    check_books(scheduler, scheduler.schedule())
    for request in requests:
        for sequence in request.sequences:
            tokens = answer(request.prompt, sequence.index, request.max_len)
            aborted = sequence.finish_reason == "abort"
            assert sequence.token_ids == (tokens[: len(sequence.token_ids)] if aborted else tokens)
