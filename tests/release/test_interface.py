"""A program written against a release keeps working."""

import json

import pytest
from transformers import AutoModelForCausalLM, MistralConfig

from tests.release import interface
from tests.support.server import serving
from twinpass import LLM, parity
from twinpass.models.families import FAMILIES, Family, llama

# Every parameter that the routes of release 215acac took, each with a value that asks for something.
SHARED_PARAMETERS = {
    **{"model": "tiny", "max_tokens": 3, "n": 2, "temperature": 0.8, "top_p": 0.9, "seed": 1, "stop": ["never"]},
    **{"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "top_k": 50, "min_p": 0.01},
    **{"ignore_eos": True, "stop_token_ids": [258], "hidden_states": [-1], "return_token_ids": True, "user": "me"},
}
COMPLETION_PARAMETERS = {"prompt": "Hi", "logprobs": 1, "echo": True}
CHAT_PARAMETERS = {
    **{"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}], "name": "me"}]},
    **{"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"speaker": "bot"}},
}
METRICS = (
    *("requests_total", "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds"),
    *("request_seconds", "choices_running", "choices_waiting", "kv_pages_held", "kv_pages", "preemptions"),
)


def test_names_and_arguments(release):
    released = json.loads((release / "interface.json").read_text())["names"]
    current = interface.python_names()
    assert not released.keys() - current.keys()
    breaks = {name: list(interface.find_breaks(parameters, current[name])) for name, parameters in released.items()}
    assert not {name: faults for name, faults in breaks.items() if faults}


def test_flags(release):
    released = json.loads((release / "interface.json").read_text())["flags"]
    assert not set(released) - set(interface.command_flags())


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda x, *, size=1: None, "size has moved"),
        (lambda x, count=1: None, "size is gone"),
        (lambda x, size=2: None, "size has another default"),
        (lambda x, size=1, *, mode: None, "mode is new and required"),
    ],
)
def test_a_break_is_seen(changed, fault):
    released = interface.describe_parameters(lambda x, size=1: None)
    assert list(interface.find_breaks(released, interface.describe_parameters(changed))) == [fault]


def test_routes(tiny):
    with serving(tiny("llama"), "--device", "cpu") as server:
        http = server.openai._client
        root = f"http://127.0.0.1:{server.port}"
        for route, parameters in (("completions", COMPLETION_PARAMETERS), ("chat/completions", CHAT_PARAMETERS)):
            body = SHARED_PARAMETERS | parameters
            answer = http.post(f"{root}/v1/{route}", json=body).raise_for_status().json()
            assert len(answer["choices"]) == 2
            assert answer["choices"][0].keys() >= {"index", "finish_reason", "logprobs", "token_ids", "hidden_states"}
            assert answer["usage"]["prompt_tokens_details"].keys() >= {"cached_tokens"}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            assert http.post(f"{root}/v1/{route}", json=body).text.endswith("data: [DONE]\n\n")
        assert http.get(f"{root}/v1/models").json()["data"][0]["max_model_len"] == 512
        assert http.get(f"{root}/v1/models/tiny").json()["id"] == "tiny"
        assert http.get(f"{root}/health").status_code == 200
        metrics = http.get(f"{root}/metrics").text
        assert [name for name in METRICS if f"# TYPE twinpass_{name} " not in metrics] == []


def test_the_recipe_for_a_family(tmp_path, monkeypatch):
    """As docs/extending.md gave it in release 215acac."""
    family = Family(llama, FAMILIES["llama"].defaults | {"sliding_window": 4096}, ())
    monkeypatch.setitem(FAMILIES, "mistral", family)
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    reference = AutoModelForCausalLM.from_config(MistralConfig(**sizes, sliding_window=None)).eval()
    reference.save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", max_model_len=64) as llm:
        assert parity.align(llm, reference, [[5, 6, 7, 8]]).passed
    with pytest.raises(ValueError, match="sliding window"):
        LLM(tmp_path, device="cpu", config_overrides={"sliding_window": 16})
