"""Which of a reference module's arguments and outputs corresponds to which of the candidate's.

Tensors are named by their paths, as `common/nested.py` defines them.
"""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor


class TensorSignature(NamedTuple):
    """What decides whether two tensors can be compared."""

    shape: tuple[int, ...]
    is_floating: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSignature":
        """Return a tensor's signature."""
        return cls(tuple(tensor.shape), tensor.is_floating_point())

    def matches(self, other: "TensorSignature") -> bool:
        """Return whether one shape at most merges dimensions of the other, as `[B * T, H]` does of `[B, T, H]`.

        Both must hold floats, or both not. Merging dimensions only drops some of a shape's running products.
        """
        products = {1, *accumulate(self.shape, mul)}
        other_products = {1, *accumulate(other.shape, mul)}
        same_size = max(products) == max(other_products)
        only_merges = products <= other_products or other_products <= products
        return self.is_floating == other.is_floating and same_size and only_merges

    def __str__(self) -> str:
        return f"{'floats' if self.is_floating else 'integers'} {list(self.shape)}"


Signatures = Mapping[str, TensorSignature]  # by path


def pair_outputs(candidate: Signatures, reference: Signatures) -> dict[str, str]:
    """Return the reference's path for each of the candidate's outputs that has a counterpart.

    Outputs pair by path. If they share none, as a tuple and a dataclass do, they pair in order: first those whose
    signatures match, then the rest. So a pair's signatures may differ, which is later reported as a failure.
    """
    pairs = {path: path for path in candidate if path in reference}
    if pairs:
        return pairs
    for must_match in (True, False):
        for path, signature in candidate.items():
            if path in pairs:
                continue
            for reference_path, reference_signature in reference.items():
                is_free = reference_path not in pairs.values()
                if is_free and (not must_match or signature.matches(reference_signature)):
                    pairs[path] = reference_path
                    break
    return pairs


def pair_inputs(candidate: Signatures, reference: Signatures) -> dict[str, str]:
    """Return the reference's path for each of the candidate's floating arguments that has a matching counterpart.

    Arguments pair by name, and the first of each module pair whatever they are called.
    """
    candidate_paths = [path for path, signature in candidate.items() if signature.is_floating]
    reference_paths = [path for path, signature in reference.items() if signature.is_floating]
    pairs = {path: path for path in candidate_paths if path in reference_paths}
    if candidate_paths and reference_paths and candidate_paths[0] not in pairs and reference_paths[0] not in pairs:
        pairs[candidate_paths[0]] = reference_paths[0]
    return {path: other_path for path, other_path in pairs.items() if candidate[path].matches(reference[other_path])}


def expand_over_batch(tensor: Tensor, signature: TensorSignature) -> Tensor:
    """Repeat a constant `[1, T, D]` that serves a whole batch, as RoPE's tables do, to match a signature `[B, T, D]`.

    Any other tensor is returned itself.
    """
    if tensor.requires_grad or tensor.ndim < 3 or len(tensor) > 1:
        return tensor
    batch_size = prod(signature.shape) // tensor.numel()
    if batch_size < 2:
        return tensor
    expanded = tensor.expand(batch_size, *tensor.shape[1:])
    return expanded if TensorSignature.of(expanded).matches(signature) else tensor


def repeat_half_table(tensor: Tensor, path: str, signature: TensorSignature) -> Tensor:
    """Repeat a RoPE table `[..., D / 2]` to match the candidate's `[..., D]`, whose two halves are equal.

    `path` is the candidate's. Any other tensor is returned itself.
    """
    is_half = tensor.ndim >= 2 and signature.shape[-1:] == (2 * tensor.shape[-1],)
    if path not in ("cos", "sin") or tensor.requires_grad or not is_half:
        return tensor
    return torch.cat([tensor, tensor], -1)
