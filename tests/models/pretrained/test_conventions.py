"""What a model takes and returns once a trainer has been made for it, against transformers."""

import copy
import subprocess
import sys
import tempfile

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import PreTrainedModel, Trainer, TrainingArguments

from tests.support.adapters import loaded_by_peft, randomise
from tests.support.family_rows import ROWS
from tests.support.oracle import reference_model
from tests.support.rule import each_device, error
from twinpass import load_model, lora
from twinpass.models import CausalLM
from twinpass.models.causal_lm import CausalLMOutput

IDS = torch.arange(3, 21).view(2, 9)
RIGHT_PADDING = torch.tensor([[1] * 9, [1] * 5 + [0] * 4])


def taken(model):
    """Return the model once a trainer has been made for it."""
    with tempfile.TemporaryDirectory() as out:
        Trainer(model, TrainingArguments(out, use_cpu=True, report_to="none"))
    return model


@pytest.fixture
def model(tiny):
    return taken(load_model(tiny(), device="cpu"))


@pytest.mark.integration
def test_loading_imports_no_model_of_transformers(tiny):
    script = (
        "import sys, twinpass; twinpass.lora.add(twinpass.load_model(sys.argv[1], device='cpu'));"
        "assert not {'transformers.modeling_utils', 'peft'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tiny()], check=True)


def test_the_class_changes_only_when_it_is_asked_for_and_follows_the_adapter(tiny):
    model = load_model(tiny(), device="cpu")
    with pytest.raises(AttributeError, match=r"twinpass\.LLM"):
        model.generate(IDS)
    assert type(copy.deepcopy(model)) is CausalLM
    assert type(model(IDS)) is CausalLMOutput
    logits = model(IDS).logits
    assert isinstance(taken(model), PreTrainedModel)
    assert isinstance(lora.add(model), PeftModel)
    assert torch.equal(copy.deepcopy(model)(IDS).logits, logits)
    assert not isinstance(lora.merge(model), PeftModel)
    assert not any("lora" in name or "adapter" in name for name, _ in model.named_modules())
    with pytest.raises(AttributeError, match=r"twinpass\.rl\.grpo"):
        model.generate(IDS)


def test_a_subclass_keeps_its_methods(tiny):
    class Muted(CausalLM):
        def logits(self, hidden):
            return super().logits(hidden) * 0

    model = load_model(tiny(), device="cpu")
    model.__class__ = Muted
    assert isinstance(lora.add(taken(model)), Muted)
    assert not model(IDS, use_cache=False).logits.any()


@pytest.mark.integration
@pytest.mark.parametrize("row", [row for row in ROWS.values() if not row.overrides], ids=lambda row: row.model_type)
def test_trl_scales_and_caps_the_logits_as_each_family_does(tiny, row):
    """TRL applies the head itself, to the hidden states of `base_model`, and takes the rest from the config."""
    from trl.trainer.utils import add_fused_lm_head

    model = load_model(tiny(row.model_type, **row.tiny), device="cpu")
    labels = IDS.masked_fill(RIGHT_PADDING == 0, -100)
    expected = model(IDS, RIGHT_PADDING, labels).loss
    add_fused_lm_head(model)
    assert (
        error(model(input_ids=IDS, attention_mask=RIGHT_PADDING, labels=labels, fused_lm_head=True).loss, expected)
        < 1e-6
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"labels": IDS, "num_items_in_batch": torch.tensor(50)},
        {"labels": IDS, "shift_labels": IDS.flip(1)},
        {"labels": IDS, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1]] * 2), "use_cache": False},
        {"logits_to_keep": 2},
    ],
    ids=lambda arguments: "-".join(arguments),
)
@torch.no_grad()
def test_the_output_is_transformers(tiny, model, arguments):
    got = model(IDS, **arguments)
    torch.testing.assert_close(dict(got), dict(reference_model(tiny())(IDS, **{"use_cache": False} | arguments)))


def test_training_forms_logits_only_if_asked(model):
    assert model.train()(IDS, labels=IDS).logits is None
    assert torch.equal(model(IDS, labels=IDS, skip_logits=False).logits, model(IDS).logits)


def test_a_batch_without_labels_adds_nothing(model):
    loss = model(IDS, labels=torch.full_like(IDS, -100), num_items_in_batch=7).loss
    loss.backward()
    assert loss == 0
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_label_that_follows_padding_is_left_out_with_one_warning(model, caplog):
    mask = RIGHT_PADDING.flip(1)
    labels = IDS.masked_fill(mask == 0, -100)
    without_first = labels.masked_fill(mask.cumsum(1) == 1, -100)
    expected = model(IDS, mask, without_first).loss
    assert not caplog.records
    for _ in range(2):
        assert model(IDS, mask, labels).loss == expected
    assert caplog.text.count("left padding") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs_embeds": torch.zeros(2, 9, 48)}, "token ids alone"),
        ({"output_hidden_states": True}, "twinpass.LLM"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 18])}, "needs position_ids"),
        ({"pixel_values": torch.zeros(1)}, "no argument pixel_values"),
        ({"labels": IDS[:, 1:]}, "labels must have shape"),
        ({"labels": IDS + 1000}, "outside the vocabulary"),
    ],
)
def test_what_would_be_ignored_is_refused(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(IDS, **arguments)


def test_prompt_learning_is_refused(model):
    with pytest.raises(ValueError, match="use LoRA"):
        get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))(IDS)


def test_checkpointing_keeps_its_options_while_trainers_switch_it(tiny):
    model = load_model(tiny(), device="cpu")
    model.gradient_checkpointing_enable({"use_reentrant": False}, recompute_attention=True)
    assert taken(model).is_gradient_checkpointing
    model.activation_checkpointing_disable()
    assert not model.is_gradient_checkpointing
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert model.is_activation_checkpointing
    assert model.model.recompute_attention
    with pytest.raises(ValueError, match="every layer or none"):
        model.gradient_checkpointing_enable(every_n_layers=2)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_resized_model_is_saved(tiny, tmp_path, is_tied):
    model = load_model(tiny(tie_word_embeddings=is_tied), device="cpu")
    logits = model(IDS).logits
    assert model.resize_token_embeddings(262, pad_to_multiple_of=8).num_embeddings == model.vocab_size == 264
    model(IDS + 243, labels=IDS + 243).loss.backward()
    model.save_pretrained(tmp_path)
    resized = reference_model(tmp_path)(IDS).logits
    assert error(resized[..., :260], logits) < 1e-5
    assert error(resized[..., 263], logits.mean(-1)) < 1e-4


def test_a_checkpoint_in_another_layout_is_refused_and_not_skipped(tiny):
    model = taken(load_model(tiny("qwen3_moe"), device="cpu"))
    with pytest.raises(ValueError, match="give their folder to load_model"):
        model.load_state_dict(load_file(tiny("qwen3_moe") / "model.safetensors"), strict=False)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_is_restored_into_the_same_parameters(tiny, tmp_path, family):
    def adapted(rank):
        model = load_model(tiny(family, **ROWS[family].tiny), device="cpu")
        targets = ["q_proj", "gate_proj", "up_proj", "gate_up_proj"]
        return taken(lora.add(model, rank=rank, targets=targets, rank_pattern={"up_proj": 5}))

    trained = randomise(adapted(rank=2))
    trained.save_pretrained(tmp_path, selected_adapters=["default"], save_embedding_layers=False)
    model = adapted(rank=2)
    parameters = dict(model.named_parameters())
    model.load_adapter(tmp_path)
    torch.testing.assert_close(parameters, dict(trained.named_parameters()))
    with pytest.raises(ValueError, match="arguments of the run that saved it"):
        adapted(rank=3).load_adapter(tmp_path)


def test_what_a_save_would_lose_is_refused(tiny, model, tmp_path):
    get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="save the PeftModel"):
        model.save_pretrained(tmp_path)
    adapted = taken(lora.add(load_model(tiny(), device="cpu")))
    adapted.model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"model\.norm\.weight trains beside the adapter"):
        adapted.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already has an adapter"):
        get_peft_model(adapted, LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_all_linear_adapts_the_routers_only_where_it_does_in_transformers(tiny, tmp_path, family):
    model, oracle = (
        get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        for base in (load_model(tiny(family), device="cpu"), reference_model(tiny(family)))
    )
    assert model.state_dict().keys() == oracle.state_dict().keys()
    randomise(model).save_pretrained(tmp_path)
    assert error(model(IDS).logits, loaded_by_peft(tiny(family), tmp_path)(IDS).logits) < 1e-5


def test_peft_does_not_pass_over_quantised_experts(tiny):
    model = load_model(tiny("qwen3_moe", hidden_size=64, moe_intermediate_size=64), device="cpu", quantization="nf4")
    with pytest.raises(ValueError, match=r"call lora\.add"):
        get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"]))


@each_device
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["o_proj", "up_proj"]], ids="-".join)
def test_no_fused_path_skips_a_layer_of_pefts(tiny, device, targets):
    folder = tiny(num_attention_heads=2, num_key_value_heads=1, hidden_size=32, intermediate_size=64)
    gradients = []
    for base in (load_model(folder, "float32", device, "triton"), reference_model(folder).to(device)):
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=targets))
        factors = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        generator = torch.Generator().manual_seed(0)
        for name in sorted(factors):
            factors[name].data.copy_(0.1 * torch.randn(factors[name].shape, generator=generator))
        model(IDS[:1].to(device), labels=IDS[:1].to(device)).loss.backward()
        gradients.append(torch.cat([factors[name].grad.flatten() for name in sorted(factors)]))
    assert error(*gradients) < 1e-4
