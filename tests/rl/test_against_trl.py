"""The advantages, the losses and the weights' gradients against those of TRL's `GRPOTrainer`, as it trains.

Both make two large steps of gradient descent on one batch. In the second, ratios are clipped and the KL is not zero.
"""

import math
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer

from tests.support.adapters import ATTENTION, save_adapter
from tests.support.episodes import (
    MAX_TOKENS,
    REWARD_WEIGHTS,
    REWARDS,
    TEMPERATURE,
    fixed_groups,
    flat,
    recording_update,
)
from tests.support.oracle import reference_model
from tests.support.rule import error
from twinpass import load_model, lora
from twinpass.rl.learning.advantages import group_advantages
from twinpass.rl.learning.losses import CISPO_MAX_RATIO, LossSettings

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]

LR = 0.02
GENERATIONS = len(REWARDS[0])
ADVANTAGE_SETTINGS = ("scale_rewards", "multi_objective_aggregation")
SEQUENCE = {"importance_sampling_level": "sequence"}
SETTINGS = [
    {},
    {"loss_type": "grpo"},
    {"loss_type": "dr_grpo", "scale_rewards": "none"},
    {"loss_type": "cispo"},
    {"loss_type": "cispo", "epsilon_high": 1.2, "beta": 0.1},
    {"loss_type": "cispo", "epsilon_high": 1.1, "importance_sampling_level": "sequence"},
    {"epsilon": 0.1, "epsilon_high": 0.28, "scale_rewards": "batch", "mask_truncated_completions": True},
    {"epsilon": 0.02, "delta": 1.03, "multi_objective_aggregation": "normalize_then_sum"},
    {"beta": 0.3},
    {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False, "mask_truncated_completions": True},
    {"loss_type": "grpo", **SEQUENCE},
    {"loss_type": "dr_grpo", "beta": 0.3, "mask_truncated_completions": True, **SEQUENCE},
    {"sampler_correction": "sequence_mask", "sampler_correction_max": 1.5, "beta": 0.1},
    {"sampler_correction": "sequence_truncate", "sampler_correction_max": 1.5},
    {"sampler_correction": "token_mask", "sampler_correction_max": 1.2, "loss_type": "cispo", **SEQUENCE},
    {"sampler_correction": "token_truncate", "sampler_correction_max": 1.2, "loss_type": "grpo"},
]


def reward_function(column):
    def reward(prompts, **_):
        rewards = (REWARDS[int(prompt)][index % GENERATIONS][column] for index, prompt in enumerate(prompts))
        return [None if math.isnan(value) else value for value in rewards]

    reward.__name__ = f"reward_{column}"
    return reward


def train_with_trl(model, folder, groups, out, settings):
    """Return the trainer after its two steps, and the gradients and the loss of each."""
    from trl import GRPOConfig, GRPOTrainer

    settings = dict(settings)
    correction = settings.pop("sampler_correction", None)
    config = GRPOConfig(
        output_dir=out,
        max_steps=2,
        num_iterations=2,
        num_generations=GENERATIONS,
        per_device_train_batch_size=GENERATIONS * len(groups),
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        reward_weights=REWARD_WEIGHTS,
        vllm_importance_sampling_mode=correction or "sequence_mask",
        vllm_importance_sampling_clip_max=settings.pop("sampler_correction_max", 3.0),
        router_aux_loss_coef=0.0,
        shuffle_dataset=False,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        **settings,
    )
    episodes = [episode for group in groups for episode in group.episodes]
    rollouts = {
        "prompt_ids": [group.prompt.token_ids for group in groups for _ in group.episodes],
        "completion_ids": [episode.token_ids for episode in episodes],
        "logprobs": [episode.logprobs for episode in episodes],
        "env_mask": [list(map(int, episode.is_sampled)) for episode in episodes],
    }
    losses = []

    class Trainer(GRPOTrainer):
        def compute_loss(self, *args, **options):
            self.use_vllm = correction is not None  # TRL corrects for the sampler only if that is vLLM.
            loss = super().compute_loss(*args, **options)
            self.use_vllm = False
            losses.append(loss.item())
            return loss

    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = []
    optimiser = torch.optim.SGD(weights.values(), lr=LR)
    optimiser.register_step_pre_hook(
        lambda *_: gradients.append({our_name(name): weight.grad.clone() for name, weight in weights.items()})
    )
    trainer = Trainer(
        model,
        reward_funcs=[reward_function(0), reward_function(1)],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [group.prompt.content for group in groups]}),
        processing_class=AutoTokenizer.from_pretrained(folder, pad_token="<|turn|>"),
        optimizers=(optimiser, None),
        rollout_func=lambda prompts, trainer: dict(rollouts),
    )
    trainer.train()
    return trainer, gradients, losses


def our_name(name):
    return name.removeprefix("base_model.model.").replace(".lora_", ".lora.").removesuffix(".default.weight")


def assert_trains_as_trl(model, trl_model, folder, out, settings, micro_batch_tokens):
    groups = fixed_groups(model, sampler_noise=0.2 if "sampler_correction" in settings else 0)
    trainer, expected_gradients, expected_losses = train_with_trl(trl_model, folder, groups, out, settings)

    advantage_settings = {name: settings[name] for name in ADVANTAGE_SETTINGS if name in settings}
    advantages = group_advantages(REWARDS, REWARD_WEIGHTS, **advantage_settings)
    assert advantages.flatten().tolist() == pytest.approx(list(trainer._logs["advantages"]), abs=1e-6)

    update, gradients = recording_update(model, micro_batch_tokens, num_iterations=2, **settings)
    metrics = update.update(groups, advantages, LR)
    assert metrics.loss == pytest.approx(fmean(expected_losses), rel=1e-4, abs=1e-6)
    for ours, expected in zip(gradients, expected_gradients, strict=True):
        assert ours.keys() == expected.keys()
        assert error(flat(ours), flat(expected)) < 1e-4

    logs = trainer.state.log_history[:2]
    clipped_share = fmean(log.get("clip_ratio/region_mean", log.get("cispo_clip_ratio")) for log in logs)
    # With this aggregation TRL's advantages of 0 have a rounding error, by which it counts their tokens as clipped.
    if settings.get("multi_objective_aggregation") != "normalize_then_sum":
        assert metrics.clipped_share == pytest.approx(clipped_share, rel=1e-3)
    if settings.get("beta"):
        assert metrics.kl == pytest.approx(fmean(log["kl"] for log in logs), rel=1e-3)
        assert metrics.entropy == pytest.approx(fmean(log["entropy"] for log in logs), rel=1e-4)
    return metrics


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(map(str, settings.values())) or "default")
def test_each_loss_and_its_gradient(tiny, tmp_path, settings):
    model = load_model(tiny(), device="cpu")
    micro_batch_tokens = [1, 30, None][SETTINGS.index(settings) % 3]
    metrics = assert_trains_as_trl(model, reference_model(tiny()), tiny(), tmp_path, settings, micro_batch_tokens)
    assert metrics.clipped_share > 0 or LossSettings(**settings).max_ratio == CISPO_MAX_RATIO


def test_an_moe_has_no_load_balancing_loss(tiny, tmp_path):
    folder = tiny("qwen3_moe", output_router_logits=True)
    assert_trains_as_trl(load_model(folder, device="cpu"), reference_model(folder), folder, tmp_path, {}, None)


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "trained"])
def test_the_reference_of_an_adapter(tiny, tmp_path, is_new):
    adapter = tmp_path / "adapter"
    if is_new:
        lora.save(lora.add(load_model(tiny(), device="cpu"), rank=3, targets=ATTENTION), adapter)
    else:
        save_adapter(tiny(), adapter, targets=ATTENTION)
    model = lora.load(load_model(tiny(), device="cpu"), adapter)
    trl_model = PeftModel.from_pretrained(reference_model(tiny()), adapter, is_trainable=True)
    metrics = assert_trains_as_trl(model, trl_model, tiny(), tmp_path / "out", {"beta": 1.0}, None)
    assert metrics.kl > 1e-4
