"""How a process joins the others of a run."""

import torch

from twinpass.train import ranks


def test_nccl_is_told_the_gpu_of_the_local_rank(monkeypatch):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(ranks, "find_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(ranks.dist, "init_process_group", lambda *args, **kwargs: calls.append((args, kwargs)))
    for name in ("get_rank", "get_world_size", "barrier", "destroy_process_group"):
        monkeypatch.setattr(ranks.dist, name, lambda: 7)
    with ranks.Ranks.join("cuda"):
        assert calls == [(("nccl",), {"device_id": torch.device("cuda", 3), "timeout": None})]
