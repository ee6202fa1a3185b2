"""Every family on a GPU, in bf16 at the widths of a published model, against transformers by the error rule.

The truth is transformers in fp32 on the same weights, and the budget is twice the error that it has in bf16.
"""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.adapters import randomise
from tests.support.checkpoints import perturb
from tests.support.family_rows import ROWS
from tests.support.oracle import greedy, random_prompts
from twinpass import LLM, load_model, lora
from twinpass.engine.execution import warm_up
from twinpass.parity.common.precision import without_optional_kernels
from twinpass.parity.kernels.error_rule import apply_error_rule

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
DTYPE = torch.bfloat16
VOCAB = 8192
SPECIAL_IDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
STEP_TOKENS = 256
LIMITS = {"max_model_len": 640, "max_num_seqs": 2, "max_num_batched_tokens": STEP_TOKENS, "num_kv_blocks": 40}
# The first prompt is cut into chunks, and is longer than any row's window. Both together nearly fill two steps.
PROMPTS = random_prompts(460, 45, vocab=VOCAB)
# The first answer runs past the end of a page and of a recurrence's chunk, beside the second and then alone.
NEW_TOKENS = (70, 30)
MAX_COMPARED = 2**18  # of the numbers in one gradient


class RealFamily:
    """A row's model in transformers, with random weights that stay on the GPU, and ours with copies of them."""

    def __init__(self, row, folder):
        config = AutoConfig.for_model(row.model_type, **row.real | SPECIAL_IDS | {"vocab_size": VOCAB})
        config.save_pretrained(folder)
        config.use_cache = False
        options = {"dtype": DTYPE, "attn_implementation": "eager", "experts_implementation": "eager"}
        with torch.device(DEVICE):
            self.reference = perturb(AutoModelForCausalLM.from_config(config, **options), gain=1).eval()
        self.folder = folder
        self.overrides = row.overrides

    def model(self, **options):
        model = load_model(self.folder, DTYPE, DEVICE, load_format="dummy", **self.overrides | options)
        model.load_state_dict(self.reference.state_dict())
        return model

    def engine(self, **options):
        llm = LLM(self.folder, DTYPE, DEVICE, load_format="dummy", config_overrides=self.overrides, **LIMITS | options)
        llm.update_weights(self.reference.state_dict())
        return llm

    def rule_failures(self, ours, compute):
        """Return those of our results that break the rule. `compute` gives the reference's, by the same names."""
        with without_optional_kernels(self.reference):
            plain = compute(self.reference)
            truth = compute(self.reference.float())
        assert ours.keys() == truth.keys()
        failures = {}
        for name in truth:
            results = (each[name].cpu().double() for each in (ours, plain, truth))
            measurement = apply_error_rule(*results, DTYPE)
            if measurement.reason:
                failures[name] = measurement
        return failures


@pytest.fixture(autouse=True)
def _compile_only_the_steps_that_run(monkeypatch):
    """Spare each engine the kernels of other sizes, which would take most of these tests' time."""

    def steps_to_compile(runner):
        return [warm_up.dummy_step(runner, tokens, min(tokens, 2)) for tokens in (STEP_TOKENS, 2, 1)]

    monkeypatch.setattr(warm_up, "_steps_to_compile", steps_to_compile)


@pytest.fixture(params=[name for name, row in ROWS.items() if row.real])
def family(request, tmp_path):
    return RealFamily(ROWS[request.param], tmp_path / "model")


def token_ids(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


def served_logprobs(output):
    return torch.tensor(output.prompt_token_logprobs[1:] + output.outputs[0].token_logprobs)


def positions_with_a_gap(model, output):
    """Return the first few positions at which the logprob of a pass with gradients has other bits than the engine's."""
    (trained,) = model.token_logprobs([token_ids(output)])
    assert trained.requires_grad
    return (trained.cpu() != served_logprobs(output)).nonzero()[:8, 0].tolist()


def run_reference(reference, sequence):
    """Return the logprob of each token after the first, and the hidden states after the final norm."""
    ids = torch.tensor([sequence], device=DEVICE)
    output = reference(ids[:, :-1], output_hidden_states=True)
    return output.logits[0].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0], output.hidden_states[-1][0]


def take_gradients(model):
    """Return and drop the gradients: a sample of each matrix's, and the rest as one, since few numbers scatter."""
    matrices, small = {}, []
    for name, weight in sorted(model.named_parameters()):
        flat = weight.grad.flatten()
        weight.grad = None
        if weight.ndim > 1 and len(weight) > 1:
            matrices[name] = flat[:: len(flat) // MAX_COMPARED | 1].float().cpu()
        else:
            small.append(flat.float().cpu())
    return matrices | {"vectors": torch.cat(small)}


def test_serving_and_training(family):
    with family.engine() as llm:
        params = [greedy(tokens, logprobs=0, prompt_logprobs=0, hidden_states=[-1]) for tokens in NEW_TOKENS]
        outputs = llm.generate(PROMPTS, params, use_tqdm=False)
        assert llm.engine.runner.graphs is not None
    del llm
    sequences = [token_ids(output) for output in outputs]
    model = family.model()
    trained = torch.cat(model.token_logprobs(sequences))
    trained.mean().backward()
    ours = take_gradients(model) | {
        "trained logprobs": trained.detach(),
        "served logprobs": torch.cat([served_logprobs(output) for output in outputs]),
        "hidden states": torch.cat([output.outputs[0].hidden_states[-1] for output in outputs]),
    }
    del model, trained

    def compute(reference):
        logprobs, hidden = map(torch.cat, zip(*(run_reference(reference, ids) for ids in sequences), strict=True))
        logprobs.mean().backward()
        results = dict.fromkeys(["trained logprobs", "served logprobs"], logprobs.detach())
        return take_gradients(reference) | results | {"hidden states": hidden.detach()}

    failures = family.rule_failures(ours, compute)
    assert not failures, str(failures)


def test_adapters_and_exact_mode(family, tmp_path):
    model = family.model(exact=True)
    with family.engine(exact=True) as llm:
        randomise(lora.add(model, rank=16, alpha=2))
        llm.update_adapter("tuned", model)
        params = [greedy(tokens, logprobs=0, prompt_logprobs=0) for tokens in NEW_TOKENS]
        adapted, plain = llm.generate(PROMPTS, params, use_tqdm=False, lora=["tuned", None])
        assert llm.engine.runner.lora_pool.graphs is not None
        gaps = {"without an adapter": positions_with_a_gap(llm.model, plain)}
    del llm
    gaps["with the adapter"] = positions_with_a_gap(model, adapted)

    lora.save(model, tmp_path / "adapter")
    model.token_logprobs([token_ids(adapted)])[0].mean().backward()
    for factor in model.parameters():
        if factor.requires_grad:
            factor.data = factor.grad
    lora.save(model, tmp_path / "gradients")  # which gives them PEFT's names and layouts
    del model
    gradients = load_file(tmp_path / "gradients" / "adapter_model.safetensors")
    ours = {"logprobs": served_logprobs(adapted), "gradients": joined(gradients)}

    def compute(reference):
        logprobs, _ = run_reference(reference, token_ids(adapted))
        reference.zero_grad()
        logprobs.mean().backward()
        factors = {name.replace(".default", ""): factor for name, factor in reference.named_parameters()}
        return {"logprobs": logprobs.detach(), "gradients": joined({name: factors[name].grad for name in gradients})}

    family.reference = PeftModel.from_pretrained(family.reference, tmp_path / "adapter", is_trainable=True).eval()
    failures = family.rule_failures(ours, compute)
    failures |= {f"gap {case}": positions for case, positions in gaps.items() if positions}
    assert not failures, str(failures)


def joined(tensors):
    return torch.cat([tensors[name].flatten().cpu() for name in sorted(tensors)])
