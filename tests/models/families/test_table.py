"""Every family against transformers, on tiny random checkpoints that it saved. A family is a row of `ROWS`."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.adapters import EXPERTS, loaded_by_peft, randomise
from tests.support.exactness import gap
from tests.support.family_rows import ROWS
from tests.support.interpreter import dot_in_order
from tests.support.oracle import assert_idle, assert_matches, everything, greedy, random_prompts, reference_model, run
from tests.support.rule import error
from twinpass import LLM, load_model, lora
from twinpass.models.families import FAMILIES
from twinpass.parity.checkpoints import align_checkpoint
from twinpass.train.data.packing import PackedRow
from twinpass.train.trainer import Trainer

IDS = torch.tensor(random_prompts(70, 70))  # longer than the rows' windows, and than a chunk of a recurrence
TOLERANCE = 1e-4
# What tensor parallelism names when it refuses a family.
UNDIVIDED = dict.fromkeys(["olmo2", "olmo3"], "QK norm") | dict.fromkeys(
    ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], "Gated DeltaNet"
)


class TinyFamily:
    """A row's checkpoint, and the ways to load it."""

    def __init__(self, row, folder):
        self.row = row
        self.folder = folder

    def reference(self, **options):
        """Load it with transformers. Only its eager attention has every option, such as a cap on the scores."""
        return reference_model(self.folder, attn_implementation="eager", **options)

    def model(self, *args, **options):
        return load_model(self.folder, *args, **{"device": "cpu"} | self.row.overrides | options)

    def engine(self, *args, **options):
        defaults = {"device": "cpu", "block_size": 8, "max_model_len": 96, "config_overrides": self.row.overrides}
        return LLM(self.folder, *args, skip_tokenizer_init=True, **defaults | options)

    def prompts(self, *lengths, seed=0):
        return random_prompts(*(max(length, self.row.min_length) for length in lengths), seed=seed)


@pytest.fixture(params=ROWS)
def family(request, tiny):
    row = ROWS[request.param]
    return TinyFamily(row, tiny(row.model_type, **row.tiny))


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_gradients(ours, theirs, tolerance=TOLERANCE):
    """Assert that two tables of gradients agree. One that is zero but for rounding is measured against the largest."""
    assert ours.keys() == theirs.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in theirs.values())
    for name, truth in theirs.items():
        assert (ours[name] - truth).norm() < tolerance * max(truth.norm(), floor), name


def test_every_family_that_transformers_has_is_in_the_table():
    assert {row.model_type for row in ROWS.values()} == {name for name in FAMILIES if FAMILIES[name].in_transformers}


def test_logits_and_gradients(family):
    model, reference = family.model(), family.reference()
    expected = reference(IDS, labels=IDS)
    expected.loss.backward()
    assert error(model(IDS).logits, expected.logits) < TOLERANCE
    for prepare in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
        prepare()
        model.zero_grad()
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        assert error(loss, expected.loss) < TOLERANCE
        assert_same_gradients(gradients(model), gradients(reference))


def test_the_engine_with_chunks_preemption_and_prefix_hits(family):
    reference = family.reference()
    llm = family.engine(num_kv_blocks=12, max_num_batched_tokens=13, max_num_seqs=4)
    outputs = run(llm, family.prompts(1, 37, 9, 30), everything(36))
    assert_matches(outputs, reference, TOLERANCE)
    assert llm.engine.scheduler.preemptions > 0
    assert_idle(llm)

    prompt, tail = family.prompts(41, 5, seed=1)
    first = run(llm, [prompt], greedy(4, logprobs=1))
    again = run(llm, [prompt + tail], greedy(4, logprobs=1, n=2))
    assert again[0].num_cached_tokens >= 32
    assert_matches(first + again, reference, TOLERANCE)


def test_saving_gives_transformers_the_same_model(family, tmp_path):
    family.model().save_pretrained(tmp_path)
    saved, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    reference = family.reference()
    torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=0, atol=0)
    expected = reference(IDS).logits
    assert error(saved(IDS).logits, expected) < 1e-5  # its bits depend on where in their files the weights lie
    assert error(load_model(tmp_path, device="cpu")(IDS).logits, expected) < TOLERANCE


def test_an_adapter_of_peft_trains_and_serves(family, tmp_path):
    reference = family.reference()
    has_experts = any(name.endswith(EXPERTS[0]) for name, _ in reference.named_parameters())
    linears = [name for name, module in reference.model.named_modules() if type(module) is torch.nn.Linear]
    parameters = EXPERTS if has_experts else None
    # Beside experts, PEFT takes the names of an MLP's modules for theirs.
    modules = [name for name in linears if not (has_experts and name.endswith(("gate_proj", "up_proj", "down_proj")))]
    config = LoraConfig(r=3, lora_alpha=5, target_modules=modules, target_parameters=parameters)
    adapted = randomise(get_peft_model(reference, config)).eval()
    adapted.save_pretrained(tmp_path)

    model = lora.load(family.model(), tmp_path)
    losses = [each(IDS, labels=IDS).loss for each in (model, adapted)]
    assert error(*losses) < TOLERANCE
    sum(losses).backward()
    norms = [sorted(float(gradient.norm()) for gradient in gradients(each).values()) for each in (model, adapted)]
    assert error(*norms) < TOLERANCE

    llm = family.engine(num_kv_blocks=24)
    outputs = llm.generate(family.prompts(20, 20), everything(3), use_tqdm=False, lora=[tmp_path, None])
    assert_matches(outputs[:1], adapted, TOLERANCE)
    assert_matches(outputs[1:], family.reference(), TOLERANCE)


def test_our_default_adapter_loads_in_peft_and_merges(family, tmp_path):
    model = randomise(lora.add(family.model(), rank=3, alpha=5))
    lora.save(model, tmp_path)
    logits = model(IDS).logits
    assert error(logits, family.model()(IDS).logits) > 0.01
    assert error(logits, loaded_by_peft(family.folder, tmp_path, attn_implementation="eager")(IDS).logits) < TOLERANCE
    assert error(lora.merge(model)(IDS).logits, logits) < TOLERANCE


def test_align_passes(family):
    options = {"text": "The quick brown fox jumps over the lazy dog.", "needle": None, "steps": 2, "backward": True}
    where = {"dtype": "float32", "device": "cpu", "backend": "torch", "overrides": family.row.overrides}
    align_checkpoint(str(family.folder), **options, **where).raise_if_failed()


def test_a_training_step_on_packed_sequences(family):
    sequences = family.prompts(40, 3, 21)
    token_ids = np.concatenate(sequences)
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
    row = PackedRow(token_ids, np.where(positions == 0, -100, token_ids), positions)
    trainer = Trainer(family.model(), clip=0)
    loss, _ = trainer.train_step([row], lr=1e-2)

    reference = family.reference()
    summed = sum(reference(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in map(as_batch, sequences))
    expected = summed / row.num_targets
    expected.backward()
    assert error(loss, expected) < TOLERANCE
    assert_same_gradients(
        {name: master.grad for name, master in trainer.optimiser.masters.items()}, gradients(reference)
    )
    assert trainer.train_step([row], lr=0)[0] < loss
    assert trainer.gather_state_dict().keys() == reference.state_dict().keys()


def as_batch(sequence):
    return torch.tensor([sequence])


def test_new_weights_start_as_in_transformers(family):
    ours = family.model(load_format="dummy").state_dict()
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(family.folder)).state_dict()
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        is_constant = weight.numel() > 1 and weight.min() == weight.max()
        if is_constant and name.endswith(("bias", "norm.weight")):
            assert torch.equal(ours[name], weight), name
        elif not is_constant:
            assert ours[name].isfinite().all(), name
            assert ours[name].std() > 0, name


def test_update_weights_takes_transformers_names(family):
    reference = family.reference()
    llm = family.engine(num_kv_blocks=24, load_format="dummy")
    llm.update_weights(reference.state_dict())
    assert_matches(run(llm, family.prompts(20), everything(2)), reference, TOLERANCE)


def test_offload_works_or_is_refused_by_name(family):
    options = {"enable_cpu_offload": True, "num_kv_blocks": 2, "max_num_batched_tokens": 16}
    if family.row.tiny.get("sliding_window"):
        with pytest.raises(ValueError, match="enable_cpu_offload cannot stream a sliding window"):
            family.engine(**options)
    else:
        assert_matches(run(family.engine(**options), family.prompts(45), everything(3)), family.reference(), TOLERANCE)


@pytest.mark.slow
def test_tensor_parallelism_works_or_is_refused_by_name(family, tmp_path):
    options = {"tensor_parallel_size": 3 if family.row.tiny.get("num_key_value_heads") == 1 else 2, "num_kv_blocks": 24}
    if cause := UNDIVIDED.get(family.row.model_type):
        with pytest.raises(ValueError, match=f"tensor_parallel_size.*{cause}"):
            family.engine(**options)
        return
    lora.save(randomise(lora.add(family.model(), rank=3)), tmp_path)
    with family.engine(**options) as llm:
        adapted, plain = llm.generate(family.prompts(30, 41), everything(9), use_tqdm=False, lora=[tmp_path, None])
    assert_matches([adapted], loaded_by_peft(family.folder, tmp_path, attn_implementation="eager"), TOLERANCE)
    assert_matches([plain], family.reference(), TOLERANCE)


@pytest.mark.slow
@pytest.mark.interpreter
def test_the_kernels_agree_with_transformers(family):
    reference = family.reference()
    llm = family.engine(backend="triton", num_kv_blocks=24, max_num_batched_tokens=16, max_num_seqs=2)
    assert_matches(run(llm, family.prompts(21, 3), [everything(3), everything(2)]), reference, TOLERANCE)

    ids = as_batch(family.prompts(21)[0])
    model = family.model(backend="triton")
    model(ids, labels=ids, position_ids=torch.arange(ids.shape[1])[None]).loss.backward()
    reference(ids, labels=ids).loss.backward()
    assert_same_gradients(gradients(model), gradients(reference))


@pytest.mark.slow
@pytest.mark.interpreter
def test_exact_mode_has_no_gap(family, monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)
    exact = {"backend": "triton", "exact": True}
    model = randomise(lora.add(family.model("float16", **exact), rank=3))
    llm = family.engine("float16", num_kv_blocks=24, max_num_batched_tokens=11, max_num_seqs=2, **exact)
    llm.update_adapter("tuned", model)
    params = greedy(3, logprobs=0, prompt_logprobs=0)
    adapted, plain = llm.generate(random_prompts(15, 3), params, use_tqdm=False, lora=["tuned", None])
    assert gap(model, [adapted], [1], 1) == 0
    assert gap(family.model("float16", **exact), [plain], [1], 1) == 0
