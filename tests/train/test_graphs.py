"""Training steps that are padded to fixed shapes and replayed. On the CPU a stand-in takes the place of CUDA graphs."""

import logging
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM

from tests.support.family_rows import ROWS
from tests.support.rule import error
from twinpass import load_model, lora
from twinpass.ops.runtime import capture, launch
from twinpass.train import CONFIGS, graphs, train
from twinpass.train import trainer as trainer_module
from twinpass.train.data.packing import PackedRow
from twinpass.train.trainer import Trainer

BATCH_SHAPE = (3, 32)
LR = 1e-2
MODELS = {
    "dense": ("qwen3", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "mhc": ("qwen3", {}),
    "hybrid": ("qwen3_5_moe_text", ROWS["qwen3_5_moe"].tiny | {"output_router_logits": True}),
    "windows": ("gpt_oss", ROWS["gpt_oss"].tiny),
}
ON_CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_row(rng, *records):
    """Return a row of random tokens, given each record's length and how many of its last tokens have a loss."""
    parts = []
    for length, num_targets in records:
        token_ids = rng.integers(256, size=length)
        positions = np.arange(length)
        parts.append(PackedRow(token_ids, np.where(positions < length - num_targets, -100, token_ids), positions))
    return PackedRow.concatenate(parts)


def varied_batches():
    """Return batches with short and full rows, few and many records, few and many targets, and too few rows."""
    rng = np.random.default_rng(0)
    layouts = [
        [[(20, 3), (9, 2)], [(31, 4)], [(7, 1)]],
        [[(32, 31)], [(32, 31)], [(32, 31)]],
        [[(2, 1)] * 16, [(3, 2)] * 9, [(30, 12)]],
        [[(11, 5)]],
        [[(13, 6)], [(4, 1), (28, 2)], [(25, 1)]],
    ]
    return [[make_row(rng, *records) for records in layout] for layout in layouts]


@pytest.fixture
def captures(monkeypatch):
    """The functions that have been captured. On the CPU, a replay calls its function, and a capture runs nothing."""
    captured = []
    real_record_graph = graphs.record_graph

    def record_graph(function, memory_pool):
        captured.append(function)
        if function.func.__self__._model.device.type == "cuda":
            return real_record_graph(function, memory_pool)
        return SimpleNamespace(replay=function, pool=object), None

    monkeypatch.setattr(graphs, "record_graph", record_graph)
    if not torch.cuda.is_available():
        monkeypatch.setattr(graphs, "warm_up_for_capture", lambda function: function())
    monkeypatch.setattr(
        trainer_module, "find_graph_obstacle", lambda model, tokens, _: graphs.find_model_obstacle(model, tokens)
    )
    return captured


def build(tiny, kind, device, adapter=None, **options):
    """Return a tiny model: in float64 on the CPU, where padding must change next to nothing, and else in bfloat16."""
    family, config = MODELS[kind]
    options.setdefault("dtype", "float64" if device == "cpu" else "bfloat16")
    if kind == "mhc":
        options |= {"hc_streams": 4, "load_format": "dummy"}
    model = load_model(tiny(family, **config), device=device, **options)
    if adapter is not None:
        torch.manual_seed(0)
        lora.add(model, rank=4, alpha=8, **adapter)
    return model


def run_steps(trainer, batches, first_step=1):
    """Return the losses and gradient norms `[steps, 2]`, and then the trained weights as one vector."""
    results = []
    for step, batch in enumerate(batches, first_step):
        torch.manual_seed(step)
        results.append(trainer.train_step(batch, LR / step))
    return torch.stack(results), torch.cat([master.flatten() for master in trainer.optimiser.masters.values()])


@pytest.mark.parametrize("device", ON_CPU_AND_GPU)
@pytest.mark.parametrize(
    ("kind", "accumulate", "adapter"),
    [
        ("dense", 1, None),
        ("dense", 2, {"targets": ["q_proj", "down_proj"]}),
        ("moe", 2, None),
        ("mhc", 1, None),
        ("hybrid", 1, None),
        ("windows", 1, {}),
    ],
)
def test_padded_steps_equal_unpadded_ones(tiny, captures, device, kind, accumulate, adapter):
    outcomes = []
    for batch_shape in (BATCH_SHAPE, None):
        trainer = Trainer(build(tiny, kind, device, adapter), 0.1, accumulate=accumulate, batch_shape=batch_shape)
        outcomes.append(run_steps(trainer, varied_batches()))
    (results, weights), (eager_results, eager_weights) = outcomes
    tolerance = 1e-6 if device == "cpu" else 2e-2  # A graph's learning rate is in fp32.
    assert error(results[:, 0], eager_results[:, 0]) < tolerance
    assert error(results[:, 1], eager_results[:, 1]) < 5 * tolerance
    assert error(weights, eager_weights) < 5 * tolerance
    shapes = [function.args[0] for function in captures]
    assert len(set(shapes)) == len(shapes) > 2
    assert shapes[0].num_targets == max(shape.num_targets for shape in shapes)


def test_a_padded_step_has_the_loss_and_gradient_of_transformers(tiny, captures):
    batch = varied_batches()[0]
    model = build(tiny, "dense", "cpu")
    model.lm_head.forward = model.lm_head.forward  # so that the head is called, as one with an adapter is
    step_graphs = graphs.StepGraphs(model, Trainer(model).optimiser, num_tokens=96, accumulates=False)
    loss, grad_norm = step_graphs.train_step([PackedRow.concatenate(batch)], LR).tolist()

    peer = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float64)
    token_ids, labels, positions = map(torch.from_numpy, PackedRow.concatenate(batch))
    starts = (positions == 0).nonzero()[1:, 0]
    logits = torch.cat([peer(record[None]).logits[0] for record in token_ids.tensor_split(starts)])
    peer_loss = torch.nn.functional.cross_entropy(logits[:-1], labels[1:])
    peer_loss.backward()
    assert loss == pytest.approx(peer_loss.item(), rel=1e-5)
    assert grad_norm == pytest.approx(math.hypot(*(weight.grad.norm() for weight in peer.parameters())), rel=1e-5)


@pytest.mark.interpreter
def test_a_pass_launches_the_same_work_for_any_batch_of_its_shape(tiny, captures, monkeypatch):
    """A real replay repeats the calls of its capture, with the numbers that the host gave them."""
    calls = []

    def note(*call):
        calls.append(tree_map_only(torch.Tensor, lambda tensor: tensor.shape, call))

    class NotingMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            if function.namespace == "aten" and function.overloadpacket is not torch.ops.aten.set_:
                note(function, args, kwargs)
            return function(*args, **(kwargs or {}))

    def noting_launch(kernel, grid, tensor, args, options, real_launch=launch._launch_indirectly):
        note(kernel, grid, args)
        real_launch(kernel, grid, tensor, args, options)

    monkeypatch.setattr(launch, "_launch_indirectly", noting_launch)
    monkeypatch.setattr(graphs, "warm_up_for_capture", lambda function: None)
    folder = tiny("qwen3_moe", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **MODELS["moe"][1])
    trainer = Trainer(load_model(folder, device="cpu", backend="triton"), batch_shape=(1, 12))
    twin = Trainer(load_model(folder, device="cpu"))
    traces = []

    def noted_pass(*args, real_pass=graphs.StepGraphs._run_pass):
        calls.clear()
        with NotingMode():
            real_pass(*args)
        traces.append(list(calls))

    monkeypatch.setattr(graphs.StepGraphs, "_run_pass", noted_pass)
    rng = np.random.default_rng(0)
    batches = [[make_row(rng, (5, 4), (4, 2))], [make_row(rng, (2, 1), (3, 1), (7, 2))]]
    assert error(run_steps(trainer, batches)[0], run_steps(twin, batches)[0]) < 1e-4
    assert traces[0] == traces[1]


@pytest.mark.parametrize("device", ON_CPU_AND_GPU)
@pytest.mark.parametrize("failing_capture", [1, 3])
def test_a_run_without_memory_for_graphs_has_their_bits(tiny, captures, monkeypatch, caplog, device, failing_capture):
    def run():
        model = build(tiny, "dense", device, {"targets": ["q_proj", "down_proj"], "dropout": 0.3})
        model.gradient_checkpointing_enable()
        return run_steps(Trainer(model, accumulate=2, batch_shape=BATCH_SHAPE), varied_batches())

    def record_or_fail(function, memory_pool, record_graph=graphs.record_graph):
        def fail():
            function()
            raise torch.OutOfMemoryError

        if len(captures) + 1 != failing_capture:
            return record_graph(function, memory_pool)
        if device == "cuda":
            return capture.record_graph(fail, memory_pool)
        raise torch.OutOfMemoryError

    replayed = run()
    captures.clear()
    monkeypatch.setattr(graphs, "record_graph", record_or_fail)
    assert all(map(torch.equal, run(), replayed))
    assert caplog.text.count("too little memory") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
def test_a_step_does_not_depend_on_the_graphs_of_earlier_ones(tiny, kind):
    batches = varied_batches()
    trainer, resumed = (Trainer(build(tiny, kind, "cuda"), 0.1, batch_shape=BATCH_SHAPE) for _ in range(2))
    assert not trainer.graph_obstacle
    run_steps(trainer, batches[:2])
    saved = trainer.optimiser.tensors()
    for name, tensor in resumed.optimiser.tensors().items():
        tensor.copy_(saved[name])
    resumed.optimiser.restored(steps=2)
    assert all(map(torch.equal, run_steps(trainer, batches[2:], 3), run_steps(resumed, batches[2:], 3)))


@pytest.mark.parametrize("device", ON_CPU_AND_GPU)
def test_a_gradient_that_is_not_finite_changes_nothing_and_is_located(tiny, captures, device):
    model = build(tiny, "dense", device)
    factor = torch.ones((), device=device)
    model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient * factor)
    trainer = Trainer(model, batch_shape=BATCH_SHAPE)
    batch = varied_batches()[0]
    trainer.train_step(batch, LR)
    before = [tensor.clone() for tensor in trainer.optimiser.tensors().values()]
    factor.fill_(math.inf)
    assert not trainer.train_step(batch, LR)[1].isfinite()
    assert trainer.locate_non_finite(batch) == "the gradient of model.layers.0.mlp.up_proj.weight"
    assert all(map(torch.equal, trainer.optimiser.tensors().values(), before))


@pytest.mark.parametrize("device", ON_CPU_AND_GPU)
def test_a_run_with_graphs_resumes_bit_for_bit(tiny, tmp_path, captures, caplog, device):
    pytest.importorskip("datasets")
    rng = np.random.default_rng(0)
    records = [{"prompt": "p" * rng.integers(1, 20), "completion": "c" * rng.integers(1, 20)} for _ in range(60)]
    options = {"batch_size": 2, "seq_len": 48, "save_every": 3, "eval_every": 2, "held_out": 0.1, "device": device}
    options |= {"lora_rank": 4, "lora_targets": ["q_proj", "down_proj"], "lora_dropout": 0.3, "lr": LR}
    with caplog.at_level(logging.INFO, "twinpass"):
        whole = train(tiny(), records, tmp_path, 6, **options)
    assert "to step 6, with CUDA graphs." in caplog.text
    assert captures
    shutil.rmtree(tmp_path / "checkpoints" / "step-6")
    resumed = train(tiny(), records, tmp_path, 6, resume=True, **options)
    assert [(record.loss, record.grad_norm, record.held_out_loss) for record in resumed] == [
        (record.loss, record.grad_norm, record.held_out_loss) for record in whole[3:]
    ]

    captures.clear()
    with caplog.at_level(logging.INFO, "twinpass"):
        train(tiny(), records, tmp_path, 7, resume=True, enforce_eager=True, **options)
    assert "without CUDA graphs, since enforce_eager is set." in caplog.text
    assert not captures


def test_checkpointing_takes_graphs_for_larger_micro_batches(tiny):
    model = load_model(tiny(), device="cpu")
    tokens = next(2**power for power in range(30) if graphs.find_model_obstacle(model, 2**power))
    model.gradient_checkpointing_enable()
    assert graphs.find_model_obstacle(model, tokens) == ""
    assert "keep the GPU busy" in graphs.find_model_obstacle(model, 2 * tokens)


def test_what_a_graph_cannot_hold_or_help_is_named(tiny):
    class MyNorm(torch.nn.RMSNorm):
        pass

    model = load_model(tiny(), device="cpu")
    assert graphs.find_model_obstacle(model, 512) == ""
    assert "keep the GPU busy" in graphs.find_model_obstacle(model, 20_000_000)
    with model.model.norm.register_forward_hook(lambda *_: None):
        assert "hooks" in graphs.find_model_obstacle(model, 512)
    model.model.norm = MyNorm(48)
    assert "MyNorm" in graphs.find_model_obstacle(model, 512)
    assert "dropout" in graphs.find_model_obstacle(load_model(tiny(), device="cpu", attention_dropout=0.1), 512)
    rwkv = load_model(CONFIGS["small-rwkv-x"], device="cpu", load_format="dummy")
    assert "no fixed shape" in graphs.find_model_obstacle(rwkv, 512)


@pytest.mark.parametrize("device", ON_CPU_AND_GPU)
def test_checkpointed_qlora_runs_as_graphs(tiny, captures, device):
    outcomes = []
    for batch_shape in (BATCH_SHAPE, None):
        model = build(tiny, "moe", device, adapter={"expert_rank": 2}, quantization="nf4")
        model.gradient_checkpointing_enable()
        outcomes.append(run_steps(Trainer(model, batch_shape=batch_shape), varied_batches()[:2]))
    (results, weights), (eager_results, eager_weights) = outcomes
    tolerance = 1e-6 if device == "cpu" else 2e-2
    assert captures
    assert error(results[:, 0], eager_results[:, 0]) < tolerance
    assert error(weights, eager_weights) < 5 * tolerance
