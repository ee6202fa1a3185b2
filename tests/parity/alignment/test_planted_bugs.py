"""Our model against transformers: every planted bug is found where it is, and a clean model raises no alarm."""

import pytest
import torch

from tests.support import bugs
from tests.support.checkpoints import SMOLLM
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import default_backends
from twinpass import load_model, parity

IDS = torch.tensor(random_prompts(24))
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def align_with_bug(tiny, name, dtype):
    """Return the report of `align` on a model with the bug of this name."""
    folder = tiny(**bugs.CONFIG)
    model = bugs.plant(load_model(folder, dtype, "cpu"), name)
    return parity.align(model, reference_model(folder, dtype), IDS, backward=bugs.BUGS[name].phase == "backward")


@pytest.mark.parametrize("name", bugs.BUGS)
def test_fp32_blames_the_layer_and_no_other(tiny, name):
    bug = bugs.BUGS[name]
    report = align_with_bug(tiny, name, torch.float32)
    assert [(row.name, row.phase) for row in report.failures] == [(bug.location, bug.phase)], report
    assert report.first_failure == bug.location


@pytest.mark.parametrize("name", bugs.BUGS)
def test_what_bf16_resolves(tiny, name):
    bug = bugs.BUGS[name]
    assert align_with_bug(tiny, name, torch.bfloat16).first_failure == (bug.location if bug.found_in_bf16 else None)


def test_the_code_that_carries_the_bugs_is_right_without_them(tiny):
    folder = tiny(**bugs.CONFIG)
    model = load_model(folder, device="cpu")
    bugs.replace_attention()(model.get_submodule(bugs.ATTENTION))
    parity.align(model, reference_model(folder), IDS, backward=True).raise_if_failed()


def test_later_layers_show_the_accumulated_error_and_pass(tiny):
    rows = {row.name: row for row in align_with_bug(tiny, "GQA head order", torch.float32).rows}
    assert rows["model.layers.0"].accumulated < rows["model.layers.0"].accumulated_budget
    assert rows["model.layers.2"].accumulated > 0.01
    assert rows["model.layers.2"].error < 1e-6


@default_backends
@pytest.mark.parametrize("dtype", DTYPES)
def test_twenty_clean_runs(tiny, device, dtype):
    folders = [tiny("qwen3"), tiny("qwen2"), tiny("llama", tie_word_embeddings=True)]
    pairs = [(load_model(folder, dtype, device), reference_model(folder, dtype).to(device)) for folder in folders]
    for seed in range(20):
        model, reference = pairs[seed % 3]
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.data = parameter.data.flatten()[torch.randperm(parameter.numel())].view_as(parameter)
        reference.load_state_dict(model.state_dict())
        ids = torch.randint(256, (1 + seed % 2, 1 + 3 * seed))
        parity.align(model, reference, ids, backward=True, seed=seed).raise_if_failed()


@pytest.mark.hub
def test_real_weights_in_bf16_and_a_bug_beside_their_huge_channels():
    model = load_model(SMOLLM, "bfloat16", "cpu")
    reference = reference_model(SMOLLM, torch.bfloat16)
    model.model.layers[20].post_attention_layernorm.weight.data[:64] *= 1.1
    report = parity.align(model, reference, torch.tensor([[1, 504, 3575, 282, 4649, 314, 7042, 30]]))
    assert [row.name for row in report.failures] == ["model.layers.20.post_attention_layernorm"]
