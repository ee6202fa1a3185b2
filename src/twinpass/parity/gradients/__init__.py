"""`gradcheck`: a model's gradients against central differences of its loss in float64.

The model under test runs forward and backward once, in its own dtype, which gives the *analytic* gradients. Its *twin*,
which is the reference or else the same model on its torch back end, is cast to float64. Moving an element of one of the
twin's parameters up and down by a small step then gives a *numerical* gradient.

- `gradcheck.py` has the entry point, which runs the two models and builds the report.
- `frozen_loss.py` makes the twin's loss smooth, by repeating its random numbers, top-k choices and comparisons.
- `finite_differences.py` takes the differences, and compares one parameter's gradient with them.
"""
