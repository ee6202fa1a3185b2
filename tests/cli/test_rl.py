"""`twinpass rl`: its flags, its config file, its dry run and its errors."""

import inspect
from dataclasses import MISSING, fields

import pytest

import twinpass.rl as rl_package
from tests.support.rl_runs import SMALL, flags, repeatable_log, write_prompts
from twinpass import load_model
from twinpass.cli.rl import rl
from twinpass.rl import GRPOSettings
from twinpass.train import train


@pytest.fixture
def task(tiny, tmp_path):
    """The command with a model and prompts."""
    return ["rl", "--model", tiny(), "--data", write_prompts(tmp_path / "prompts.jsonl")]


def test_each_setting_has_a_flag_with_its_default():
    parameters = inspect.signature(rl).parameters
    for field in fields(GRPOSettings):
        if field.default is not MISSING and field.name not in ("accumulate", "lora_dropout", "objective"):
            assert parameters[field.name].default == field.default, field.name


def test_a_config_file_gives_the_settings_and_flags_override_it(twinpass, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(rl_package, "grpo", lambda **arguments: calls.append(GRPOSettings(**arguments)))
    (tmp_path / "rl.yaml").write_text(
        "model: m\ndata: d\nout: o\nsteps: 3\nreward: [exact_match, 'regex_match=a{1,2}']\nreward_weights: [1, 1e-2]\n"
        "scale_rewards: false\n"
        "tools: tools:add\nexact: true\nbeta: 4e-2\nchat_template_kwargs: {enable_thinking: false, effort: low}\n"
    )
    arguments = ["--config", tmp_path / "rl.yaml", "--no-exact", "--epochs=2", '--chat-template-kwargs=effort="high"']
    assert twinpass("rl", *arguments)[0] == 0
    (settings,) = calls
    assert (settings.reward, settings.reward_weights) == (["exact_match", "regex_match=a{1,2}"], [1, 0.01])
    assert (settings.tools, settings.exact, settings.beta) == (["tools:add"], False, 0.04)
    assert settings.scale_rewards == "none"
    assert (settings.steps, settings.epochs) == (None, 2)
    assert settings.chat_template_kwargs == {"enable_thinking": False, "effort": "high"}


def test_a_dry_run_shows_the_rendered_prompts_and_writes_nothing(twinpass, task, tmp_path):
    options = ["--column=user=prompt", "--column=answer=number", '--chat-template-kwargs=speaker="parrot"']
    code, out, _ = twinpass(*task, *options, "--reward=number_match", "--epochs=1", "--held-out=0", "--dry-run")
    assert code == 0
    assert "⟦<|turn|>user:Prompt 1.<|end|><|turn|>parrot:⟧\n  number = 1\n  answer = 1\n" in out
    assert "Rewards: number_match (weight 1).\nepochs=1 with batch_size=32 is 1 step." in out
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.jsonl"]
    out = twinpass(*task, *options, "--reward=number_match", "--system=Be brief.", "--dry-run")[1]
    assert "⟦<|turn|>system:Be brief.<|end|><|turn|>user:Prompt 1." in out
    assert "did you mean even_share" in twinpass(*task, "--reward=tests.support.rl_runs:evenshare", "--dry-run")[2]


def test_the_command_shows_progress_and_where_a_reward_failed(twinpass, task, tmp_path):
    (tmp_path / "failing.py").write_text(
        "def reward(prompts, trainer_state, **_):\n    return [1 / (1 - trainer_state.global_step)] * len(prompts)\n"
    )
    code, _, err = twinpass(
        *task, *flags(reward=f"{tmp_path}/failing.py:reward", out=tmp_path / "run", steps=2, **SMALL)
    )
    assert code == 2
    assert "reward 1.0000" in err
    assert 'failing.py", line 2, in reward' in err
    assert "ZeroDivisionError" in err.splitlines()[-1]
    assert len(repeatable_log(tmp_path / "run")) == 1
    assert twinpass("export", tmp_path / "run", "--out", tmp_path / "exported")[0] == 0


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("max_completion_length", "here it is called max_tokens"),
        ("num_train_epochs", "here it is called epochs"),
        ("save_steps", "here it is called save_every"),
        ("peft_config", "give lora_rank"),
        ("warmup_ratio", "give warmup, which counts steps"),
        ("num_generation", "did you mean num_generations?"),
    ],
)
def test_an_unknown_option_gets_the_same_advice_in_yaml_as_a_flag_and_in_python(twinpass, tmp_path, name, advice):
    (tmp_path / "rl.yaml").write_text(f"{name}: 1\n")
    assert advice in twinpass("rl", "--config", tmp_path / "rl.yaml")[2]
    assert advice.replace("_", "-") in twinpass("rl", *flags(**{name: 1}))[2]
    with pytest.raises(TypeError, match=f"no option '{name}'; {advice}"):
        rl_package.grpo("model", "data", "out", 1, **{name: 1})


@pytest.mark.parametrize("run", [rl_package.grpo, train])
def test_a_model_object_or_a_name_of_trls_is_refused_in_python(tiny, run):
    with pytest.raises(TypeError, match="model must be a path or a hub id, not a CausalLM"):
        run(load_model(tiny(), device="cpu"), "data", "out", 1)
    with pytest.raises(TypeError, match="'learning_rate'; here it is called lr"):
        run("model", "data", "out", 1, learning_rate=1e-5)
    with pytest.raises(TypeError, match="'lora_target'; did you mean lora_targets"):
        run("model", "data", "out", 1, lora_target="q_proj")
