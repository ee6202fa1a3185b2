"""`twinpass merge` against PEFT's merge, and the tokenizer and end tokens that an adapter carries."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.support.adapters import ATTENTION, peft_model, randomise, save_adapter
from tests.support.checkpoints import EOS, TEMPLATE, edit_json
from tests.support.files import contents, file_size_limit
from tests.support.oracle import reference_model
from tests.support.rule import error
from tests.support.rwkv_models import save_random
from twinpass import LLM, SamplingParams, load_model, lora

PROMPT = torch.arange(5, 12)[None]
DENSE = {"target_modules": ATTENTION, "target_parameters": None}


def generated(model, **options):
    return model.generate(input_ids=PROMPT, max_new_tokens=8, do_sample=False, **options)[0, PROMPT.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("family", "config", "adapter_config"),
    [("llama", {"tie_word_embeddings": True}, DENSE | {"use_rslora": True}), ("qwen3_moe", {}, {})],
)
def test_the_weights_are_those_of_pefts_merge(twinpass, tiny, tmp_path, family, config, adapter_config):
    theirs = peft_model(tiny(family, **config), **adapter_config)
    theirs.save_pretrained(tmp_path / "adapter")
    code, stdout, stderr = twinpass("merge", tmp_path / "adapter", "--out", tmp_path / "out")
    assert (code, stdout) == (0, "")
    assert stderr.endswith(f"saved the model in {tmp_path / 'out'} as float32\n")
    ours = reference_model(tmp_path / "out").state_dict()
    torch.testing.assert_close(ours, theirs.merge_and_unload().state_dict(), rtol=0, atol=1e-6)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("stored", "flag", "saved"),
    [
        (torch.bfloat16, "auto", torch.bfloat16),
        (torch.bfloat16, "float32", torch.float32),
        (torch.bfloat16, "float16", torch.float16),
        (torch.float32, "bfloat16", torch.bfloat16),
    ],
)
def test_each_weight_is_rounded_once_to_the_dtype_of_the_base_or_the_flag(
    twinpass, tiny, tmp_path, stored, flag, saved
):
    base = tmp_path / "base"
    reference_model(tiny(tie_word_embeddings=True), stored).save_pretrained(base)
    edit_json(base / "config.json", dtype="float64")  # the tensors decide
    adapter = save_adapter(base, tmp_path / "adapter")
    assert twinpass("merge", adapter, "--out", tmp_path / "out", "--dtype", flag)[0] == 0
    exact = PeftModel.from_pretrained(reference_model(base), adapter).merge_and_unload().state_dict()
    ours = load_file(tmp_path / "out/model.safetensors")
    assert ours.keys() == exact.keys() - {"lm_head.weight"}
    assert {weight.dtype for weight in ours.values()} == {saved}
    torch.testing.assert_close(ours, {name: exact[name].to(saved) for name in ours})
    if saved != torch.float32:  # rounding twice would move about one in four
        assert max((weight != exact[name].to(saved)).float().mean() for name, weight in ours.items()) < 0.01
    assert reference_model(tmp_path / "out", "auto").dtype == saved


def test_an_rwkv_pth_as_the_base(tmp_path):
    for name in ("model.pth", "other.pth"):
        load_model(save_random(tmp_path / "fla", group_norm_eps=64e-5), device="cpu").save_pth(tmp_path / name)
    model = randomise(lora.add(load_model(tmp_path / "model.pth", device="cpu")))
    lora.save(model, tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "out")
    assert error(load_model(tmp_path / "out", device="cpu")(PROMPT).logits, model(PROMPT).logits) < 1e-4


def test_every_loader_stops_at_the_adapters_end_token(twinpass, tiny, tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    save_adapter(tiny(), adapter)
    endless = generated(AutoPeftModelForCausalLM.from_pretrained(adapter))
    end_id = endless[2]
    answer = endless[: endless.index(end_id) + 1]
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.chat_template = "the adapter's"
    model = lora.load(load_model(tiny(), device="cpu"), adapter)
    lora.save(model, adapter, tokenizer=tokenizer, eos_token_ids=[end_id])
    assert twinpass("merge", adapter, "--out", out)[0] == 0
    lora.merge(lora.load(load_model(tiny(), device="cpu"), adapter)).save_pretrained(tmp_path / "by hand")

    assert len(answer) < len(endless)
    generation_config = GenerationConfig.from_pretrained(adapter)
    with_peft = AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert generated(with_peft, generation_config=generation_config) == answer
    assert generated(AutoModelForCausalLM.from_pretrained(adapter), generation_config=generation_config) == answer
    for folder in (adapter, out, tmp_path / "by hand"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == "the adapter's"
    for folder in (out, tmp_path / "by hand"):
        assert generated(AutoModelForCausalLM.from_pretrained(folder)) == answer, folder
    params = SamplingParams(temperature=0, max_tokens=8)
    assert LLM(out, device="cpu").generate(PROMPT[0].tolist(), params)[0].outputs[0].token_ids == answer


def test_the_end_token_of_a_tokenizer_saved_with_pefts_adapter(twinpass, tiny, tmp_path):
    peft_model(tiny(), **DENSE).save_pretrained(tmp_path / "adapter")
    AutoTokenizer.from_pretrained(tiny(), eos_token="<|turn|>").save_pretrained(tmp_path / "adapter")
    assert twinpass("merge", tmp_path / "adapter", "--out", tmp_path / "out")[0] == 0
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [EOS, EOS + 1]


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_tokenizer_in_the_destination_does_not_take_the_adapters_place(twinpass, tiny, tmp_path, flags):
    adapter = save_adapter(tiny(), tmp_path / "adapter")
    AutoTokenizer.from_pretrained(tiny(), chat_template="another model's").save_pretrained(tmp_path / "out")
    before = contents(tmp_path)
    code, _, stderr = twinpass("merge", adapter, "--out", tmp_path / "out", *flags)
    assert (code, contents(tmp_path)) == (2, before)
    assert "holds a tokenizer" in stderr


def test_mistakes_end_in_one_line_and_change_nothing(twinpass, tiny, copy, tmp_path):
    base = copy()
    adapter = save_adapter(base, tmp_path / "adapter")
    base = shutil.move(base, tmp_path / "moved")
    out = tmp_path / "out"
    other = shutil.copytree(base, tmp_path / "other")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text("{}")
    before = contents(tmp_path)

    def refusal(*arguments):
        code, _, stderr = twinpass("merge", *arguments)
        assert (code, stderr.count("\n"), contents(tmp_path)) == (2, 1, before)
        return stderr

    assert "name the base with --model" in refusal(adapter, "--out", out)
    assert "does not fit this model" in refusal(adapter, "--out", out, "--model", tiny(hidden_size=96))
    assert "holds an adapter" in refusal(adapter, "--out", adapter, "--model", base, "--overwrite")
    assert "pass --overwrite" in refusal(adapter, "--out", other, "--model", base)
    assert "is the base model" in refusal(adapter, "--out", base, "--model", base, "--overwrite")
    assert "holds a training run" in refusal(adapter, "--out", tmp_path / "run", "--model", base, "--overwrite")
    assert "dtype must be" in refusal(adapter, "--out", out, "--model", base, "--dtype", "int8")
    assert "has no adapter_config.json" in refusal(base, "--out", out)
    with file_size_limit(100_000):
        assert f"could not save {out}" in refusal(adapter, "--out", out, "--model", base)

    expected = lora.load(load_model(base, device="cpu"), adapter)(PROMPT).logits
    assert twinpass("merge", adapter, "--out", other, "--model", base, "--overwrite")[0] == 0
    assert error(load_model(other, device="cpu")(PROMPT).logits, expected) < 1e-5
