"""Tiny quantised checkpoints in each file format, each with a twin that holds the same weights as floats.

    folder, twin = quantize_checkpoint(tiny("qwen3_moe"), tmp_path, gptq(group_size=16, desc_act=True))

Only `compressed` and `nf4` need their oracles' packages.
"""

import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from twinpass.layers.quantized import quantized_weights

from .checkpoints import edit_json
from .rule import error

WEIGHTS = "model.safetensors"
PROJECTIONS = r"(proj\w*|w[123]|put_linear)(\.weight)?$"


class FileKind(NamedTuple):
    """A `quantization_config`, and what turns a matrix into its tensors, by role, and into the floats they mean."""

    config: dict
    encode: Callable


def quantize_checkpoint(source, root, kind, only=PROJECTIONS, kind_of=None):
    """Write `root/quantized` and `root/twin` from a float checkpoint, and return the two folders.

    The matrices and stacks whose names have the pattern `only` are quantised. `kind_of(name)` may give another kind for
    some, or None for floats.
    """
    folder, twin = (shutil.copytree(source, root / name) for name in ("quantized", "twin"))
    floats = load_file(source / WEIGHTS)
    stored = {}
    for name, weight in floats.items():
        is_chosen = weight.ndim > 1 and re.search(only, name) and not name.endswith("bias")
        chosen_kind = (kind_of(name) if kind_of else kind) if is_chosen else None
        if chosen_kind is None:
            stored[name] = weight
            continue
        is_transposed = weight.ndim == 3 and name.endswith("proj") and f"{name}_bias" in floats  # gpt-oss
        tensors, values = _encode(chosen_kind, weight.mT if is_transposed else weight)
        floats[name] = (values.mT if is_transposed else values).to(weight.dtype).contiguous()
        stored |= {_stored_name(name, role): tensor.contiguous().clone() for role, tensor in tensors.items()}
    save_file(stored, folder / WEIGHTS, {"format": "pt"})
    save_file(floats, twin / WEIGHTS, {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=kind.config)
    return folder, twin


def edit_tensors(folder, edit):
    """Rewrite a checkpoint's one file after `edit` has changed its dict of tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})


def layouts_of(model):
    """Return the format and the group size of each quantised weight, by name."""
    return {name: (weight.format, weight.group_size) for name, weight in quantized_weights(model).items()}


def assert_is_twin(model, oracle, layouts=None):
    """Assert that a quantised model has a float one's logits and, bit for bit, its weights. This dequantises it."""
    assert layouts_of(model)
    assert layouts is None or set(layouts_of(model).values()) == layouts
    ids = torch.arange(3, 27)[None]
    with torch.no_grad():
        assert error(model(ids).logits, oracle(ids).logits) < 1e-4
    weights = model.dequantize().state_dict()
    assert weights.keys() == oracle.state_dict().keys()
    for name, weight in oracle.state_dict().items():
        assert torch.equal(weights[name], weight), name


def fp8(block=(128, 128), scale_role="weight_scale_inv", input_role=None, scales_dtype=torch.float32):
    """Block FP8, or with `block=None` one scale for a matrix. `input_role` names a static scale of the input."""

    def encode(weight):
        rows, columns = block or weight.shape
        padded = F.pad(weight.float(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        scales = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)) / 448
        scales = scales.to(scales_dtype)
        spread = torch.kron(scales.float(), torch.ones(rows, columns))[: weight.shape[0], : weight.shape[1]]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors = {"weight": codes, scale_role: scales if block else scales.squeeze()}
        return tensors | ({input_role: torch.tensor(0.02)} if input_role else {}), codes.float() * spread

    activation_scheme = "static" if input_role else "dynamic"
    return FileKind({"quant_method": "fp8", "activation_scheme": activation_scheme, "weight_block_size": block}, encode)


def gptq(bits=4, group_size=16, *, sym=True, desc_act=False, checkpoint_format="gptq", **entries):
    """GPTQ. With `desc_act`, matrices with the same number of inputs get the same order."""

    def encode(weight):
        columns = weight.shape[1]
        g_idx = torch.arange(columns) // (columns if group_size == -1 else group_size)
        if desc_act:
            g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
        codes, scales, zeros, values = round_to_integers(weight, bits, g_idx, sym)
        stored_zeros = (zeros - 1) % 2**bits if checkpoint_format == "gptq" else zeros
        tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(stored_zeros.T, bits), "scales": scales.T}
        return tensors | {"g_idx": g_idx.int()}, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return FileKind(config | {"checkpoint_format": checkpoint_format} | entries, encode)


def awq(group_size=16):
    """AWQ, in the GEMM layout."""

    def encode(weight):
        codes, scales, zeros, values = round_to_integers(weight, 4, torch.arange(weight.shape[1]) // group_size, False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(codes.T, 4, order), "qzeros": pack(zeros.T, 4, order), "scales": scales.T}, values

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return FileKind(config | {"modules_to_not_convert": None}, encode)


def mxfp4():
    """gpt-oss's MXFP4, with random codes. Give it `only="experts"`."""

    def encode(weight):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks_shape = (len(weight), weight.shape[1] // 32)
        blocks = torch.randint(256, (*blocks_shape, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks_shape, dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
        return {"blocks": blocks, "scales": scales}, values.cpu()

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return FileKind({"quant_method": "mxfp4", "modules_to_not_convert": skipped}, encode)


def nf4(**options):
    """NF4, by bitsandbytes. `options` are those of its `quantize_4bit`."""

    def encode(weight):
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        with torch.compiler.set_stance("force_eager"):
            codes, state = quantize_4bit(weight.contiguous(), quant_type="nf4", **options)
            values = dequantize_4bit(codes, state)
        tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        return tensors | {"weight": codes}, values

    encode.takes_stacks = True
    return FileKind({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, encode)


def compressed(targets=("Linear",), inputs=None, **weights):
    """A group of compressed-tensors, by its own compressors. `weights` are the arguments of `QuantizationArgs`."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=list(targets), weights=weights, input_activations=inputs)
    storage = "float-quantized" if weights.get("type") == "float" else "pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(storage)

    def encode(weight):
        scales, zeros = observe(weight, scheme.weights)
        tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    config = {"quant_method": "compressed-tensors", "format": storage, "quantization_status": "compressed"}
    return FileKind(config | {"config_groups": {"group_0": scheme.model_dump()}, "ignore": ["lm_head"]}, encode)


def observe(weight, args):
    """Return the scales and zero points that compressed-tensors derives from the extremes of a matrix's parts."""
    from compressed_tensors.quantization.utils import calculate_qparams

    if args.strategy == "tensor":
        return calculate_qparams(weight.min()[None], weight.max()[None], args)
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    padded = F.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    parts = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return calculate_qparams(parts.amin((1, 3)), parts.amax((1, 3)), args)


def round_to_integers(weight, bits, g_idx, symmetric):
    """Return codes `[N, K]`, fp16 scales and zero points `[N, groups]`, and the floats that they mean."""
    groups = [weight[:, g_idx == group].float() for group in range(int(g_idx.max()) + 1)]
    lows = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    highs = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    largest_code = 2**bits - 1
    scales = ((2 * torch.maximum(highs, -lows) if symmetric else highs - lows) / largest_code).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else (-lows / scales).round().long()
    codes = ((weight / scales[:, g_idx]).round().long() + zeros[:, g_idx]).clamp(0, largest_code)
    return codes, scales, zeros, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


def pack(codes, bits, order=None):
    """Pack each row into int32 words. From the lowest bits on, a word holds its codes in `order`."""
    order = order or range(32 // bits)
    padded = F.pad(codes.long(), (0, -codes.shape[1] % len(order)))
    return sum(padded[:, column :: len(order)] << bits * place for place, column in enumerate(order)).int()


def _encode(kind, weight):
    if weight.ndim == 2 or hasattr(kind.encode, "takes_stacks"):
        return kind.encode(weight)
    tensors, values = zip(*map(kind.encode, weight), strict=True)
    return {role: torch.stack([each[role] for each in tensors]) for role in tensors[0]}, torch.stack(values)


def _stored_name(name, role):
    if name.endswith(".weight"):
        return name.removesuffix("weight") + role
    if role in ("weight", "weight_scale_inv") or role.startswith("weight."):  # a stack of experts
        return name + role.removeprefix("weight")
    return f"{name}.{role}" if role.startswith("weight") else f"{name}_{role}"
