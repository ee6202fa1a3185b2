"""What a release stored opens whole: models and adapters give the same logprobs, and runs the same losses."""

import json
import shutil

import pytest
import torch

from tests.release.record import ADAPTED, CONFIGS, TRAINED
from twinpass import LLM, SamplingParams, load_model, lora
from twinpass.train import train


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


def trained_logprobs(model, token_ids):
    with torch.no_grad():
        return model.token_logprobs(token_ids)[0].tolist()


def served_logprobs(folder, token_ids, adapter=None):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(folder, device="cpu", max_model_len=32) as llm:
        return llm.generate(token_ids, params, use_tqdm=False, lora=adapter)[0].prompt_token_logprobs[1:]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_opens(release, expected, name, tmp_path):
    folder, token_ids = release / "models" / name, expected["token_ids"]
    logprobs = pytest.approx(expected["models"][name], abs=1e-4)
    model = load_model(folder, device="cpu")
    assert trained_logprobs(model, token_ids) == logprobs
    assert served_logprobs(folder, token_ids) == logprobs
    model.save_pretrained(tmp_path)
    assert trained_logprobs(load_model(tmp_path, device="cpu"), token_ids) == logprobs


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_opens(release, expected, name):
    base, adapter, token_ids = release / "models" / name, release / "adapters" / name, expected["token_ids"]
    logprobs = pytest.approx(expected["adapters"][name], abs=1e-4)
    assert expected["models"][name] != logprobs
    assert trained_logprobs(lora.load(load_model(base, device="cpu"), adapter), token_ids) == logprobs
    assert served_logprobs(base, token_ids, adapter) == logprobs


@pytest.mark.parametrize("name", [*TRAINED, "lora"])
def test_a_run_resumes(release, expected, name, tmp_path):
    run = expected["runs"][name]
    out = shutil.copytree(release / "runs" / name, tmp_path / "run")
    records = train(release / run["model"], release / "prose.txt", out, run["steps"], resume=True, **run["options"])
    assert [record.loss for record in records] == pytest.approx(run["losses"], abs=1e-4)
