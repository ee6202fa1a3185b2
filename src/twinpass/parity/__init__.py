"""Find the first place where a fast model, or a kernel, differs from a plain PyTorch one.

Two correct implementations never agree bit for bit, and no fixed tolerance suits every layer and dtype. So `align`,
`check` and `check_op` measure their tolerance. They compute each tensor three times:

- the *candidate* is the code under test, in its usual dtype;
- the *truth* is the reference in float64, against which all errors are taken;
- the *plain* run is the reference in the candidate's dtype. Its error is what rounding alone costs.

The candidate passes if its error is within a *budget*, a small multiple of the plain run's error. `align` does this at
every layer, and gives each layer the truth as its input, so that an error fails the layer that made it and none after
it. `gradcheck` needs no second backward pass: its truth is finite differences of the loss in float64.

The files, with each folder's own map in its `__init__.py`:

    alignment/       `align`: two models, or an engine and a model, layer by layer
    gradients/       `gradcheck`: a model's gradients against finite differences
    kernels/         `check_op` and `check`: one op, or all of them, against the PyTorch twin
    report/          `Report` and `Row`, which all of these return, as a table, JSON or a plot
    common/          what the checks share: casting and restoring models, pairing names, repeating top-k choices
    checkpoints.py   `align` and `gradcheck` for a model that is given by name, as the commands run them
    needle.py        the needle-in-a-haystack prompt of `twinpass align --needle`

docs/parity.md is the manual.
"""

from .alignment.align import align
from .gradients.gradcheck import gradcheck
from .kernels.check import check
from .kernels.error_rule import check_op
from .report import Report, Row

__all__ = ["Report", "Row", "align", "check", "check_op", "gradcheck"]
