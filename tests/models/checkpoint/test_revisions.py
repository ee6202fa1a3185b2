"""All files of a model on the hub come from one commit."""

import shutil

import pytest
import torch
from peft import PeftConfig

from tests.support.adapters import randomise
from tests.support.files import FakeHub, contents
from twinpass import LLM, load_model, lora
from twinpass.models.load import ModelLoader

IDS = torch.arange(8)[None]
NAME = "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return FakeHub(tmp_path / "cache", monkeypatch)


def is_same(model, folder):
    return torch.equal(model(IDS).logits, load_model(folder, device="cpu")(IDS).logits)


def test_a_branch_that_moves_between_the_config_and_the_weights(tiny, hub):
    hub.push(NAME, tiny("qwen3"))
    hub.after_download = lambda: hub.push(NAME, tiny("llama"))
    assert is_same(load_model(NAME, device="cpu"), tiny("qwen3"))


def test_a_branch_or_a_commit_is_named_and_works_offline(tiny, hub, monkeypatch):
    hub.push(NAME, tiny("qwen3"))
    commit = hub.push(NAME, tiny("llama"), branch="v2")
    assert is_same(load_model(NAME, device="cpu", revision="v2"), tiny("llama"))

    monkeypatch.undo()  # the real client, with the cache that the fake one has filled
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub.cache))
    for revision in ("v2", commit):
        loader = ModelLoader.read(NAME, device="cpu", revision=revision)
        assert loader.source.commit == commit
        assert is_same(loader.build(), tiny("llama"))
    with pytest.raises(FileNotFoundError, match="could not be downloaded at revision v3"):
        load_model(NAME, revision="v3")


def test_a_tokenizer_that_is_named_as_the_model_comes_from_its_commit(tiny, copy, hub):
    older = copy()
    (older / "chat_template.jinja").write_text("older")
    commit = hub.push(NAME, older)
    hub.push(NAME, tiny())
    assert LLM(NAME, device="cpu", revision=commit, tokenizer=NAME).tokenizer.chat_template == "older"


def test_a_lost_connection_is_named_unless_the_files_are_cached(tiny, hub, monkeypatch):
    class TransportError(Exception):
        """As in httpx."""

    commit = hub.push(NAME, tiny())
    loader = ModelLoader.read(NAME, device="cpu")

    def unreachable(*_, local_files_only=False, **__):
        if not local_files_only:
            raise TransportError("no route to host")
        return loader.source.folder

    with monkeypatch.context() as patches:
        patches.setattr("huggingface_hub.snapshot_download", unreachable)
        with pytest.raises(FileNotFoundError, match=r"could not be downloaded.*no route to host"):
            loader.build()
    loader.source.fetch_weights()
    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    assert is_same(load_model(NAME, device="cpu", revision=commit), tiny())


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(ValueError, match="only a hub id has revisions"):
        load_model(tiny(), revision="v2")


def test_named_templates_are_downloaded(copy, hub, tmp_path):
    folder = copy()
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("tools")
    hub.push(NAME, folder)
    load_model(NAME, device="cpu").save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "saved").keys() == contents(folder).keys()


def test_an_adapter_remembers_the_commit_of_its_base(tiny, hub, tmp_path, caplog):
    commit = hub.push(NAME, tiny())
    model = randomise(lora.add(load_model(NAME, device="cpu")))
    lora.save(model, tmp_path / "adapter", eos_token_ids=[7])
    config = PeftConfig.from_pretrained(tmp_path / "adapter")
    assert (config.base_model_name_or_path, config.revision) == (NAME, commit)

    hub.push(NAME, shutil.copytree(tiny(rms_norm_eps=0.5), tmp_path / "later"))
    hub.push("someone/adapter", tmp_path / "adapter")
    lora.merge_and_save("someone/adapter", tmp_path / "merged")
    assert is_same(lora.merge(model), tmp_path / "merged")
    assert load_model(tmp_path / "merged", device="cpu").config.eos_token_id == 7
    assert "was trained on" not in caplog.text
    lora.load(load_model(NAME, device="cpu"), tmp_path / "adapter")
    assert f"was trained on {NAME} at revision {commit}" in caplog.text
    with pytest.raises(FileNotFoundError, match=f"someone/adapter is a LoRA adapter.*{NAME}"):
        load_model("someone/adapter")
