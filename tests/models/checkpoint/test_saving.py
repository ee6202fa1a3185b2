"""A folder that we save into holds one whole model or one whole adapter, and the user's other files."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests.support.adapters import randomise, save_adapter
from tests.support.checkpoints import EOS, TEMPLATE, edit_json
from tests.support.files import LFS_POINTER, contents, file_size_limit
from tests.support.rwkv_models import save_random, world_vocabulary
from twinpass import LLM, load_model, lora

USERS_FILES = {
    "notes.txt": b"mine",
    "model.safetensors.bak": b"mine",
    "model-best-of-all.safetensors": b"mine",
    "additional_chat_templates/notes.md": b"mine",
    "old/config.json": b"mine",
}


def add_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture(params=["model", "adapter"])
def save(request, tiny):
    """`save(folder, seed)` writes a model, or an adapter with a tokenizer. Each seed has its weights and template."""

    def save(folder, seed=0, **options):
        model = randomise(lora.add(load_model(tiny(), device="cpu")), seed)
        tokenizer = AutoTokenizer.from_pretrained(tiny())
        tokenizer.chat_template = f"{TEMPLATE}{seed}"
        options = {"tokenizer": tokenizer, "eos_token_ids": [EOS, seed]} | options
        if request.param == "adapter":
            return lora.save(model, folder, **options)
        return lora.merge(model).save_pretrained(folder, max_shard_size="1GB" if seed else "200KB", **options)

    def load(folder):
        if request.param == "adapter":
            return lora.load(load_model(tiny(), device="cpu"), folder)
        return load_model(folder, device="cpu")

    save.load = load
    save.config_name = "adapter_config.json" if request.param == "adapter" else "config.json"
    return save


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_nothing_of_an_earlier_model_is_left(tiny, copy, tmp_path, has_tokenizer):
    source = shutil.copytree(tiny("llama", tokenizer=has_tokenizer), tmp_path / "source")
    (source / "generation_config.json").unlink()
    if has_tokenizer:  # as published before there were .jinja files
        (source / "chat_template.jinja").unlink()
        edit_json(source / "tokenizer_config.json", chat_template="new")
    folder = copy(shard="60KB")
    stale_names = ["additional_chat_templates/tools.jinja", "added_tokens.json", "tokenizer.model", "pytorch_model.bin"]
    add_files(folder, dict.fromkeys(stale_names, b"old") | USERS_FILES)
    model = load_model(source, device="cpu")
    model.save_pretrained(folder)
    model.save_pretrained(tmp_path / "fresh")
    assert contents(folder) == contents(tmp_path / "fresh") | USERS_FILES
    if has_tokenizer:
        assert AutoTokenizer.from_pretrained(folder).chat_template == "new"


def test_nothing_of_an_earlier_adapter_is_left(tiny, tmp_path):
    folder = save_adapter(tiny(), tmp_path / "adapter")
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(folder)
    add_files(folder, {"generation_config.json": b"{}", "adapter_model.bin": b"old"} | USERS_FILES)
    save_adapter(tiny(), folder, seed=1)
    assert contents(folder) == contents(save_adapter(tiny(), tmp_path / "fresh", seed=1)) | USERS_FILES


def test_a_model_and_an_adapter_never_share_a_folder(tiny, copy, tmp_path):
    model_folder = copy()
    adapter_folder = save_adapter(tiny(), tmp_path / "adapter")
    before = contents(tmp_path)
    model = lora.load(load_model(model_folder, device="cpu"), adapter_folder)
    with pytest.raises(ValueError, match="holds a model"):
        lora.save(model, model_folder)
    with pytest.raises(ValueError, match="holds an adapter"):
        lora.merge(model).save_pretrained(adapter_folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "chat_template.jinja"])
def test_a_users_file_with_the_name_of_a_models_is_not_replaced(tiny, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(ValueError, match=f"{name} is no part of a model"):
        load_model(tiny(), device="cpu").save_pretrained(tmp_path)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("name", ["generation_config.json", "tekken.json"])
def test_a_users_file_beside_a_tokenizer_is_not_lost(tiny, tmp_path, name):
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(tmp_path)
    (tmp_path / name).write_text('{"temperature": 0.1}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is no part of a model"):
        load_model(tiny(), device="cpu").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_saved_first", [True, False])
def test_a_tokenizer_that_the_user_saves_beside_the_model_stays(tiny, tmp_path, is_saved_first):
    model = load_model(tiny(tokenizer=False), device="cpu")
    if not is_saved_first:
        model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE


def test_saving_where_it_came_from_keeps_the_templates_and_end_tokens(copy, tmp_path):
    folder = copy()
    add_files(folder, {"additional_chat_templates/terse.jinja": b"terse"})
    adapter = tmp_path / "adapter"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    lora.save(lora.add(load_model(folder, device="cpu")), adapter, tokenizer=tokenizer, eos_token_ids=[7])
    before = contents(tmp_path)
    load_model(folder, device="cpu").save_pretrained(folder)
    lora.save(lora.load(load_model(folder, device="cpu"), adapter), adapter)
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert {name for name in before if after[name] != before[name]} <= {"model/config.json", "model/model.safetensors"}


def test_a_tokenizer_that_can_no_longer_be_copied_is_missed_aloud(copy, tmp_path, caplog):
    folder = copy()
    model = load_model(folder, device="cpu")
    shutil.rmtree(folder)
    model.save_pretrained(tmp_path / "out")
    assert f"{folder} is gone" in caplog.text


def test_saving_beside_the_pth_that_it_came_from(tmp_path):
    load_model(save_random(tmp_path / "fla", group_norm_eps=64e-5), device="cpu").save_pth(tmp_path / "pth/model.pth")
    shutil.copy(world_vocabulary(), tmp_path / "pth")
    before = contents(tmp_path / "pth")
    load_model(tmp_path / "pth", device="cpu").save_pretrained(tmp_path / "pth")
    assert contents(tmp_path / "pth").items() > before.items()


def test_a_kill_at_any_point_leaves_the_old_or_the_new(save, tmp_path, monkeypatch):
    folder = tmp_path / "out"
    save(folder, seed=0)
    add_files(folder, USERS_FILES)
    old = contents(folder)
    remains = []  # what a kill would leave before each change of a name

    def copying_first(change):
        def patched(*arguments, **keywords):
            remains.append(shutil.copytree(folder, tmp_path / f"kill-{len(remains)}"))
            return change(*arguments, **keywords)

        return patched

    with monkeypatch.context() as patches:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patches.setattr(os, name, copying_first(getattr(os, name)))
        save(folder, seed=1)
    new = contents(folder)

    def visible(folder):
        return {name: content for name, content in contents(folder).items() if not name.startswith(".saving-")}

    assert len(remains) > 10
    for remainder in remains:
        assert visible(remainder) in (old, new) or not (remainder / save.config_name).exists()
    for remainder in remains[::4]:
        again = shutil.copytree(remainder, tmp_path / f"{remainder.name}-again")
        save(again, seed=1)
        assert contents(again) == new
    for remainder in remains:
        save.load(remainder)
        assert visible(remainder) in (old, new)


def test_saves_into_one_folder_take_turns(tiny, tmp_path):
    models = [load_model(tiny(family), device="cpu") for family in ("qwen3", "llama")]
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda model: model.save_pretrained(tmp_path / "out"), models * 4))
    assert contents(tmp_path / "out") in (contents(tmp_path / "0"), contents(tmp_path / "1"))


def test_a_write_that_the_system_refuses_is_explained_and_spoils_nothing(save, tmp_path):
    save(tmp_path / "out")
    before = contents(tmp_path)
    for folder in (tmp_path / "out", tmp_path / "new"):
        with pytest.raises(OSError, match=f"could not save {folder}: File too large"), file_size_limit(10_000):
            save(folder, seed=1)
    assert contents(tmp_path) == before
    assert os.listdir(tmp_path) == ["out"]


def test_a_pth_that_the_system_refuses_is_explained(tmp_path):
    model = load_model(save_random(tmp_path / "fla", group_norm_eps=64e-5), device="cpu")
    with pytest.raises(OSError, match=r"could not save .*model.pth") as raised, file_size_limit(10_000):
        model.save_pth(tmp_path / "model.pth")
    assert raised.value.errno == errno.EFBIG
    assert os.listdir(tmp_path) == ["fla"]


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_the_files_are_listed_and_have_ordinary_modes(save, tmp_path, umask):
    earlier_umask = os.umask(umask)
    try:
        files = save(tmp_path)
    finally:
        os.umask(earlier_umask)
    assert files == sorted(tmp_path.iterdir())
    assert {file.stat().st_mode & 0o777 for file in files} == {0o666 & ~umask}


def test_transformers_reads_the_template_and_the_end_tokens_that_were_given(save, tmp_path):
    save(tmp_path, seed=3)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == f"{TEMPLATE}3"
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [EOS, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eos_token_ids": [9999]}, "outside the vocabulary"),
        ({"eos_token_ids": []}, "is empty"),
        ({"eos_token_ids": ["<|end|>"]}, "integer token ids"),
        ({"tokenizer": "folder"}, "must be a tokenizer"),
    ],
)
def test_bad_arguments_write_nothing(save, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        save(tmp_path / "out", **options)
    assert not os.listdir(tmp_path)


def test_a_generation_config_that_transformers_would_not_save_is_carried_over(copy, tmp_path):
    folder = copy()
    edit_json(folder / "generation_config.json", temperature=0.6, do_sample=False)
    load_model(folder, device="cpu").save_pretrained(tmp_path / "out", eos_token_ids={9, 7})
    saved = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (saved.temperature, saved.eos_token_id) == (0.6, [7, 9])


@pytest.mark.parametrize("scaling", [None, {"rope_type": "linear", "factor": 2.0}])
def test_a_config_has_both_spellings(tiny, tmp_path, scaling):
    rope = {"rope_type": "default", "rope_theta": 100_000.0} | (scaling or {})
    load_model(tiny("llama"), device="cpu", rope_parameters=rope).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["rope_theta"], saved.get("rope_scaling"), saved["torch_dtype"]) == (100_000, scaling, "float32")
    assert saved["rope_parameters"] == AutoConfig.from_pretrained(tmp_path).rope_parameters == rope

    other_rope = {"rope_type": "default", "rope_theta": 7.0}
    load_model(tmp_path, device="cpu", rope_parameters=other_rope).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["rope_theta"], saved.get("rope_scaling"), saved["rope_parameters"]) == (7, None, other_rope)


@pytest.mark.parametrize("zeroed", [slice(0, 4096), slice(8, 4096), slice(0, 8)])
def test_a_zeroed_header_is_named(save, tmp_path, zeroed):
    (file,) = [file for file in save(tmp_path, seed=1) if file.suffix == ".safetensors"]
    content = bytearray(file.read_bytes())
    content[zeroed] = bytes(len(content[zeroed]))
    file.write_bytes(content)
    with pytest.raises(ValueError, match=f"{file.name} .* header is zeroed.* again"):
        save.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json", "adapter_model.safetensors"])
def test_a_git_lfs_pointer_is_named(tiny, copy, tmp_path, name):
    folder = copy()
    adapter = save_adapter(tiny(), tmp_path / "adapter")
    (adapter / name if name.startswith("adapter") else folder / name).write_text(LFS_POINTER)
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        LLM(folder, device="cpu").generate("Hi", lora=adapter)


def test_git_lfs_pointers_of_rwkv_are_named(tmp_path):
    for name in ("model.pth", "vocabulary.txt"):
        (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(ValueError, match=r"model.pth is a Git LFS pointer"):
        load_model(tmp_path / "model.pth")
    with pytest.raises(ValueError, match=r"vocabulary.txt is a Git LFS pointer"):
        LLM(save_random(tmp_path / "fla"), tokenizer=tmp_path / "vocabulary.txt")


def test_a_pointer_in_place_of_a_file_that_is_not_read_does_no_harm(copy):
    folder = copy("llama")
    (folder / "tokenizer.model").write_text(LFS_POINTER)
    assert LLM(folder, device="cpu").tokenizer.chat_template == TEMPLATE


def test_an_adapter_in_place_of_a_model_is_named(tiny, tmp_path):
    save_adapter(tiny(), tmp_path)
    torch.save({}, tmp_path / "rng_state.pth")  # as in a checkpoint of transformers' Trainer
    for name in (tmp_path, tmp_path / "adapter_config.json"):
        with pytest.raises(FileNotFoundError, match=f"is a LoRA adapter.*{tiny()}.*lora=.*--adapter.*twinpass merge"):
            LLM(name)
