"""Several processes against one. Each engine takes seconds to start, so a test does much with it."""

import gc
import os
import signal
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.checkpoints import edit_json, in_layout
from tests.support.oracle import (
    assert_idle,
    assert_matches,
    everything,
    greedy,
    ids,
    random_prompts,
    reference_model,
    run,
)
from tests.support.rule import default_backends, error
from tests.support.rwkv_models import write_config
from twinpass import LLM, SamplingParams, load_model
from twinpass.engine.parallel import communicator, driver
from twinpass.engine.parallel.communicator import Communicator
from twinpass.engine.parallel.sharding import shard_model
from twinpass.engine.parallel.worker_pool import RankError
from twinpass.models.checkpoint import files as checkpoints
from twinpass.models.families import FAMILIES, Family
from twinpass.models.load import ModelLoader

SMALL = {"block_size": 8, "num_kv_blocks": 14, "max_num_seqs": 4, "max_num_batched_tokens": 32}
PROMPTS = random_prompts(50, 1, 17, 24, vocab=260)


def parallel(folder, size=2, device="cpu", **options):
    return LLM(folder, "float32", device, tensor_parallel_size=size, **SMALL | options)


@default_backends
def test_experts_adapters_new_weights_and_sleep(tiny, tmp_path, device, monkeypatch):
    monkeypatch.setattr(driver, "rank_devices", lambda first, size: [first] * size)  # so that one GPU will do
    folder = tiny("qwen3_moe", mlp_only_layers=[1], attention_bias=True, moe_intermediate_size=21)
    reference, adapter = reference_model(folder), save_adapter(folder, tmp_path, 0)
    sampled = SamplingParams(n=3, seed=1, top_k=20, repetition_penalty=1.2, max_tokens=20)
    with parallel(folder, device=device) as llm, parallel(folder, 1, device) as alone:
        assert_matches(run(llm, PROMPTS, everything()), reference)
        assert ids(run(llm, PROMPTS, sampled)) == ids(run(alone, PROMPTS, sampled))
        assert llm.engine.scheduler.preemptions
        adapted, plain = llm.generate(PROMPTS[2:], everything(), False, [adapter, None])
        assert_matches([adapted], loaded_by_peft(folder, adapter))
        assert_matches([plain], reference)
        llm.sleep()
        for weight in reference.parameters():
            weight.data *= 1 + 0.1 * torch.randn_like(weight)
        llm.update_weights(reference.named_parameters())
        llm.wake_up()
        assert_matches(run(llm, PROMPTS, everything()), reference)
        with pytest.raises(ValueError, match="no process holds the whole model"):
            _ = llm.model
        with pytest.raises(ValueError, match="only inside generate"):
            llm.engine.model(torch.tensor([[1]]))
        assert_idle(llm)
        process = llm.engine.workers.children[0].process
    assert process.poll() is not None


def test_uneven_heads_offload_an_interrupt_and_a_dead_rank(tiny):
    folder = tiny("llama", num_key_value_heads=3, mlp_bias=True, vocab_size=261, tie_word_embeddings=True)
    llm = parallel(folder, enable_cpu_offload=True, num_kv_blocks=2)
    victim, attention = llm.engine.workers.children[0].process, llm.engine.model.model.layers[1].self_attn
    interrupt = threading.main_thread().ident, signal.SIGINT
    with (
        attention.register_forward_pre_hook(lambda *_: signal.pthread_kill(*interrupt)),
        pytest.raises(KeyboardInterrupt),
    ):
        run(llm, PROMPTS, greedy())
    assert_matches(run(llm, PROMPTS, everything()), reference_model(folder))
    attention.register_forward_pre_hook(lambda *_: os.kill(victim.pid, signal.SIGKILL))
    for _ in range(2):
        with pytest.raises(RankError, match="rank 1 died with exit code -9"):
            run(llm, PROMPTS, greedy())
    llm.close()


def test_one_kv_head_random_weights_and_streams(copy, monkeypatch):
    """The family is also one that this program registers, which the other rank does not know."""
    folder, options = copy("qwen2", num_key_value_heads=1), {"load_format": "dummy"}
    edit_json(folder / "config.json", model_type="registered")
    monkeypatch.setitem(
        FAMILIES, "registered", Family(lambda *args: FAMILIES["qwen2"].block(*args), FAMILIES["qwen2"].defaults, ())
    )
    with pytest.raises(ValueError, match="other processes import the family's block"):
        parallel(folder, **options)
    monkeypatch.setitem(FAMILIES, "registered", FAMILIES["qwen2"])
    options["config_overrides"] = {"hc_streams": 2, "initializer_range": 0.2}
    llm = parallel(folder, **options)
    for two, one in zip(
        *(run(engine, PROMPTS, everything()) for engine in (llm, parallel(folder, 1, **options))), strict=True
    ):
        assert two.outputs[0].token_ids == one.outputs[0].token_ids
        assert error(two.outputs[0].hidden_states[-1], one.outputs[0].hidden_states[-1]) < 1e-5
    process = llm.engine.workers.children[0].process
    del llm
    gc.collect()
    assert process.wait(30) == -signal.SIGKILL


@pytest.mark.parametrize("layout", ["per expert", "stacked", "fused"])
def test_a_rank_reads_its_slice_alone(copy, layout, monkeypatch):
    folder, read = copy("qwen3_moe"), []
    whole = load_model(folder, device="cpu").state_dict()
    save_file(in_layout(whole, layout), folder / "model.safetensors")

    class Counted:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            method = getattr(self.inner, name)
            return lambda *args: self.count(method(*args)) if name in ("get_tensor", "get_slice") else method(*args)

        def __getitem__(self, index):
            return self.count(self.inner[index])

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def count(self, result):
            return read.append(result.numel()) or result if isinstance(result, torch.Tensor) else Counted(result)

    opened = checkpoints.safe_open
    monkeypatch.setattr(checkpoints, "safe_open", lambda *args: Counted(opened(*args)))
    loader = ModelLoader.read(folder, "float32", "cpu", "auto", False, "auto", {})
    part = loader.build(lambda model: shard_model(model, Communicator(1, [loader.device] * 2)))
    assert (
        sum(read) == sum(weight.numel() for weight in part.parameters()) < 0.52 * sum(map(torch.numel, whole.values()))
    )
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(part.get_parameter(name), torch.cat([whole[name][:, 10:20], whole[name][:, 30:]], 1))


def test_what_cannot_be_divided_is_refused(tiny, copy, tmp_path):
    with pytest.raises(ValueError, match="tensor_parallel_size=4 must be at most the model's 2 KV heads"):
        parallel(tiny(), 4)
    with pytest.raises(ValueError, match="no layer with another kind of state, such as RWKV"):
        parallel(write_config(tmp_path / "rwkv"), load_format="dummy")
    save_file({"model.norm.weight": torch.ones(48)}, (folder := copy()) / "model.safetensors")
    with pytest.raises(ValueError, match=r"missing: model\.embed_tokens"):
        parallel(folder)


@pytest.mark.gpu
def test_nccl_with_one_rank_and_too_few_gpus(tiny, tmp_path):
    with pytest.raises(ValueError, match="needs that many GPUs"):
        parallel(tiny(), 64, "cuda")
    group, x = Communicator(0, [torch.device("cuda", 0)]), torch.randn(3, 5, device="cuda")
    group.join(str(tmp_path / "ranks"))
    with group.connected():
        assert torch.equal(group.all_gather(group.all_reduce(group.broadcast(x.clone())))[0], x)
    group.leave()


def test_a_nccl_group_is_bound_to_its_gpu_and_spares_the_process(tmp_path, monkeypatch):
    class FakeGroup:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.error_handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")
            self.timeout = options._timeout

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", FakeGroup, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    group = communicator._new_nccl_group(None, 0, 2, torch.device("cuda", 4))
    assert group.bound_device_id == torch.device("cuda", 4)
    assert (group.error_handling, os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == ("2", "1")
    assert group.timeout > 10 * communicator.TIMEOUT  # so the driver's own limit comes first


def test_a_rank_that_hangs_is_an_error_of_the_call(tiny, monkeypatch):
    with parallel(tiny()) as llm:
        process = llm.engine.workers.children[0].process
        process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(driver, "TIMEOUT", timedelta(seconds=0.5))
        with pytest.raises(RankError, match=r"did not finish a step within 0\.5 s"):
            run(llm, PROMPTS, greedy())
        assert process.poll() == -signal.SIGKILL
