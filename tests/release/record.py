"""Write what a release offers and stores, for later releases to be tested against.

Run it once, with that release installed:  python -m tests.release.record tests/release/COMMIT
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

from twinpass import load_model, lora
from twinpass.train import train

from . import interface

TOKEN_IDS = [[5, 17, 3, 60, 42, 8, 8, 31, 2, 19, 55, 11]]
TRANSFORMER = {
    **{"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True},
}
QWEN3_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
GRANITE_MOE = {"num_local_experts": 3, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
RWKV = {
    **{"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 16},
    **dict.fromkeys(("decay_low_rank_dim", "a_low_rank_dim", "v_low_rank_dim", "gate_low_rank_dim"), 4),
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
CONFIGS = {
    "llama": {"model_type": "llama", **TRANSFORMER, "rope_theta": 1e5, "rope_scaling": YARN},
    "qwen2": {"model_type": "qwen2", **TRANSFORMER, "tie_word_embeddings": False},
    "qwen3": {"model_type": "qwen3", **TRANSFORMER},
    "qwen3_moe": {"model_type": "qwen3_moe", **TRANSFORMER, **QWEN3_MOE},
    "granitemoe": {"model_type": "granitemoe", **TRANSFORMER, **GRANITE_MOE},
    "mhc": {"model_type": "qwen3", **TRANSFORMER, "hc_streams": 2},
    "rwkv7": {"model_type": "rwkv7", **RWKV},
    "rwkv_x": {"model_type": "rwkv_x", **RWKV, "moba_layers": 1, "moba_chunk_size": 2, "moba_past_chunks": 1},
}
ADAPTED = ("qwen3", "qwen3_moe")
TRAINED = ("qwen3", "qwen3_moe", "rwkv_x")
STEPS, SAVED_STEP = 4, 2
RUN_OPTIONS = {"batch_size": 4, "seq_len": 24, "lr": 3e-3, "save_every": SAVED_STEP, "device": "cpu", "quiet": True}


def logprobs(model):
    with torch.no_grad():
        return model.token_logprobs(TOKEN_IDS)[0].tolist()


def randomise(parameters):
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)


def write_json(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content) + "\n")
    return file


def record_models(scratch):
    expected = {}
    for name, config in CONFIGS.items():
        model = load_model(write_json(scratch / name / "config.json", config), device="cpu", load_format="dummy")
        randomise(model.parameters())
        model.save_pretrained(f"models/{name}")
        expected[name] = logprobs(model)
    return expected


def record_adapters():
    expected = {}
    for name in ADAPTED:
        model = lora.add(load_model(f"models/{name}", device="cpu"), rank=2, alpha=4)
        randomise(parameter for parameter in model.parameters() if parameter.requires_grad)
        model.name_or_path = f"models/{name}"
        lora.save(model, f"adapters/{name}")
        expected[name] = logprobs(model)
    return expected


def record_run(name, model, **options):
    """Train to the end, and then leave the run's folder as a kill after its first checkpoint would have."""
    out = Path("runs", name)
    records = train(model, "prose.txt", out, STEPS, **RUN_OPTIONS, **options)
    if name == "qwen3":
        shutil.copytree(out, "tuned", ignore=shutil.ignore_patterns("checkpoints", "tensorboard", "run.json", "log.*"))
        Path("tuned/.lock").unlink(missing_ok=True)
    for path in (*out.iterdir(), out / "checkpoints" / f"step-{STEPS}"):
        if path.name not in ("run.json", "log.jsonl", "checkpoints"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    losses = [record.loss for record in records]
    return {"model": model, "steps": STEPS, "options": RUN_OPTIONS | options, "losses": losses[SAVED_STEP:]}


def record_runs():
    paragraphs = (" ".join(paragraph.split()) for paragraph in topics["types"].split("\n\n"))
    Path("prose.txt").write_text("\n".join([text[:80] for text in paragraphs if len(text) > 40][:60]), "utf-8")
    runs = {}
    for name in TRAINED:
        config_file = write_json(Path("configs", f"{name}.json"), CONFIGS[name] | {"vocab_size": 264})
        runs[name] = record_run(name, str(config_file))
    runs["lora"] = record_run("lora", "tuned", lora_rank=2, lora_dropout=0.1)
    return runs


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    with contextlib.chdir(folder), tempfile.TemporaryDirectory() as scratch:
        expected = {"token_ids": TOKEN_IDS, "models": record_models(Path(scratch))}
        expected |= {"adapters": record_adapters(), "runs": record_runs()}
        write_json(Path("expected.json"), expected)
        write_json(Path("interface.json"), {"names": interface.python_names(), "flags": interface.command_flags()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
