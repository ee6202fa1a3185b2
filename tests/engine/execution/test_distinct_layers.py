from itertools import pairwise

import pytest

from twinpass.engine.execution.distinct_layers import distinct_layers
from twinpass.layers import MLP, Attention, Block
from twinpass.layers.state import KVState


def block(layer, window=None, use_rope=True, rope_key=None, activation="silu", width=8, **options):
    attention = Attention(16, KVState(layer, 2, 1, 8, window=window), use_rope=use_rope, rope_key=rope_key)
    return Block(attention, MLP(16, width, activation=activation), 16, 1e-6, **options)


def test_of_equal_layers_two_are_enough():
    layers = [block(layer) for layer in range(5)]
    assert distinct_layers(layers) == layers[:2]
    assert distinct_layers(layers[:1]) == layers[:1]


@pytest.mark.parametrize(
    "option",
    [{"window": 4}, {"use_rope": False}, {"rope_key": "local"}, {"activation": "gelu_tanh"}, {"zero_centered": True}],
    ids=str,
)
def test_a_layer_that_differs_in_one_option_is_kept(option):
    layers = [block(layer, **(option if layer == 3 else {})) for layer in range(7)]
    assert distinct_layers(layers) == [layers[number] for number in (0, 1, 3, 4)]


@pytest.mark.parametrize("pattern", ["aaabaaab", "abbbbb", "abacabac", "aabbaabba", "abcbcbab"])
def test_every_succession_and_both_ends_are_kept(pattern):
    kinds = {block(layer, width=ord(kind)): kind for layer, kind in enumerate(pattern)}
    kept = "".join(kinds[layer] for layer in distinct_layers(list(kinds)))
    assert set(pairwise(kept)) == set(pairwise(pattern))
    assert (kept[0], kept[-1]) == (pattern[0], pattern[-1])
