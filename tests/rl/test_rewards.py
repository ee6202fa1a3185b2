import asyncio
import copy
import functools
import math
import pickle
import signal
import sys
import threading
import traceback
from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from twinpass.rl.episodes import Episode, Prompt, PromptGroup
from twinpass.rl.learning.advantages import total_rewards
from twinpass.rl.rewards import RewardError, RewardFunctions, regex_match
from twinpass.rl.user_functions import UserFunctionError, load_object


def make_groups(texts_by_prompt, is_chat=False, **columns):
    def content(role, text):
        return [{"role": role, "content": text}] if is_chat else text

    groups = []
    for index, texts in enumerate(texts_by_prompt):
        values = {name: column[index] for name, column in columns.items()}
        prompt = Prompt(content("user", f"question {index}"), [1], values, f"data.jsonl, line {index + 1}")
        episodes = [
            Episode(content("assistant", text), list(text.encode()), [True] * len(text), [0.0] * len(text), False)
            for text in texts
        ]
        groups.append(PromptGroup(prompt, episodes))
    return groups


GROUPS = make_groups([["a", "bb"], ["ccc", "dddd"], ["e", "ff"]], answer=["a", "ccc", None])
LENGTHS = [[1, 2], [3, 4], [1, 2]]


def length(completions, **kwargs):
    return [len(completion) for completion in completions]


def make_length(unused):
    return length


class AsyncLength:
    async def __call__(self, completions, **kwargs):
        await asyncio.sleep(0)
        return length(completions)


def total(reward, groups=GROUPS, **options):
    rewards = RewardFunctions(reward, **options)
    return total_rewards(rewards.score(groups).by_function, rewards.weights).tolist()


@pytest.mark.parametrize(
    "reward",
    [
        length,
        AsyncLength(),
        functools.partial(AsyncLength(), unused=1),
        lambda **arguments: AsyncLength()(**arguments),
        functools.partial(lambda scale, completions: [scale * value for value in length(completions)], 1),
        lambda completion_ids: map(len, completion_ids),
        lambda prompts, completions: (len(completion) for completion in completions),
        lambda completions: np.array(length(completions), dtype=np.float16),
        lambda completions: torch.tensor(length(completions), dtype=torch.bfloat16, requires_grad=True)[:, None],
        lambda completions: (True, np.int64(2), torch.tensor(3.0), Decimal(4), np.bool_(True), Fraction(2)),
    ],
)
def test_every_kind_of_function_and_result_is_taken(reward):
    assert total(reward) == LENGTHS


def test_rewards_are_weighted_and_none_is_left_out(caplog):
    assert total([length, "exact_match", length], weights=[1, 10, -0.5]) == [[10.5, 1], [11.5, 2], [0.5, 1]]
    assert not caplog.text
    assert all(map(math.isnan, total("exact_match")[2]))
    assert "returned None for data.jsonl, line 3" in caplog.text


def test_names_are_unique():
    rewards = RewardFunctions([length, functools.partial(length), AsyncLength(), "regex_match=a", "regex_match=b"])
    assert rewards.names == ["length", "length_2", "AsyncLength", "regex_match", "regex_match_2"]


def test_an_identity_has_numbers_and_patterns_but_no_key():
    names = ["regex_match=a", "number_match(rel_tol=0.1)", "tests.rl.test_rewards:make_length(3)"]
    rewards = RewardFunctions([length, functools.partial(length, api_key="secret", scale=2), regex_match("a"), *names])
    assert rewards.identities == [
        "length",
        "length(scale=2)",
        "regex_match('a')",
        "regex_match('a')",
        "number_match(rel_tol=0.1)",
        "length(3)",
    ]


def test_a_rank_may_have_no_prompts():
    assert RewardFunctions([length, length]).score([]).by_function.shape == (0, 0, 2)


def test_a_reward_that_changes_its_arguments_harms_nothing():
    lock = threading.Lock()
    groups = make_groups([["a", "b"]], is_chat=True, tests=[{"cases": [1, 2], "lock": lock, "array": np.ones(1)}])
    state = SimpleNamespace(global_step=3)

    def vandal(prompts, completions, completion_ids, tests, trainer_state):
        rewards = [test["cases"].pop() + len(prompts[0]) + len(completion_ids[0]) for test in tests]
        rewards[0] += trainer_state.global_step + tests[0]["array"][0]
        assert tests[0]["lock"] is lock
        tests[0]["array"] += 1
        prompts[0].extend(completions[0])
        completions[0][0]["content"] = ""
        completion_ids[0].clear()
        trainer_state.global_step = 0
        return rewards

    episodes = copy.deepcopy(groups[0].episodes)
    scores = RewardFunctions([vandal, vandal]).score(groups, trainer_state=state)
    assert scores.by_function.tolist() == [[[8, 8], [4, 4]]]
    assert groups[0].episodes == episodes


def test_async_rewards_run_together_on_one_loop_even_inside_another():
    barrier = asyncio.Barrier(2)  # which binds itself to a loop, as a client does

    async def meet(completions):
        await asyncio.wait_for(barrier.wait(), timeout=10)
        return length(completions)

    async def notebook_cell():
        return total([meet, meet], weights=[0.5, 0.5])

    assert asyncio.run(notebook_cell()) == LENGTHS
    assert total([meet, meet], weights=[0.5, 0.5]) == LENGTHS


def test_a_plain_reward_may_use_signals():
    def with_alarm(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        return length(completions)

    assert total([with_alarm, AsyncLength()], weights=[1, 0]) == LENGTHS


def test_metrics_and_extra_columns_are_collected(caplog):
    def logs(completions, log_metric, log_extra):
        for completion in completions:
            log_metric("length", torch.tensor(len(completion)))
            log_extra("upper", [completion.upper()])
        log_extra("short", [1])
        return length(completions)

    scores = RewardFunctions([logs, logs]).score(GROUPS)
    assert scores.metrics == {"length": 13 / 6}
    assert scores.extra_columns == dict.fromkeys(["upper", "logs_2/upper"], "A BB CCC DDDD E FF".split())  # noqa: SIM905
    assert "1 values of 'short' for 6 completions" in caplog.text


def test_a_partials_own_argument_is_not_replaced_by_a_column(caplog):
    rewards = RewardFunctions(functools.partial(lambda completions, answer, **_: [answer] * len(completions), answer=7))
    rewards.check_columns(["answer"])
    assert rewards.score(GROUPS).by_function.unique().tolist() == [7]
    assert "keeps its own answer" in caplog.text


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (math.nan, "NaN"),
        (torch.tensor(math.nan), "NaN"),
        (-math.inf, "-Infinity"),
        (1e39, r"1.00e\+39"),
        pytest.param(10**5000, r"1.00e\+5000", id="huge"),
        ("1.0", "the str '1.0'"),
        ({"score": 1}, "the dict"),
        ([1, 2], "the list"),
        (1j, "the complex"),
    ],
)
def test_a_bad_value_is_named_with_its_sample(value, problem):
    def bad(completions):
        return [value if completion == "dddd" else 0 for completion in completions]

    with pytest.raises(RewardError, match=f"bad returned {problem}.*data.jsonl, line 2, .*'question 1'.*'dddd'"):
        total([length, bad])


@pytest.mark.parametrize(
    ("result", "problem"),
    [([1, 2, 3], "a list of 3 for 6"), (None, "None"), (1.0, "the float"), ("123456", "the str"), ({}, "the dict")],
)
def test_a_result_that_is_no_list_of_the_right_length_is_refused(result, problem):
    with pytest.raises(RewardError, match=f"<lambda> returned {problem}.*data.jsonl, line 1"):
        total(lambda completions: result)


@pytest.mark.parametrize("exception", [KeyError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_is_traced_to_its_sample(exception, is_async):
    def fragile(completions):
        if "dddd" in completions:
            raise exception("four")
        return length(completions)

    async def fragile_async(completions):
        return fragile(completions)

    with pytest.raises(RewardError, match=f"raised {exception.__name__}.*line 2, .*'question 1'.*'dddd'") as caught:
        total(fragile_async if is_async else fragile)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "fragile"
    assert total(AsyncLength()) == LENGTHS


@pytest.mark.parametrize(("columns", "advice"), [(["question", "Answer"], "Answer"), (["question", "id"], "COLUMN")])
def test_the_question_is_not_suggested_as_the_solution(columns, advice):
    with pytest.raises(ValueError, match=f"--column solution={advice}$"):
        RewardFunctions(lambda completions, solution: []).check_columns(columns)


@pytest.mark.parametrize("text", ["rw:a,rw:b", "rw.py:a(x=1), rw.py:b", "exact_match,number_match", "exact_match,rw:b"])
def test_names_with_commas_between_are_told_to_repeat_the_flag(text):
    with pytest.raises(ValueError, match="repeat --reward for each"):
        RewardFunctions(text)


def test_a_comma_may_be_in_a_pattern_or_a_files_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a,b.py").write_text("def one(completions): ...")
    assert RewardFunctions(["a,b.py:one", "regex_match=a:b,c:d"]).names == ["one", "regex_match"]


def test_a_reward_for_the_other_form_of_prompt_gets_advice():
    with pytest.raises(RewardError, match="--column user=prompt"):
        total(lambda completions: [len(completion[0]["content"]) for completion in completions])
    with pytest.raises(RewardError, match="is a list of messages"):
        total(lambda completions: [len(text.strip()) for text in completions], make_groups([["a"]], True))


def test_no_sample_is_blamed_in_error():
    def by_group(completions):
        lengths = np.reshape(length(completions), (-1, 2))  # raises the same type of error on a single sample
        if lengths.max() == 4:
            raise ValueError("four")

    with pytest.raises(RewardError, match=r"on 2 completions, and on neither half.*line 2"):
        total(by_group)

    failures = [TimeoutError()]

    def flaky(completions):
        if failures:
            raise failures.pop()

    with pytest.raises(RewardError, match="TimeoutError; it did so on 6 completions"):
        total(flaky)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, solutions, **kwargs: [], "needs the argument 'solutions'.*--column solutions=SOLUTION"),
        ("number_match", "--column answer="),
        ("regex_match=(?P<answer>.)", "--column answer="),
        (lambda completion, **kwargs: [], "it is called completions"),
        (lambda solution_str, ground_truth: 0, "called on a whole batch"),
        ("regex_match", r"regex_match\(pattern=...\)"),
    ],
)
def test_a_missing_column_is_refused_before_the_run(reward, message):
    with pytest.raises(ValueError, match=message):
        RewardFunctions(reward).check_columns(["SOLUTION"])


@pytest.mark.parametrize("weights", [[1], [1, math.nan], [1, "2"], 1.0, "12"])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        RewardFunctions([length, length], weights)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with a user's files, whose modules are forgotten afterwards."""
    source = (
        "from my_helper import size\n"
        "def length(completions, scale=1): return [scale * size(text) for text in completions]\n"
        "def make(scale): return lambda completions: length(completions, scale)\n"
        "class Judge:\n"
        "    def __call__(self, completions): return length(completions)\n"
        "    @staticmethod\n"
        "    def score(completions): return length(completions)\n"
        "ALL = [length]\n"
        "LIMIT = 3\n"
    )
    files = dict.fromkeys(["my_rewards.py", "code.py", "my_package/inner.py", "a b (1)/x=y.py"], source)
    files |= {
        "my_helper.py": "size = len",
        "broken.py": "\n1 / 0",
        "needy.py": "import not_installed",
        "typo.py": "def",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    known_modules = set(sys.modules)
    yield
    for name in set(sys.modules) - known_modules:
        if name.startswith(("my_", "twinpass_user_")) or name == "code":
            del sys.modules[name]


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "name",
    [
        "my_rewards:length",
        "my_rewards.py:length",
        "code:length",
        "my_package.inner:length",
        "my_package/inner:length",
        "a b (1)/x=y.py:length",
        "my_rewards:Judge()",
        "my_rewards:Judge.score",
        "my_rewards:ALL",
        "my_rewards:make(1)",
        "my_rewards:length(scale=1)",
    ],
)
def test_a_reward_is_loaded_by_name(name):
    assert total(name) == LENGTHS


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("file", ["my_rewards.py", "code.py", "a b (1)/x=y.py"])
def test_a_file_is_imported_once_and_its_functions_can_go_to_a_pool(file):
    function = load_object(f"{file}:length")
    assert load_object(f"./{file}:length") is function
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("name", [r"regex_match=^\w{2,3}$|a:b", r"regex_match(r'^\w{2,3}$|a:b')"])
def test_a_pattern_follows_its_name(name):
    assert total(name) == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("my_rewards:lenght", "my_rewards.py has no 'lenght'; did you mean length?"),
        ("my_reward:length", "no module 'my_reward' in"),
        ("gone/file.py:length", "gone/file.py does not exist"),
        ("my_rewards.py", "add the function"),
        ("my_rewards:", "names no function"),
        ("exact-match", "did you mean exact_match?"),
        ("my_rewards:LIMIT", "must be a function, not the int 3"),
        ("my_rewards:Judge", "is a class"),
        ("my_rewards:make(open('x', 'w'))", "must be Python's literals"),
        ("my_rewards:make()", "raised TypeError"),
        ("my_rewards:length(2)", "options by name"),
        ("my_rewards:length(scales=2)", "no option 'scales'"),
        ("number_match(tolerance=2)", "no option 'tolerance'"),
        ("regex_match=(", "not a regular expression"),
        ("needy:length", "importing needy raised ModuleNotFoundError: No module named 'not_installed'"),
        ("typo.py:length", r"SyntaxError: .*typo.py, line 1"),
        ("Skywork/Skywork-Reward-V2-Qwen3-0.6B", "reward model.*docs/rewards.md"),
        (torch.nn.Linear(1, 1), "reward model.*docs/rewards.md"),
        ([], "at least one"),
    ],
)
def test_a_bad_name_is_explained(reward, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        RewardFunctions(reward)


@pytest.mark.usefixtures("project")
def test_a_failed_import_keeps_the_users_traceback():
    with pytest.raises(UserFunctionError) as caught:
        RewardFunctions("broken.py:length")
    assert [frame.line for frame in traceback.extract_tb(caught.value.__cause__.__traceback__)] == ["1 / 0"]


@pytest.mark.integration
def test_the_arguments_and_the_rewards_are_those_of_trl():
    trl = pytest.importorskip("trl")
    from accelerate import Accelerator
    from transformers import TrainerState

    calls = []

    def spy(**arguments):
        calls.append({name: callable(value) or value for name, value in arguments.items()})
        return [None if solution is None else 1.0 for solution in arguments["solution"]]

    texts = [["<think>a</think>b", "aaaaaaaaaaaa"], ["<think>abab", "b"]]
    groups = make_groups(texts, is_chat=True, solution=["b", None], extra=[{"a": [1]}, {"a": []}])
    state = TrainerState(global_step=2, max_steps=9)
    names = ["think_format_reward", "get_repetition_penalty_reward(2)", "get_soft_overlong_punishment(14, 4)"]
    rewards = RewardFunctions([spy, *(f"trl.rewards:{name}" for name in names)])
    rewards.check_columns(["solution", "extra"])
    ours = rewards.score(groups, trainer_state=state).by_function

    from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

    trainer = object.__new__(trl.GRPOTrainer)  # its method needs no model
    trainer.__dict__.update(
        accelerator=Accelerator(cpu=True),
        args=SimpleNamespace(report_to=[]),
        state=state,
        environments=None,
        reward_funcs=[spy, think_format_reward, get_repetition_penalty_reward(2), get_soft_overlong_punishment(14, 4)],
        reward_func_names=rewards.names,
        reward_processing_classes=[None] * 4,
        _metrics=defaultdict(lambda: defaultdict(list)),
    )
    samples = [(group.prompt, episode) for group in groups for episode in group.episodes]
    theirs = trainer._calculate_rewards(
        [{"prompt": prompt.content, **prompt.columns} for prompt, _ in samples],
        [prompt.content for prompt, _ in samples],
        [episode.content for _, episode in samples],
        [episode.token_ids for _, episode in samples],
    )
    torch.testing.assert_close(ours.flatten(0, 1), theirs, rtol=0, atol=0, equal_nan=True)
    assert calls[0] == calls[1]
