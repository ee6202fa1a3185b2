"""What the checks share.

- `model_state.py` leaves a user's model, and the random generators, as they were.
- `precision.py` runs a model in another dtype, and above all in true float64.
- `names.py` pairs the modules and parameters of two models.
- `nested.py` finds and replaces the tensors inside arguments and outputs.
- `choices.py` sees the top-k choices of one run and imposes them on another.
"""
