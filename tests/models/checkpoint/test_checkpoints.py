"""Reading and writing safetensors checkpoints."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.checkpoints import edit_json
from tests.support.oracle import reference_model
from tests.support.rule import error
from twinpass import LLM, load_model

IDS = torch.arange(40).view(2, 20)
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def edit_tensors(folder, change):
    """Rewrite a checkpoint after `change` has altered its dict of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same(folder, original):
    """Load `folder`, assert that it gives the logits that transformers gives for `original`, and return it."""
    model = load_model(folder, device="cpu")
    assert error(model(IDS).logits, reference_model(original)(IDS).logits) < 1e-5
    return model


def test_shards(tiny):
    assert len(list(tiny(shard="60KB").glob("*.safetensors"))) > 3
    assert_same(tiny(shard="60KB"), tiny())


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: None,
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    ],
    ids=["embedding", "both", "head"],
)
def test_tied_embeddings(tiny, copy, change):
    folder = copy(tie_word_embeddings=True)
    edit_tensors(folder, change)
    model = assert_same(folder, tiny(tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_head_of_its_own_beside_a_tied_config(tiny, copy):
    folder = copy()
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same(folder, tiny())


def test_the_rope_buffers_of_old_llama_files(tiny, copy):
    folder = copy("llama")
    edit_tensors(
        folder, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    )
    assert_same(folder, tiny("llama"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(NORM), f"missing: {NORM}"),
        (lambda tensors: tensors.pop(HEAD), f"missing: {HEAD}"),
        (lambda tensors: tensors.update({"score.weight": torch.ones(2)}), "unexpected: score.weight"),
        (lambda tensors: tensors.update({NORM: torch.ones(47)}), rf"misshapen: {NORM} is \[47\], not \[48\]"),
        (lambda tensors: tensors.update({NORM: torch.ones(48, dtype=torch.int8)}), f"{NORM} .* quantised"),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, cause):
    folder = copy()
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=cause):
        load_model(folder)


def test_a_missing_or_cut_shard_is_named(copy):
    folder = copy(shard="60KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name} is not a whole"):
        load_model(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load_model(folder)


def test_pickles_are_never_read(copy):
    folder = copy()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="pickled weights"):
        load_model(folder)


def test_dummy_weights_are_seeded_and_need_a_config_alone(tiny):
    first, second = (load_model(tiny() / "config.json", device="cpu", load_format="dummy") for _ in range(2))
    assert torch.equal(first(IDS).logits, second(IDS).logits)
    assert first(IDS).logits.std() > 0.05


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("tied", [False, True])
def test_transformers_loads_what_we_save(tiny, tmp_path, family, tied):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
    source = tiny(family, tie_word_embeddings=tied)
    model = LLM(source, device="cpu", config_overrides={"rope_parameters": rope}).model  # its weights are stacked
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    for shard in ("60KB", "1GB", "90KB"):  # each save replaces the one before
        model.save_pretrained(tmp_path, max_shard_size=shard)
        assert error(reference_model(tmp_path)(IDS).logits, model(IDS).logits) < 1e-5
        assert torch.equal(load_model(tmp_path, device="cpu")(IDS).logits, model(IDS).logits)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_saving_over_the_folder_it_came_from(tiny, copy):
    folder = copy()
    load_model(folder, device="cpu").save_pretrained(folder)
    assert_same(folder, tiny())
    assert LLM(folder, device="cpu").tokenizer is not None


def test_a_failed_save_spoils_nothing(tiny, copy, monkeypatch):
    folder = copy()
    model = load_model(tiny("llama"), device="cpu")
    before = {file: file.read_bytes() for file in folder.iterdir()}

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_shards_without_their_index(copy):
    folder = copy("llama", shard="100KB")
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has model-00001-of-\d+\.safetensors but no model.*index"):
        load_model(folder, device="cpu")
