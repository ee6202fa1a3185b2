import pytest
import torch

from tests.support.oracle import assert_idle, greedy, ids, random_prompts, run
from tests.support.rule import default_backends
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, SamplingParams, load_model

SMALL = {"block_size": 4, "num_kv_blocks": 64, "max_num_seqs": 2}
PROMPTS = random_prompts(21, 9)


def changed(folder, target):
    model = load_model(folder, device="cpu")
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(target)
    return model


@default_backends
def test_new_weights_keep_the_graphs_and_drop_the_prefixes(tiny, tmp_path, device, recwarn):
    folder = tiny(tie_word_embeddings=True)
    llm, model = LLM(folder, "float32", device, **SMALL), changed(folder, tmp_path)
    before, graphs = ids(run(llm, PROMPTS, greedy())), llm.engine.runner.graphs
    llm.update_weights(model.state_dict())
    outputs = run(llm, PROMPTS, greedy())
    assert ids(outputs) == ids(run(LLM(tmp_path, "float32", device, **SMALL), PROMPTS, greedy())) != before
    assert not outputs[0].num_cached_tokens
    assert llm.engine.runner.graphs is graphs
    assert not [warning for warning in recwarn if "graphs" in str(warning.message)]


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_running_request_continues_on_the_new_weights_alone(tiny, tmp_path, recurrent):
    folder = save_random(tmp_path / "old", **SPARSE) if recurrent else tiny()
    llm, model = LLM(folder, device="cpu", **SMALL), changed(folder, tmp_path / "new")
    llm.engine.overlap = True
    llm.engine.add(requests := llm._make_requests(PROMPTS[:1], [greedy(12)], None))
    for _ in range(4):
        llm.engine.step()
    llm.update_weights(model.named_parameters())
    so_far = list(requests[0].sequences[0].token_ids)
    while not requests[0].done:
        llm.engine.step()
    fresh = run(LLM(tmp_path / "new", device="cpu", **SMALL), [so_far], greedy(33 - len(so_far)))
    assert requests[0].sequences[0].token_ids == so_far + ids(fresh)[0]
    assert_idle(llm)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (("model.norms.weight", torch.ones(3)), "unexpected: model.norms.weight"),
        (("model.norm.weight", torch.ones(3)), r"model.norm.weight is \[3\]"),
        (("model.norm.weight", [1.0]), "plain floating tensor"),
        (("model.norm.weight", torch.ones(3, device="meta")), "with data"),
        (torch.ones(2), "names with tensors"),
        (None, "tied to another name"),
    ],
)
def test_a_bad_entry_changes_nothing(tiny, bad, message):
    llm = LLM(tiny(tie_word_embeddings=True), device="cpu", **SMALL)
    head, before = llm.model.lm_head.weight, llm.model.lm_head.weight.clone()
    bad = ("model.embed_tokens.weight", head + 1) if bad is None else bad
    with pytest.raises(ValueError, match=message):
        llm.update_weights(iter([("lm_head.weight", torch.zeros_like(head)), bad]))
    assert torch.equal(head, before)


@default_backends
@pytest.mark.parametrize("recurrent", [False, True])
def test_sleep_dirty_the_memory_and_wake(tiny, tmp_path, device, recurrent):
    folder = save_random(tmp_path / "old", **SPARSE) if recurrent else tiny()
    llm, params = LLM(folder, "float32", device, **SMALL), SamplingParams(seed=1, max_tokens=9, logprobs=0)
    before = run(llm, PROMPTS, params)
    held = torch.cuda.memory_allocated() - sum(w.nbytes for w in llm.model.parameters()) if device == "cuda" else 0
    for _ in range(2):
        llm.sleep()
    assert llm.model.device.type == "cpu"
    assert device == "cpu" or torch.cuda.memory_allocated() < held
    with pytest.raises(ValueError, match="wake_up"):
        run(llm, PROMPTS, params)
    [torch.full((1 << power,), torch.nan, device=device) for power in range(8, 24)]
    for _ in range(2):
        llm.wake_up()
    assert [output.outputs for output in run(llm, PROMPTS, params)] == [output.outputs for output in before]
    assert (llm.engine.runner.graphs is not None) == (device == "cuda")
    llm.sleep()
    llm.update_weights(changed(folder, tmp_path / "new").state_dict())
    llm.wake_up()
    assert ids(run(llm, PROMPTS, params)) == ids(
        run(LLM(tmp_path / "new", "float32", device, **SMALL), PROMPTS, params)
    )


def test_an_open_stream_prevents_sleep(tiny):
    llm = LLM(tiny(), device="cpu", **SMALL)
    stream = llm.stream("Hello", greedy(40))
    first = next(stream)
    with pytest.raises(ValueError, match="1 requests are running"):
        llm.sleep()
    assert first + "".join(stream) == run(llm, "Hello", greedy(40))[0].outputs[0].text
    llm.sleep()
    llm.close()


def test_only_our_own_factors_are_taken_for_an_adapter(tiny):
    llm = LLM(tiny(), device="cpu", num_kv_blocks=4)
    with pytest.raises(ValueError, match="with update_adapter"):
        llm.update_weights({"model.layers.0.mlp.up_proj.lora.A": torch.zeros(1)})
    with pytest.raises(ValueError, match="unexpected"):
        llm.update_weights({"model.layers.0.attn.w_lora.lora.0.weight": torch.zeros(1)})  # as RWKV's files name it
