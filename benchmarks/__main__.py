"""The command line, `python -m benchmarks`. Each command prints a Markdown table."""

import typer

from .attention import attention
from .curves import curves
from .dense import dense
from .engine import engine
from .exact import exact
from .gated_delta import gated_delta
from .generate import generate
from .mhc import mhc
from .moe import moe
from .offload import offload
from .perplexity import perplexity
from .profile import profile
from .qlora import qlora
from .rl import rl
from .rl_curves import rl_curves
from .rwkv import rwkv
from .serve import serve
from .snapshots import snapshots
from .sweep import sweep
from .windows import windows

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
SERVING = (generate, engine, serve, offload, windows, snapshots, perplexity)
TRAINING = (attention, dense, moe, qlora, mhc, gated_delta, rwkv, exact, curves, rl, rl_curves)
TUNING = (profile, sweep)
for command in (*SERVING, *TRAINING, *TUNING):
    app.command()(command)
app(prog_name="python -m benchmarks")
