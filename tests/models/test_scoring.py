"""`score_continuations` against `token_logprobs`, which computes each sequence whole and is checked by transformers."""

from dataclasses import dataclass

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.support import mhc
from tests.support.adapters import randomise
from tests.support.family_rows import ROWS
from tests.support.interpreter import dot_in_order
from tests.support.oracle import random_prompts
from tests.support.rule import error
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import load_model, lora
from twinpass.layers.state import KVState
from twinpass.models.scoring import can_share_prompts, score_continuations
from twinpass.ops.logprobs import pieces

TEMPERATURE = 0.7
ONE_OF_EACH_STATE = ["qwen3", "gpt_oss", "qwen3_5", "rwkv_x"]


def groups_of(*lengths):
    """Return random prompts with continuations. Each argument is a prompt's length and then its continuations'."""
    token_lists = iter(random_prompts(*(length for group in lengths for length in group)))
    return [(next(token_lists), [next(token_lists) for _ in group[1:]]) for group in lengths]


# They have a prompt longer than any window, continuations of one token, and a prompt with one continuation.
GROUPS = groups_of((14, 5, 1, 9), (1, 3, 3), (6, 4), (3, 1, 1))


@pytest.fixture
def folder_of(tiny, tmp_path):
    def folder(name):
        return save_random(tmp_path, **SPARSE) if name == "rwkv_x" else tiny(ROWS[name].model_type, **ROWS[name].tiny)

    return folder


def whole_logprobs(model, groups):
    """Return the continuations' logprobs from `token_logprobs`, padded with zeros."""
    pairs = [(prompt, continuation) for prompt, continuations in groups for continuation in continuations]
    logprobs = model.token_logprobs([prompt + continuation for prompt, continuation in pairs], TEMPERATURE)
    tails = [row[len(prompt) - 1 :] for row, (prompt, _) in zip(logprobs, pairs, strict=True)]
    return torch.nn.utils.rnn.pad_sequence(tails, batch_first=True)


def gradients(model, logprobs):
    """Return the gradient of a weighted sum of the logprobs, for all trained weights as one vector."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    factors = torch.linspace(-1, 2, logprobs.numel(), device=logprobs.device).view(logprobs.shape)
    by_weight = torch.autograd.grad((logprobs * factors).sum(), weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in by_weight])


def assert_equals_whole_sequences(model, groups, value_error, gradient_error, share_prompts=True):
    expected = whole_logprobs(model, groups)
    scores = score_continuations(model, groups, TEMPERATURE, entropies=True, share_prompts=share_prompts)
    assert error(scores.logprobs, expected) <= value_error
    gradient = gradients(model, scores.logprobs)
    assert error(gradient, gradients(model, expected)) <= gradient_error
    return gradient


def count_rows(module):
    """Return a list that gets the number of rows in each input of the module."""
    counts = []
    module.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


@pytest.mark.parametrize(
    "name",
    [name if name in ONE_OF_EACH_STATE else pytest.param(name, marks=pytest.mark.slow) for name in [*ROWS, "rwkv_x"]],
)
def test_every_family_shares_prompts(folder_of, name):
    model = load_model(folder_of(name), "float64", "cpu", **(ROWS[name].overrides if name in ROWS else {}))
    assert can_share_prompts(model)
    assert_equals_whole_sequences(model, GROUPS, 1e-12, 1e-10)


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("has_adapter", [True, False])
def test_with_checkpointing_hyper_connections_and_a_head_in_pieces(tiny, monkeypatch, has_adapter, share_prompts):
    monkeypatch.setattr(pieces, "LOGITS_AT_ONCE", 10 * 260)
    model = mhc.randomise(load_model(tiny("granitemoe"), "float64", "cpu", hc_streams=2, hc_sinkhorn_iters=3))
    if has_adapter:
        randomise(lora.add(model, rank=2))
    model.gradient_checkpointing_enable()
    assert_equals_whole_sequences(model, GROUPS, 1e-12, 1e-10, share_prompts)


def test_masks_and_entropies(tiny):
    model = load_model(tiny(), "float64", "cpu")
    groups = groups_of((9, 6, 3, 4), (2, 2))
    masks = [[True, False, False, True, False, False], [False] * 3, [False, True, True, True], [False] * 2]
    decoder_rows = count_rows(model.model)
    head_rows = count_rows(model.lm_head)
    scores = score_continuations(model, groups, TEMPERATURE, masks=masks, entropies=True)
    assert decoder_rows == [9 + 3 + 3]  # Nothing is computed after a continuation's last scored token.
    assert head_rows == [5]
    assert scores.mask.tolist() == [mask + [False] * (6 - len(mask)) for mask in masks]
    torch.testing.assert_close(scores.logprobs, whole_logprobs(model, groups) * scores.mask)

    prompt, continuations = groups[0]
    logits = model(torch.tensor([prompt + continuations[0]])).logits[0, 8:-1]
    expected = torch.distributions.Categorical(logits=logits / TEMPERATURE).entropy() * scores.mask[0]
    torch.testing.assert_close(scores.entropies[0], expected)
    assert not scores.entropies.requires_grad


@pytest.mark.parametrize(("lengths", "rows"), [((20, 5, 5), 20 + 4 + 4), ((1, 30, 30), 2 * (1 + 29))])
def test_a_prompt_is_shared_only_where_that_pays(tiny, lengths, rows):
    model = load_model(tiny(), device="cpu")
    decoder_rows = count_rows(model.model)
    score_continuations(model, groups_of(lengths))
    assert decoder_rows == [rows]


def test_a_state_with_an_op_of_its_own_is_not_shared(tiny):
    @dataclass(frozen=True)
    class DoubledState(KVState):
        def run_packed(self, layout, *inputs):
            return 2 * super().run_packed(layout, *inputs)

    model = load_model(tiny(), "float64", "cpu")
    attention = model.model.layers[0].self_attn
    attention.state = DoubledState(**vars(attention.state))
    assert_equals_whole_sequences(model, GROUPS, 1e-12, 1e-10, share_prompts=None)
    with pytest.raises(ValueError, match="needs a run_shared"):
        score_continuations(model, GROUPS, share_prompts=True)


def test_nothing_to_score_and_bad_input(tiny):
    model = load_model(tiny(), device="cpu")
    assert score_continuations(model, []).logprobs.shape == (0, 0)
    assert score_continuations(model, [([1], [[], [2]]), ([3], [])]).mask.tolist() == [[False], [True]]
    with pytest.raises(ValueError, match="prompt 1 is empty"):
        score_continuations(model, [([1], [[2]]), ([], [[2]])])
    with pytest.raises(ValueError, match="continuation 1 holds id 260"):
        score_continuations(model, [([1], [[2]]), ([1], [[260]])])
    with pytest.raises(ValueError, match="one entry for each of its tokens"):
        score_continuations(model, [([1], [[2, 3]])], masks=[[True]])


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in ONE_OF_EACH_STATE[1:])]
)
def test_exact_mode_keeps_its_bits_in_the_interpreter(folder_of, monkeypatch, name):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)
    model = load_model(folder_of(name), "float16", "cpu", "triton", exact=True)
    if name == "qwen3":
        del model.model.layers[1:]  # They are alike, and the interpreter is slow.
    randomise(lora.add(model, rank=2))
    assert_equals_whole_sequences(model, groups_of((5, 3, 2)), 0, 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("has_adapter", [True, False], ids=["lora", "whole"])
@pytest.mark.parametrize("name", ONE_OF_EACH_STATE)
def test_exact_mode_keeps_its_bits_and_gradients_repeat(folder_of, name, has_adapter):
    model = load_model(folder_of(name), "bfloat16", "cuda", exact=True)
    if has_adapter:
        randomise(lora.add(model, rank=8))
    groups = groups_of((70, 65, 1, 130, 20), (3, 9, 64))
    gradient = assert_equals_whole_sequences(model, groups, 0, 0.05)
    model.gradient_checkpointing_enable()
    recomputed = assert_equals_whole_sequences(model, groups, 0, 0.05)
    assert error(recomputed, gradient) < 0.05
    assert torch.equal(assert_equals_whole_sequences(model, groups, 0, 0.05), recomputed)
