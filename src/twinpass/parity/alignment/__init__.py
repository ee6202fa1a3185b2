"""`align`: compare a candidate with a reference at every layer, and name the first layer that is wrong.

Forward hooks on the modules that both models have see each tensor that enters or leaves a layer. A tensor that both
models have at such a point is a *probe*. The models run several times:

1. The candidate runs once, to list its tensors and their shapes.
2. The truth, which is the reference in float64, runs and is recorded at every probe.
3. The candidate and the plain reference run as usual. That gives each probe's *accumulated* error and its budget.
4. The candidate runs without hooks, since hooks turn some fast paths off.
5. The candidate and the plain reference run with every probe replaced by the truth, forward and backward. Each layer
   then has exact inputs, so its *isolated* error is its own. That error decides whether it passes.

The files, from the entry point down:

    align.py         checks the arguments and builds the report
    attribution.py   turns the errors at probes into a row for each layer
    runs.py          makes the runs above, and keeps their errors
    pair.py          sets up one run of the candidate, the truth or the plain reference
    module_pair.py   calls two modules with the same arguments, forward and backward
    engine_pair.py   calls an `LLM` and a module on the same tokens
    tracers.py       what the hooks do in each run: list shapes, record the truth, or measure errors
    hooks.py         the forward hooks, which can replace tensors and their gradients
    matching.py      pairs the tensors of two modules
    errors.py        the error of a tensor, and its budget
    near_ties.py     tells a top-k choice that rounding flipped from a wrong one
"""
