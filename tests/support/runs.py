"""Killing a run, starting one on two processes, and reading what it leaves."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial

import torch
from safetensors.torch import load_file


def logged(out, key="loss"):
    """Return one metric of each step in a run's log, with 0 for a step that lacks it."""
    return [json.loads(line).get(key, 0) for line in (out / "log.jsonl").read_text().splitlines()]


def weights(out):
    """Return all the weights that a run has left in its folder, as one vector."""
    (file,) = out.glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


class Killed(BaseException):
    """Stands for a kill, so no `except Exception` may catch it."""


def kill_at(monkeypatch, moment):
    """Allow `moment` operations that rename, remove or flush a file, and raise `Killed` at each one after them."""
    calls = itertools.count()

    def counted(operation, *args, **kwargs):
        if next(calls) >= moment:
            raise Killed
        return operation(*args, **kwargs)

    for name in ("rename", "replace", "fsync", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, partial(counted, getattr(os, name)))


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *arguments], env=env, check=True, timeout=300)
