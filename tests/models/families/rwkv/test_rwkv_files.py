"""RWKV's files and configs: the authors' `.pth`, flash-linear-attention's folders, and what is refused."""

import argparse
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.rwkv_models import SPARSE, TINY, authors_tensors, save_random, world_vocabulary, write_config
from twinpass import load_model

CHUNKING = {"moba_chunk_size": 4, "moba_past_chunks": 1}


def small(blocks=2, attention=0, head=16):
    """Draw the tensors of a narrow model's `.pth` file."""
    return authors_tensors(blocks, attention, width=32, head=head)


@pytest.mark.parametrize(("blocks", "attention"), [(1, 0), (3, 0), (3, 1)])
def test_a_pth_comes_back_through_safetensors(tmp_path, blocks, attention):
    tensors = {name: tensor.bfloat16() for name, tensor in small(blocks, attention).items()}
    torch.save(tensors, tmp_path / "model.pth")
    shutil.copy(world_vocabulary(), tmp_path)
    load_model(tmp_path, "bfloat16", "cpu", **CHUNKING).save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / world_vocabulary().name).is_file()
    load_model(tmp_path / "saved", "bfloat16", "cpu").save_pth(tmp_path / "saved" / "out.pth")
    back = torch.load(tmp_path / "saved" / "out.pth", weights_only=True)
    assert back.keys() == tensors.keys()
    unused = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
    assert all(torch.equal(back[name], tensors[name]) for name in tensors if not name.endswith(unused))


def test_optional_tensors_and_chunking(tmp_path):
    tensors = {
        name: tensor for name, tensor in small(2, 1).items() if ".0.ln0" not in name and not name.endswith("0.att.v1")
    }
    torch.save(tensors, tmp_path / "model.pth")
    with pytest.warns(UserWarning, match="moba_past_chunks=2 is assumed") as warnings:
        config = load_model(tmp_path / "model.pth", device="cpu", moba_chunk_size=64).config
    assert (config.norm_first, config.moba_layers, config.moba_chunk_size) == (False, [2], 64)
    assert warnings[0].filename == __file__


@pytest.mark.slow
def test_flash_linear_attention_reads_and_writes_our_folders(tmp_path):
    from fla.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM

    theirs = RWKV7ForCausalLM(RWKV7Config(**{key: value for key, value in TINY.items() if key != "model_type"}))
    for weight in theirs.parameters():
        weight.data.normal_()
    theirs.save_pretrained(tmp_path / "theirs")
    model = load_model(tmp_path / "theirs", device="cpu")
    assert model.model.layers[0].att.ln_x.eps == theirs.model.layers[0].attn.g_norm.eps
    assert torch.equal(model.model.layers[1].att.v0, theirs.model.layers[1].attn.v_lora.lora[2].bias)
    model.save_pretrained(tmp_path / "ours")
    again, info = RWKV7ForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(info.values())
    assert all(map(torch.equal, again.parameters(), theirs.parameters()))


def test_tied_weights_and_no_biases(tmp_path):
    model = load_model(save_random(tmp_path, tie_word_embeddings=True, norm_bias=False), device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not {"lm_head.weight", "model.norm.bias"} & load_file(tmp_path / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: small() | {"args": argparse.Namespace()}, "holds argparse.Namespace"),
        (lambda: small() | {"step": 3}, "'step' in .* is a int"),
        (lambda: {"state_dict": small()}, "'state_dict' in .* is a dict"),
        (lambda: [torch.ones(1)], "holds a list"),
        (lambda: small() | {"blocks.0.att.time_maa_x": torch.ones(1)}, "is RWKV-6"),
        (lambda: small() | {"blocks.0.att.time_faaaa": torch.ones(1)}, "is RWKV-5"),
        (lambda: {"blocks.0.att.time_first": torch.ones(1)}, "is RWKV-4"),
        (lambda: small() | {"blocks.1.ffn.s_emb.weight": torch.ones(1)}, "DeepEmbed"),
        (lambda: {"weight": torch.ones(1)}, "no matrix emb.weight"),
        (lambda: small(head=8), "head size 8"),
        (lambda: small() | {"head.weight": torch.ones(100, 32, dtype=torch.int8)}, "quantised"),
        (lambda: small() | {"blocks.1.att.w2": torch.ones(32, 8)}, r"blocks.1.att.w2 is \[32, 8\], not \[8, 32\]"),
        (lambda: {name: tensor for name, tensor in small().items() if name != "ln_out.bias"}, "missing: ln_out.bias"),
        (lambda: small() | {"blocks.1.att.time_state": torch.ones(1)}, "unexpected: blocks.1.att.time_state"),
    ],
)
def test_a_bad_pth_is_refused_by_name(tmp_path, content, message):
    torch.save(content(), tmp_path / "model.pth")
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "model.pth", device="cpu")


def test_missing_cut_and_ambiguous_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_model(tmp_path / "a.pth")
    torch.save(small(), tmp_path / "a.pth")
    whole = (tmp_path / "a.pth").read_bytes()
    for content in (whole[: len(whole) // 2], whole[:-30], b"", b"version https://git-lfs"):
        (tmp_path / "b.pth").write_bytes(content)
        with pytest.raises(ValueError, match="not a whole"):
            load_model(tmp_path / "b.pth")
    with pytest.raises(ValueError, match=r"2 \.pth files"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"head_dim": 24, "hidden_size": 48}, "head size 24"),
        ({"hidden_size": 40}, "must divide"),
        ({"value_dim": 64}, "value_dim"),
        ({"attn": {"layers": [1]}}, "attn is not"),
        ({"hc_streams": 4}, "hc_streams"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"moba_layers": [0, 1]}, "leave an RWKV block"),
        ({"moba_layers": [2]}, "below 2"),
        ({"moba_layers": "1"}, "moba_layers must be"),
        ({"moba_chunk_size": 0}, "moba_chunk_size"),
        ({"moba_past_chunks": -1}, "moba_past_chunks"),
        ({"norm_eps": "small"}, "norm_eps"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        load_model(write_config(tmp_path, **config), load_format="dummy")


@pytest.mark.parametrize(
    ("config", "message"), [({}, "implies group_norm_eps"), (SPARSE | {"group_norm_eps": 64e-5}, "no order of blocks")]
)
def test_what_a_pth_cannot_say_is_not_exported(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        load_model(write_config(tmp_path, **config), device="cpu", load_format="dummy").save_pth(tmp_path / "a.pth")
    assert not (tmp_path / "a.pth").exists()


def test_the_fused_mixes_of_early_folders(tmp_path):
    """The order of the rows is that of `RWKV7ForCausalLM.load_state_dict` in flash-linear-attention."""
    expected = load_model(save_random(tmp_path), device="cpu").state_dict()
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for prefix in ("model.layers.0.attn.", "model.layers.1.attn."):
        rows = [tensors.pop(prefix + name).flatten() for name in ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g")]
        tensors[prefix + "x_x"] = torch.stack(rows)
    save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(tmp_path, device="cpu").state_dict(), expected, rtol=0, atol=0)
    tensors["model.layers.1.attn.x_x"] = torch.zeros(5, 32)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"x_x is \[5, 32\], not \[6, 32\]"):
        load_model(tmp_path, device="cpu")
