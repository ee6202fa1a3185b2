"""Getting transformers' config classes quickly. That shows only in a process that has not imported them yet."""

import shutil
import subprocess
import sys

from tests.support.checkpoints import edit_json

LOAD_MODELS = """
import sys
from pathlib import Path
from twinpass.models import load_model
from twinpass.models.tokenizer import load_tokenizer

assert "transformers" not in sys.modules
configs = []
for folder in sys.argv[1:]:
    configs.append(load_model(folder, device="cpu").config)
    assert load_tokenizer(Path(folder), configs[-1]) is not None
assert "torch._dynamo" not in sys.modules
assert "transformers.models.auto.modeling_auto" not in sys.modules

from transformers import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig

assert [type(config) for config in configs] == [LlamaConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig]
assert isinstance(vars(MistralConfig)["__doc__"], str)  # a later import is as ever
print(Qwen3Config.__doc__)
"""


def test_loading_imports_no_compiler_and_leaves_transformers_as_it_was(tiny, tmp_path):
    folders = [tiny("llama")]
    for family in ("qwen2", "qwen3", "qwen3_moe"):
        folders.append(shutil.copytree(tiny(family), tmp_path / family))
        edit_json(folders[-1] / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    docstring = subprocess.check_output([sys.executable, "-c", LOAD_MODELS, *folders], text=True)
    plain_import = "from transformers import Qwen3Config; print(Qwen3Config.__doc__)"
    assert docstring == subprocess.check_output([sys.executable, "-c", plain_import], text=True)
    assert "num_key_value_heads" in docstring
