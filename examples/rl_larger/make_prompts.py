"""Writes prompts.csv beside this file: pairs of two-digit numbers, of which the model must name the larger."""

import csv
import itertools
import random
from pathlib import Path

rng = random.Random(0)
# Each pair comes once, in one of its two orders, so that no held-out pair is trained on.
pairs = rng.sample(list(itertools.combinations(range(10, 100), 2)), 400)
with Path(__file__).with_name("prompts.csv").open("w", newline="") as file:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["prompt", "solution"])
    for pair in pairs:
        first, second = rng.sample(pair, 2)
        writer.writerow([f"max({first}, {second}) =", max(pair)])
