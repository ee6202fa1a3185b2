import numpy as np
import pytest
import torch
from transformers import Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from twinpass.layers import Packed, Sequences
from twinpass.layers.gated_delta import GatedDeltaNet, InterleavedGatedDeltaNet
from twinpass.layers.state import CacheSettings, LayerCache, StepLayout
from twinpass.layers.state.gated_delta import GatedDeltaState
from twinpass.ops.runtime.packing import spread

HIDDEN = 24
STATE = GatedDeltaState(0, key_heads=2, value_heads=4, key_dim=16, value_dim=8)
KINDS = {
    GatedDeltaNet: (Qwen3_5GatedDeltaNet, Qwen3_5TextConfig),
    InterleavedGatedDeltaNet: (Qwen3NextGatedDeltaNet, Qwen3NextConfig),
}


def new_layer(kind, backend="torch", state=STATE):
    torch.manual_seed(0)
    layer = kind(HIDDEN, state, 1e-6, backend=backend)
    with torch.no_grad():
        layer.A_log.copy_(torch.linspace(-5, 2, state.value_heads))
        layer.norm.weight.uniform_(0.5, 1.5)
    return layer


class Slots(Sequences):
    """Three slots of one layer, which hold NaN at first, and are planned for a step as the engine's are."""

    def __init__(self, state, backend, dtype=torch.float32, device="cpu"):
        self.state = state
        self.backend = backend
        self.device = device
        self.settings = CacheSettings(16, 256, dtype, backend == "exact")
        self.tensors = {
            name: torch.full((3, *tensor.shape), torch.nan, dtype=tensor.dtype, device=device)
            for name, tensor in state.tensors(self.settings).items()
        }

    def step(self, counts, earlier, slots, max_sequences=None):
        counts, earlier = np.array(counts), np.array(earlier)
        ids, offsets = spread(counts)
        layout = StepLayout(counts, earlier + counts, earlier[ids] + offsets, ids)
        plan = self.state.plan(layout._replace(slots=np.array(slots), max_sequences=max_sequences), self.settings)
        assert sum(table.size for table in plan.tables.values()) <= self.state.plan_size(
            len(ids), max_sequences or len(counts), self.settings
        )
        tables = {name: torch.from_numpy(table).int().to(self.device) for name, table in plan.tables.items()}
        self.batch = self.state.batch(plan, tables, self.settings)
        return self

    def run(self, state, *inputs):
        return state.run_cached(LayerCache(self.tensors, self.batch, self.backend), *inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_the_layer_and_its_gradients_agree_with_transformers(kind):
    reference_class, config_class = KINDS[kind]
    config = config_class(
        hidden_size=HIDDEN,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=8,
    )
    layer = new_layer(kind)
    reference = reference_class(config, 0)
    reference.load_state_dict(layer.state_dict())
    lengths = [70, 2, 33]
    h = torch.randn(sum(lengths), HIDDEN)
    output = layer(h, Packed(lengths, "cpu", "torch"), None)
    expected = torch.cat([reference(sequence[None])[0] for sequence in h.split(lengths)])
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(output)
    output.backward(weights)
    expected.backward(weights)
    for name, parameter in reference.named_parameters():
        assert (layer.get_parameter(name).grad - parameter.grad).norm() < 1e-3 * parameter.grad.norm(), name


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_steps_of_any_size_continue_a_sequence(kind):
    layer = new_layer(kind)
    h = torch.randn(110, HIDDEN)
    expected = layer(h, Packed([110], "cpu", "torch"), None)
    slots = Slots(STATE, "torch")
    earlier = 0
    for count in (1, 2, 27, 1, 1, 1, 70, 7):
        rows = slice(earlier, earlier + count)
        output = layer(torch.cat([h[:3], h[rows]]), slots.step([3, count], [0, earlier], [0, 2]), None)
        torch.testing.assert_close(output, torch.cat([expected[:3], expected[rows]]), atol=1e-5, rtol=1e-4)
        earlier += count


@pytest.mark.parametrize("state", [STATE, GatedDeltaState(0, 1, 1, key_dim=3, value_dim=3, conv_width=3)])
def test_a_copy_of_a_slot_has_its_bits_and_leaves_the_others_alone(state):
    settings = CacheSettings(16, 256, torch.bfloat16, False)
    described = state.tensors(settings).items()
    tensors = {name: torch.randn(2, 3, *tensor.shape).to(tensor.dtype) for name, tensor in described}
    expected = {name: tensor[:, [2, 1, 2]] for name, tensor in tensors.items()}
    state.copy(tensors, 2, 0, settings)
    assert all(torch.equal(tensors[name], expected[name]) for name in tensors)
