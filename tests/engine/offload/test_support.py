import pytest

from twinpass import LLM
from twinpass.engine.offload.support import check_offload_support
from twinpass.layers import Attention
from twinpass.layers.state import KVState


@pytest.mark.parametrize(
    ("layer", "feature"),
    [
        (lambda: Attention(16, KVState(0, 2, 1, 8, window=7)), "a sliding window of 7 tokens"),
        (lambda: Attention(16, KVState(0, 2, 1, 8, softcap=5.0)), "attention with a soft cap"),
        (lambda: Attention(16, KVState(0, 2, 1, 8), sinks=True), "attention with sinks"),
    ],
)
def test_attention_that_cannot_be_streamed_is_named(layer, feature):
    with pytest.raises(ValueError, match=f"enable_cpu_offload cannot stream {feature}; run this model without"):
        check_offload_support(layer(), max_model_len=8)


def test_the_refusal_comes_before_the_weights_are_read(copy):
    folder = copy(use_sliding_window=True, sliding_window=10, max_window_layers=1)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="cannot stream a sliding window of 10 tokens"):
        LLM(folder, device="cpu", enable_cpu_offload=True)
