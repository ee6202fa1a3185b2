"""The text model inside a multimodal checkpoint: it loads, adapts and trains, and is saved back whole."""

import functools
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from tests.support.adapters import randomise
from tests.support.checkpoints import EOS, TEMPLATE, TINY, byte_tokenizer, edit_json, perturb
from tests.support.family_rows import ROWS
from tests.support.oracle import assert_matches, everything, greedy, random_prompts, run
from tests.support.rule import error
from twinpass import LLM, load_model, lora, parity
from twinpass.models.families import all_wrappers
from twinpass.parity.checkpoints import align_checkpoint
from twinpass.train import export, train

IDS = torch.tensor(random_prompts(30))
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
TOWER = {"hidden_size": 16, "intermediate_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 4}
PATCH_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
# For each wrapper: the row of its text model, its vision tower, and whether the head is tied.
WRAPPED = {
    "qwen3_5": ("qwen3_5", QWEN_TOWER, True),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_TOWER, False),
    "gemma3": ("gemma3", PATCH_TOWER, True),
    "mistral3": ("ministral3", PATCH_TOWER | {"head_dim": 8}, False),
}
MTP = {"mtp.fc.weight": torch.arange(6.0).view(2, 3), "mtp.steps": torch.arange(3)}
PROCESSOR_FILE = "preprocessor_config.json"
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPED)


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    """`wrapped(model_type)`: the folder of a random multimodal checkpoint. Do not change its files."""

    @functools.cache
    def save(wrapper="qwen3_5"):
        row_name, tower, is_tied = WRAPPED[wrapper]
        row = ROWS[row_name]
        text = TINY | row.tiny | {"model_type": row.model_type, "tie_word_embeddings": is_tied}
        config = AutoConfig.for_model(wrapper, text_config=text, vision_config=tower, tie_word_embeddings=is_tied)
        folder = tmp_path_factory.mktemp(wrapper)
        torch.manual_seed(1)
        perturb(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
        if wrapper.startswith("qwen"):
            edit_tensors(folder, lambda tensors: tensors | MTP)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<|end|>")
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
        (folder / PROCESSOR_FILE).write_text('{"patch_size": 8}')
        return folder

    return save


def edit_tensors(folder, edit):
    file = folder / "model.safetensors"
    edited = {key: tensor.clone() for key, tensor in edit(load_file(file)).items()}
    file.unlink()
    save_file(edited, file, metadata={"format": "pt"})


def tensors_in(folder):
    return {key: tensor for file in folder.glob("model*.safetensors") for key, tensor in load_file(file).items()}


def multimodal(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model.eval()


def assert_is_whole(saved, source):
    """Assert that a folder has all that the source has beside its text model, and a text model that both read alike."""
    saved_tensors = tensors_in(saved)
    for key, tensor in tensors_in(source).items():
        if "language_model" not in key and key != "lm_head.weight":
            assert torch.equal(saved_tensors[key], tensor), key
        elif ".experts." not in key:  # which are saved stacked
            assert saved_tensors[key].shape == tensor.shape
    saved_config, config = (json.loads((folder / "config.json").read_text()) for folder in (saved, source))
    for name in ("model_type", "architectures", "vision_config"):
        assert saved_config[name] == config[name]
    assert (saved / PROCESSOR_FILE).read_text() == (source / PROCESSOR_FILE).read_text()
    assert error(load_model(saved, device="cpu")(IDS).logits, multimodal(saved)(IDS).logits) < 1e-4


def test_every_wrapper_is_tested():
    assert WRAPPED.keys() == all_wrappers().keys()


@each_wrapper
def test_it_loads_and_is_saved_whole(wrapped, wrapper, tmp_path):
    expected = multimodal(wrapped(wrapper))(IDS).logits
    model = load_model(wrapped(wrapper), device="cpu")
    assert error(model(IDS).logits, expected) < 1e-4
    model.save_pretrained(tmp_path / "whole", max_shard_size="100KB")
    assert_is_whole(tmp_path / "whole", wrapped(wrapper))
    saved, source = multimodal(tmp_path / "whole"), multimodal(wrapped(wrapper))
    torch.testing.assert_close(saved.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert error(saved(IDS).logits, expected) < 1e-5  # its bits depend on where in their files the weights lie

    model.save_pretrained(tmp_path / "text", text_only=True)
    assert all(
        key.startswith(("model.layers", "model.embed", "model.norm", "lm_")) for key in tensors_in(tmp_path / "text")
    )
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    text_model = AutoModelForCausalLM.from_pretrained(tmp_path / "text", **options)
    assert error(text_model(IDS).logits, expected) < 1e-5
    assert text_model.config.architectures == [type(text_model).__name__]


def test_the_names_that_gemma_has_in_memory_load_and_stay(wrapped, tmp_path):
    source = shutil.copytree(wrapped("gemma3"), tmp_path / "source")
    state = multimodal(source).state_dict()
    edit_tensors(source, lambda _: {key: tensor for key, tensor in state.items() if key != "lm_head.weight"})
    load_model(source, device="cpu").save_pretrained(tmp_path / "saved")
    assert_is_whole(tmp_path / "saved", source)


@pytest.mark.parametrize(
    "renamings",
    [
        {"model.language_model.": "model." + 3 * "language_model.", "model.visual.": "model.language_model.visual."},
        {"model.language_model.layers.0.": "model.layers.0."},
    ],
    ids=["transformers_5_5", "partly_unwrapped"],
)
def test_names_that_other_tools_got_wrong_load_and_are_saved_right(wrapped, renamings, tmp_path):
    def rename(key):
        return next((key.replace(right, wrong) for right, wrong in renamings.items() if key.startswith(right)), key)

    source = shutil.copytree(wrapped(), tmp_path / "source")
    edit_tensors(source, lambda tensors: {rename(key): tensor for key, tensor in tensors.items()})
    assert tensors_in(source).keys() != tensors_in(wrapped()).keys()
    load_model(source, device="cpu").save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tensors_in(tmp_path / "saved"), tensors_in(wrapped()), rtol=0, atol=0)


def test_overrides_may_stand_under_text_config_as_in_model_cards(wrapped):
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}
    logits = [load_model(wrapped(), device="cpu", **each)(IDS).logits for each in ({}, yarn, {"text_config": yarn})]
    assert not torch.equal(logits[0], logits[1])
    assert torch.equal(logits[1], logits[2])
    with pytest.raises(ValueError, match="rope_parameters is overridden twice"):
        load_model(wrapped(), text_config=yarn, **yarn)


def test_a_text_checkpoint_that_transformers_made_of_a_multimodal_one(wrapped, tmp_path):
    reference = AutoModelForCausalLM.from_pretrained(wrapped())
    reference.save_pretrained(tmp_path)  # with the text model's config, and the wrapper's names
    assert error(load_model(tmp_path, device="cpu")(IDS).logits, reference(IDS).logits) < 1e-4


def test_unused_tensors_of_a_text_model_are_kept(copy, tmp_path):
    source = copy("qwen3_next", **ROWS["qwen3_next"].tiny)
    edit_tensors(source, lambda tensors: tensors | MTP)
    load_model(source, device="cpu").save_pretrained(tmp_path / "saved")
    assert all(torch.equal(tensors_in(tmp_path / "saved")[key], tensor) for key, tensor in MTP.items())


def test_saving_twice_over_the_source(wrapped, tmp_path):
    source = shutil.copytree(wrapped(), tmp_path / "source")
    model = load_model(source, device="cpu")
    for size in ("100KB", "1GB"):
        model.save_pretrained(source, max_shard_size=size)
    assert_is_whole(source, wrapped())


def test_an_overridden_end_token_is_saved_in_the_wrapper_too(wrapped, tmp_path):
    source = shutil.copytree(wrapped("gemma3"), tmp_path / "source")
    edit_json(source / "config.json", eos_token_id=[2, 5])
    load_model(source, device="cpu", eos_token_id=7).save_pretrained(tmp_path / "saved")
    assert load_model(tmp_path / "saved", device="cpu").config.eos_token_id == 7


def test_the_text_model_alone_replaces_a_whole_one_with_its_processor(wrapped, tmp_path):
    model = load_model(wrapped(), device="cpu")
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, text_only=True)
    assert not (tmp_path / PROCESSOR_FILE).exists()
    with pytest.raises(ValueError, match=r"state_dict has no model\.embed_tokens\.weight"):
        model.save_pretrained(tmp_path, state_dict=tensors_in(wrapped()))


def test_a_source_that_is_gone_loses_nothing_in_silence(wrapped, tmp_path):
    model = load_model(shutil.copytree(wrapped(), tmp_path / "source"), device="cpu")
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(FileNotFoundError, match=r"such as model\.visual.*text_only=True"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    model.save_pretrained(tmp_path / "saved", text_only=True)


def test_what_is_wrong_with_a_wrapper_is_named(wrapped, tmp_path):
    source = shutil.copytree(wrapped(), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors | {"model.audio_tower.weight": torch.ones(2)})
    with pytest.raises(ValueError, match=r"unexpected: model\.audio_tower\.weight"):
        load_model(source)
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match="quantization_config"):
        load_model(source)
    edit_json(source / "config.json", "text_config")
    with pytest.raises(ValueError, match="must have a text_config"):
        load_model(source)


def test_hyper_connections_keep_transformers_from_loading_it(wrapped, tmp_path):
    model = load_model(wrapped(), device="cpu", hc_streams=2)
    model.save_pretrained(tmp_path)
    assert torch.equal(load_model(tmp_path, device="cpu")(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="qwen3_5_mhc"):
        AutoConfig.from_pretrained(tmp_path)


def test_the_wrappers_end_tokens_and_the_processors_template(wrapped, tmp_path):
    source = shutil.copytree(wrapped("gemma3"), tmp_path / "source")
    (source / "generation_config.json").unlink()
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (output,) = LLM(source, device="cpu", max_model_len=64).chat(CHAT[:1], greedy(1), use_tqdm=False)
    assert output.prompt == "<|turn|>user:Hi<|end|><|turn|>assistant:"

    edit_json(source / "config.json", eos_token_id=[EOS, *output.outputs[0].token_ids])
    load_model(source, device="cpu").save_pretrained(tmp_path / "saved", text_only=True)
    for folder in (source, tmp_path / "saved"):
        llm = LLM(folder, device="cpu", max_model_len=64)
        (output,) = llm.chat(CHAT[:1], greedy(4, ignore_eos=False), use_tqdm=False)
        assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (1, "stop")
    with pytest.raises(ValueError, match="takes no images"):
        llm.chat([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


@each_wrapper
def test_adapters_go_both_ways(wrapped, wrapper, tmp_path):
    config = LoraConfig(r=2, target_modules=r".*language_model.*\.(q_proj|in_proj_z)", rank_pattern={"q_proj": 3})
    theirs = randomise(get_peft_model(multimodal(wrapped(wrapper)), config))
    theirs.save_pretrained(tmp_path / "theirs")
    model = lora.load(load_model(wrapped(wrapper), device="cpu"), tmp_path / "theirs")
    assert error(model(IDS).logits, theirs(IDS).logits) < 1e-4

    model = randomise(lora.add(load_model(wrapped(wrapper), device="cpu"), rank=2))
    lora.save(model, tmp_path / "ours")
    loaded = PeftModel.from_pretrained(multimodal(wrapped(wrapper)), tmp_path / "ours")
    assert error(loaded(IDS).logits, model(IDS).logits) < 1e-4
    lora.merge_and_save(tmp_path / "ours", tmp_path / "merged")
    assert_is_whole(tmp_path / "merged", wrapped(wrapper))
    assert error(multimodal(tmp_path / "merged")(IDS).logits, model(IDS).logits) < 1e-4


def test_an_adapter_on_quantised_weights_merges_into_the_whole_model(wrapped, tmp_path):
    model = randomise(lora.add(load_model(wrapped(), device="cpu", quantization="nf4"), rank=2))
    lora.save(model, tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged")
    assert_is_whole(tmp_path / "merged", wrapped())
    assert error(multimodal(tmp_path / "merged")(IDS).logits, model(IDS).logits) < 1e-4


def test_an_adapter_for_the_text_class(wrapped, tmp_path):
    model = randomise(lora.add(load_model(wrapped(), device="cpu"), rank=2))
    lora.save(model, tmp_path, text_only=True)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(wrapped()), tmp_path)
    llm = LLM(wrapped(), device="cpu", max_model_len=64)
    assert_matches(llm.generate(IDS.tolist(), everything(2), use_tqdm=False, lora=tmp_path), loaded)


def test_an_adapter_of_the_vision_tower_is_refused_once_it_is_trained(wrapped, tmp_path, caplog):
    theirs = get_peft_model(multimodal(wrapped("gemma3")), LoraConfig(r=2, target_modules=["q_proj"]))
    randomise(theirs.get_submodule("base_model.model.model.language_model"))
    theirs.save_pretrained(tmp_path)
    assert (
        error(lora.load(load_model(wrapped("gemma3"), device="cpu"), tmp_path)(IDS).logits, theirs(IDS).logits) < 1e-4
    )
    assert "untrained factors for a vision tower" in caplog.text
    randomise(theirs).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"adapts model\.vision_tower.*text model alone"):
        lora.load(load_model(wrapped("gemma3"), device="cpu"), tmp_path)


@pytest.mark.parametrize("wrapper", ["qwen3_5", "gemma3"])
def test_a_saved_file_is_restored_as_transformers_trainer_does_it(wrapped, wrapper, tmp_path):
    trained = perturb(load_model(wrapped(wrapper), device="cpu"))
    trained.save_pretrained(tmp_path)
    model = load_model(wrapped(wrapper), device="cpu")
    Trainer(model, TrainingArguments(tmp_path / "run", use_cpu=True, report_to="none"))
    assert not model.load_state_dict(tensors_in(tmp_path), strict=False).unexpected_keys
    assert torch.equal(model(IDS).logits, trained(IDS).logits)


def test_update_weights_takes_the_multimodal_names(wrapped):
    reference = multimodal(wrapped())
    llm = LLM(wrapped(), device="cpu", max_model_len=64, load_format="dummy")
    llm.update_weights(reference.named_parameters())
    assert_matches(run(llm, IDS.tolist(), everything(2)), reference)
    with pytest.raises(ValueError, match="runs none of the new weights"):
        llm.update_weights(MTP)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_and_its_export_are_whole(wrapped, tmp_path, lora_rank):
    base = shutil.copytree(wrapped(), tmp_path / "base")
    options = {"seq_len": 64, "batch_size": 1, "device": "cpu", "dtype": "bfloat16", "quiet": True, "lr": 1e-2}
    train(base, [{"messages": CHAT}], tmp_path / "run", 2, lora_rank=lora_rank, **options)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="no longer at"):
        export(tmp_path / "run", tmp_path / "exported")
    export(tmp_path / "run", tmp_path / "exported", model=moved)
    for result in (tmp_path / "run", tmp_path / "exported"):
        if lora_rank:
            assert all(".language_model." in key for key in load_file(result / "adapter_model.safetensors"))
            continue
        assert_is_whole(result, moved)
        assert tensors_in(result)["model.language_model.layers.0.linear_attn.A_log"].dtype == torch.float32
        assert error(multimodal(result)(IDS).logits, multimodal(moved)(IDS).logits) > 0.01
    if not lora_rank:
        export(tmp_path / "run", tmp_path / "text", text_only=True)
        assert AutoConfig.from_pretrained(tmp_path / "text").model_type == "qwen3_5_text"


@pytest.mark.parametrize("wrapper", ["qwen3_5", "mistral3"])
def test_align(wrapped, wrapper):
    where = {"dtype": "float32", "device": "cpu", "backend": "torch", "overrides": {"rope_theta": 50.0}}
    align_checkpoint(str(wrapped(wrapper)), "Hello, world", None, 1, False, **where).raise_if_failed()
    report = parity.align(load_model(wrapped(wrapper), device="cpu"), multimodal(wrapped(wrapper)), IDS)
    report.raise_if_failed()
    assert "model.layers.1.mlp" in {row.name for row in report.rows}
