"""RWKV-7's prompts and training steps, padded to fixed shapes as CUDA graphs need them."""

import numpy as np
import pytest
import torch

from tests.support.oracle import greedy, random_prompts, run
from tests.support.rule import error
from tests.support.rwkv_models import save_random
from twinpass import LLM, load_model
from twinpass.layers import Packed
from twinpass.layers.sequences import RefillablePacked
from twinpass.layers.state import declared_states
from twinpass.train.data.packing import PackedRow
from twinpass.train.trainer import Trainer

WIDE_HEADS = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256}


def test_refilled_tables_give_what_packed_sequences_do(tmp_path):
    model = load_model(save_random(tmp_path), "float64", "cpu")
    padded = RefillablePacked(
        declared_states(model), num_tokens=20, max_sequences=4, dtype=model.dtype, device=model.device, backend="torch"
    )
    token_ids = torch.randint(300, (20,))
    for lengths in ([3, 1, 16], [20], [5, 5, 9, 1]):
        padded.fill(lengths)
        assert torch.equal(model.model(token_ids, padded), model.model(token_ids, Packed(lengths, "cpu")))


@pytest.mark.gpu
def test_graphed_training_steps_equal_eager_ones(tmp_path):
    folder = save_random(tmp_path, **WIDE_HEADS)
    rng = np.random.default_rng(0)
    batches = []
    for lengths in ([1500], [70, 1, 1300], [9] * 40, [1100, 400], [1500]):
        token_ids = rng.integers(300, size=sum(lengths))
        batches.append([PackedRow(token_ids, token_ids, np.concatenate([np.arange(length) for length in lengths]))])
    graphed, eager = (Trainer(load_model(folder, "bfloat16"), batch_shape=shape) for shape in ((1, 1500), None))
    assert not graphed.graph_obstacle
    for batch in batches:
        loss, grad_norm = graphed.train_step(batch, 1e-4).tolist()
        eager_loss, eager_grad_norm = eager.train_step(batch, 1e-4).tolist()
        assert loss == pytest.approx(eager_loss, rel=2e-3)
        assert grad_norm == pytest.approx(eager_grad_norm, rel=2e-2)


@pytest.mark.gpu
def test_graphed_prompts_equal_eager_ones(tmp_path):
    folder = save_random(tmp_path, **WIDE_HEADS)
    prompts = random_prompts(1, 70, 1300, 2, 33, 130, 1250, 5, 64, 3, 40)
    params = [greedy(1 + index % 4, logprobs=0, prompt_logprobs=0) for index in range(len(prompts))]
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 1400}
    graphed, eager = (LLM(folder, "float32", enforce_eager=is_eager, **options) for is_eager in (False, True))
    expected = run(eager, prompts, params)
    for _ in range(2):  # The second round replays what the first has captured.
        graphed.reset_prefix_cache()
        for ours, plain in zip(run(graphed, prompts, params), expected, strict=True):
            logprobs = ours.prompt_token_logprobs[1:] + ours.outputs[0].token_logprobs
            assert error(logprobs, plain.prompt_token_logprobs[1:] + plain.outputs[0].token_logprobs) < 1e-4
    assert len(graphed.engine.runner.prompt_graphs) > 1
