"""Adding a family: as one file in the folder, or at run time as an entry of `FAMILIES`."""

import ast
import json
import pickle
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import MinistralConfig, PreTrainedConfig

import twinpass
from tests.support.checkpoints import TINY
from tests.support.oracle import assert_matches, greedy, reference_model, run
from tests.support.rule import error
from twinpass import load_model, parity
from twinpass.layers.interleaved_attention import InterleavedAttention
from twinpass.models import families
from twinpass.models.config import context_length, transformers_has_model_type
from twinpass.models.families import FAMILIES, Family, llama
from twinpass.models.families.common import ConfigFeatures, TransformersDefaults, build_block
from twinpass.models.tokenizer import load_tokenizer

IDS = torch.arange(24).view(2, 12)
MANUAL = Path(__file__).parents[3] / "docs" / "extending.md"


class PlainBlock(nn.Module):
    """A layer of plain PyTorch, which remembers what it was handed as `shared`."""

    def __init__(self, config, layer, backend):
        super().__init__()
        self.linear = nn.Linear(config.hidden_size, config.hidden_size)
        self.attn_hc = None  # so that it may be given hyper-connections

    def forward(self, x, seqs, shared):
        self.shared = shared
        return x + self.linear(x)


@pytest.fixture
def load_new_family(tmp_path, monkeypatch):
    """`load_new_family(family, **entries)` registers it under a type that transformers lacks, and loads a model."""

    def load(family, **entries):
        monkeypatch.setitem(FAMILIES, "made_up", family)
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "made_up"} | TINY | entries))
        return load_model(tmp_path, device="cpu", load_format="dummy")

    return load


def test_no_source_outside_the_folder_names_a_model_type():
    package = Path(twinpass.__file__).parent
    mentions = []
    for file in package.rglob("*.py"):
        if file.is_relative_to(package / "models" / "families"):
            continue
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and node.value in FAMILIES:
                mentions.append(f"{file}:{node.lineno}")
    assert mentions == []


def test_the_file_in_the_manual_adds_ministral(tiny, tmp_path, monkeypatch):
    source = MANUAL.read_text("utf-8").split("```py\n")[1].split("```")[0]
    (tmp_path / "from_the_manual.py").write_text(source)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    discovered = families._discover_families()
    del sys.modules[families.from_the_manual.__name__], families.from_the_manual
    monkeypatch.setitem(FAMILIES, "ministral", discovered["ministral"])

    folder = tiny("ministral", sliding_window=4, layer_types=["sliding_attention", "full_attention"])
    model = load_model(folder, device="cpu")
    assert type(model.config) is MinistralConfig
    assert error(model(IDS).logits, reference_model(folder)(IDS).logits) < 1e-5


def test_an_unknown_type_is_told_the_known_ones(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match=r"'gpt2' .* twinpass runs .* inside gemma3, .*docs/extending\.md") as error:
        load_model(tmp_path)
    assert all(model_type in str(error.value) for model_type in FAMILIES)


def test_a_type_that_transformers_lacks_takes_the_given_defaults(load_new_family, tiny, tmp_path):
    defaults = FAMILIES["llama"].defaults | {"mlp_bias": True, "logits_scaling": 4.0}
    model = load_new_family(Family(llama, defaults, ()))
    assert isinstance(model.config, PreTrainedConfig)
    assert not transformers_has_model_type(model.config)
    assert model.model.layers[0].mlp.up_proj.bias is not None
    assert model.logits_scaling == 4.0
    assert load_tokenizer(tiny("llama"), model.config).encode("Hi")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load_model(tmp_path / "saved", device="cpu")(IDS).logits, model(IDS).logits)


def test_the_given_defaults_outrank_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mistral", Family(llama, FAMILIES["llama"].defaults | {"vocab_size": 77}, ()))
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "hidden_size": 64, "num_hidden_layers": 1}')
    model = load_model(tmp_path, device="cpu", load_format="dummy", intermediate_size=8)
    assert (model.config.vocab_size, model.config.num_key_value_heads) == (77, 32)
    model.save_pretrained(tmp_path / "saved")
    assert load_model(tmp_path / "saved", device="cpu").config.vocab_size == 77


def test_an_entry_of_another_family_has_no_effect(load_new_family):
    model = load_new_family(FAMILIES["llama"], embedding_multiplier=3, logits_scaling=2, output_router_logits=True)
    assert torch.equal(model(IDS).logits, load_new_family(FAMILIES["llama"])(IDS).logits)


def test_a_plain_module_as_the_block(load_new_family):
    model = load_new_family(Family(lambda *args: PlainBlock(*args), FAMILIES["llama"].defaults, ()))
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    assert model.model.layers[0].shared.cos.shape == (IDS.numel(), TINY["head_dim"])


def test_a_family_with_nothing_to_share(load_new_family):
    family = Family(PlainBlock, FAMILIES["llama"].defaults, (), features=ConfigFeatures(activations=("silu",)))
    model = load_new_family(family)
    model(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].shared is None
    assert context_length(model.config) == TINY["max_position_embeddings"]


@pytest.mark.parametrize(
    ("entries", "features", "cause"),
    [
        ({"sliding_window": 8}, {"switches": ("sliding_window",)}, "sliding window"),
        ({"hc_streams": 2}, {"switches": ("hc_streams",)}, "hc_streams is not supported"),
        ({"hidden_act": "gelu"}, {"activations": ("gelu",)}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_types": ("linear",)}, "RoPE type 'linear'"),
    ],
)
def test_a_feature_is_refused_unless_the_family_names_it(load_new_family, entries, features, cause):
    def family_with(**more_features):
        named = {"rope_types": ("default",), "activations": ("silu",)} | more_features
        return Family(PlainBlock, FAMILIES["llama"].defaults, (), features=ConfigFeatures(**named))

    with pytest.raises(ValueError, match=cause):
        load_new_family(family_with(), **entries)
    load_new_family(family_with(**features), **entries)


def test_a_misspelt_switch_is_refused():
    with pytest.raises(ValueError, match="unknown switch windows"):
        ConfigFeatures(switches=("windows",))


def test_a_feature_that_transformers_class_turns_on_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "glm", Family(llama, FAMILIES["llama"].defaults, ()))
    (tmp_path / "config.json").write_text('{"model_type": "glm", "hidden_size": 64, "num_hidden_layers": 1}')
    with pytest.raises(ValueError, match="partial_rotary_factor is not supported"):
        load_model(tmp_path, load_format="dummy")


def test_every_family_can_be_sent_to_another_rank():
    assert pickle.loads(pickle.dumps(FAMILIES)).keys() == FAMILIES.keys()


def test_hyper_connections_are_refused_if_a_familys_block_would_not_call_them(tiny, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", Family(lambda *_: torch.nn.Identity(), FAMILIES["llama"].defaults, ()))
    with pytest.raises(ValueError, match="hc_streams is not supported"):
        load_model(tiny("llama"), device="cpu", load_format="dummy", hc_streams=2)


def test_a_family_whose_rope_pairs_neighbours(tiny, monkeypatch):
    block = partial(build_block, kind=InterleavedAttention)
    monkeypatch.setitem(FAMILIES, "ernie4_5", Family(block, TransformersDefaults("ernie4_5"), ()))
    folder = tiny("ernie4_5")
    reference = reference_model(folder)
    assert error(load_model(folder, device="cpu")(IDS).logits, reference(IDS).logits) < 1e-4
    llm = twinpass.LLM(folder, device="cpu", max_model_len=32, max_num_batched_tokens=7)
    assert_matches(run(llm, IDS.tolist(), greedy(3, logprobs=1)), reference)
    parity.align(llm, reference, IDS[:1].tolist()).raise_if_failed()
