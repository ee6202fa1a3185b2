"""A model that the engine has never heard of: two shapes of KV, and a recurrent state that is defined here."""

import json
from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch
from torch import nn

from tests.support.oracle import assert_idle, everything, greedy, ids, random_prompts, run
from tests.support.rule import default_backends, error
from twinpass import LLM, load_model
from twinpass.layers import MLP, Attention, Block, Linear, RMSNorm, RotaryEmbedding
from twinpass.layers.state import KVState, Retention, StateSpec, StateTensor, StepPlan, declared_states
from twinpass.models.families import FAMILIES, Family

HIDDEN = 48
SMALL = {"load_format": "dummy", "block_size": 8, "num_kv_blocks": 64, "max_num_seqs": 6, "max_model_len": 128}


@dataclass(frozen=True)
class RunningSumState(StateSpec):
    """The sum of a sequence's inputs so far."""

    width: int

    retention: ClassVar[Retention] = Retention.ONE_SLOT

    def tensors(self, settings):
        return {"sums": StateTensor((self.width,), torch.float64)}

    def plan(self, layout, settings):
        ends = layout.counts.cumsum()
        tables = {"first_rows": ends - layout.counts, "last_rows": ends - 1, "slots": layout.slots}
        tables |= {"past_tokens": layout.lengths - layout.counts, "sequence_ids": layout.sequence_ids}
        return StepPlan(layout, tables)

    def plan_size(self, tokens, sequences, settings):
        return tokens + 4 * sequences

    def batch(self, plan, tables, settings):
        return tables

    def run_packed(self, layout, x):
        return torch.cat([sequence.cumsum(0) for sequence in x.split(layout.lengths)])

    def run_cached(self, cache, x):
        batch, stored = cache.batch, cache.tensors["sums"]
        over_step = x.double().cumsum(0)
        carried = torch.where(batch["past_tokens"][:, None] > 0, stored[batch["slots"]], 0)
        offsets = carried - (over_step - x)[batch["first_rows"]]
        sums = over_step + offsets[batch["sequence_ids"]]
        stored[batch["slots"]] = sums[batch["last_rows"]]
        return sums.to(x.dtype)


class RecurrentBlock(nn.Module):
    def __init__(self, layer, backend):
        super().__init__()
        self.state = RunningSumState(layer, HIDDEN)
        self.projection = Linear(HIDDEN, HIDDEN, backend=backend)

    def state_specs(self):
        return [self.state]

    def forward(self, x, seqs, shared):
        means = seqs.run(self.state, x) / (seqs.positions[:, None] + 1)
        return x + self.projection(means).tanh()


class AttentionBlock(nn.Module):
    def __init__(self, state, backend):
        super().__init__()
        self.norm = RMSNorm(HIDDEN, 1e-6, backend=backend)
        self.rotary = RotaryEmbedding(1000 ** -(torch.arange(0, state.dim, 2, device="cpu") / state.dim))
        self.attention = Attention(HIDDEN, state, backend=backend)

    def forward(self, x, seqs, shared):
        return x + self.attention(self.norm(x), seqs, self.rotary(x, seqs.positions))


def attention_block(config, layer, backend):
    narrow = KVState(layer, q_heads=6, kv_heads=3, dim=16)
    wide = KVState(layer, q_heads=2, kv_heads=1, dim=64)
    return AttentionBlock(wide if layer % 2 else narrow, backend)


def hybrid_block(config, layer, backend):
    return RecurrentBlock(layer, backend) if layer == 2 else attention_block(config, layer, backend)


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    def write(block):
        monkeypatch.setitem(FAMILIES, "made_up", Family(block, FAMILIES["llama"].defaults, ()))
        sizes = {"vocab_size": 260, "hidden_size": HIDDEN, "num_hidden_layers": 5, "num_attention_heads": 2}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "made_up", "initializer_range": 0.2, **sizes}))
        return tmp_path

    return write


def engine(folder, device, **options):
    llm = LLM(folder, "float32", device, **SMALL | options)
    llm.engine.overlap = not options.get("enable_cpu_offload")  # on the CPU too
    for group in llm.engine.runner.cache.groups:
        for name, tensor in group.tensors.items():
            axis = group.spec.tensors(group.settings)[name].axis + 1
            tensor.narrow(axis, 0, tensor.shape[axis] - 1).fill_(torch.nan)  # all but the scratch page or slot
    return llm


def assert_is_the_training_forward(outputs, folder, device):
    """Whole sequences need no cache, and attend through torch's own attention."""
    model = load_model(folder, "float32", device, "torch", load_format="dummy")
    for output in outputs:
        for answer in output.outputs:
            expected = model.token_logprobs([output.prompt_token_ids + answer.token_ids])[0]
            assert error(answer.token_logprobs, expected[-len(answer.token_ids) :]) < 1e-4


@default_backends
@pytest.mark.parametrize("block", [hybrid_block, attention_block])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_kv_blocks": 12, "max_num_batched_tokens": 11},
        {"enable_cpu_offload": True, "num_kv_blocks": 2, "num_host_blocks": 12},
    ],
    ids=["roomy", "tight", "offloaded"],
)
def test_groups_of_different_states_are_served(write_model, device, block, options):
    folder = write_model(block)
    llm = engine(folder, device, **options)
    prompts = random_prompts(1, 2, 12, 37, 5, 24, 17, 9)
    params = [everything(14 + 3 * i, n=(1, 4, 2)[i % 3], temperature=1, seed=i) for i in range(len(prompts))]
    assert_is_the_training_forward(run(llm, prompts, params), folder, device)
    assert (llm.engine.runner.graphs is not None) == (device == "cuda" and "enable_cpu_offload" not in options)
    assert (llm.engine.scheduler.preemptions > 0) == bool(options)
    assert_idle(llm)


def test_layers_with_equal_specs_share_a_group(write_model):
    llm = engine(write_model(hybrid_block), "cpu")
    cache = llm.engine.runner.cache
    assert [[spec.layer for spec in group.layers] for group in cache.groups] == [[0, 4], [1, 3], [2]]
    assert [group.tensors["kv"].shape for group in cache.paged_groups] == [(2, 2, 65, 3, 8, 16), (2, 2, 65, 1, 8, 64)]
    assert cache.page_bytes == 2 * 2 * 8 * (3 * 16 + 64) * 4
    assert [pool.size for pool in llm.engine.scheduler.pages.pools] == [64, 64]


@default_backends
@pytest.mark.parametrize("block", [attention_block, hybrid_block])
def test_a_prefix_is_reused_in_every_group(write_model, device, block):
    folder = write_model(block)
    llm = engine(folder, device)
    first, again = (run(llm, random_prompts(37), greedy(logprobs=0)) for _ in range(2))
    assert again[0].num_cached_tokens == 32
    assert ids(again) == ids(first)
    assert_is_the_training_forward(again, folder, device)


def test_page_lists_keep_their_addresses(write_model):
    """A CUDA graph reads them where they lay when it was captured, however long the lists before them have grown."""
    llm = engine(write_model(hybrid_block), "cpu")
    inputs = llm.engine.runner.inputs
    lists = []
    llm.model.model.register_forward_pre_hook(lambda *_: lists.append((inputs["0.pages"], inputs["1.pages"])))
    run(llm, random_prompts(1), greedy(100))
    assert len({len(first) for first, _ in lists}) == 13
    assert len({(first.data_ptr(), second.data_ptr()) for first, second in lists}) == 1


def test_mistakes_in_declaring_state_are_named(write_model):
    folder = write_model(hybrid_block)
    with pytest.raises(ValueError, match=r"tensor_parallel_size .* another kind of state.* layer 2 is one"):
        engine(folder, "cpu", tensor_parallel_size=2)
    llm = engine(folder, "cpu")
    layers = llm.model.model.layers
    layers[2].state = replace(layers[2].state, layer=7)
    with pytest.raises(ValueError, match=r"no layer had declared RunningSumState\(layer=7"):
        run(llm, [1, 2], greedy())
    layers[4].attention.state = replace(layers[0].attention.state)
    with pytest.raises(ValueError, match=r"layers.0.attention and model.layers.4.attention both declare"):
        declared_states(llm.model)


def test_offload_refuses_pages_that_it_cannot_stream(write_model):
    @dataclass(frozen=True)
    class LatentState(KVState):
        pass

    folder = write_model(lambda config, layer, backend: AttentionBlock(LatentState(layer, 2, 1, 16), backend))
    with pytest.raises(ValueError, match="enable_cpu_offload cannot stream a LatentState"):
        engine(folder, "cpu", enable_cpu_offload=True)


def test_a_subclass_of_the_kv_spec_runs_its_own_op(write_model):
    @dataclass(frozen=True)
    class HalvedState(KVState):
        def run_packed(self, *inputs):
            return super().run_packed(*inputs) / 2

        def run_cached(self, *inputs):
            return super().run_cached(*inputs) / 2

    def block(config, layer, backend):
        attention = Attention(HIDDEN, HalvedState(layer, 2, 1, config.head_dim), backend=backend)
        return Block(attention, MLP(HIDDEN, 32, backend=backend), HIDDEN, 1e-6, backend=backend)

    folder = write_model(block)
    assert_is_the_training_forward(run(engine(folder, "cpu"), random_prompts(9), greedy(logprobs=0)), folder, "cpu")


def test_a_layer_written_for_the_first_release_holds_its_spec_under_any_name(write_model):
    class BareAttention(nn.Module):
        def __init__(self, config, layer, backend):
            super().__init__()
            self.kv = KVState(layer, 2, 2, config.head_dim)

        def forward(self, x, seqs, rope):
            heads = x.view(len(x), 2, -1)
            return x + seqs.attend(self.kv, heads, heads, heads, None, rope).flatten(1)

    folder = write_model(BareAttention)
    assert_is_the_training_forward(run(engine(folder, "cpu"), random_prompts(9), greedy(logprobs=0)), folder, "cpu")
