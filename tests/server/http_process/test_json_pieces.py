"""JSON that is encoded in pieces, against the standard library's."""

import base64
import json
import random

from twinpass.server.http_process.json_pieces import BLOCK_SIZE, LazyList, in_blocks, json_pieces


def random_value(rng, depth=0):
    """Return a value as `json_pieces` takes it, and the plain one that it stands for."""
    kind = rng.choice(["scalar", "bytes", "lazy"] + ["list", "dict"] * (3 - depth))
    if kind == "scalar":
        value = rng.choice([None, True, -1.5, 7, "", '雪"\\\n\ud800'])
        return value, value
    if kind == "bytes":
        data = rng.randbytes(rng.choice([0, 1, 49_152, 100_001]))
        return data, base64.b64encode(data).decode()
    if kind == "lazy":
        items = range(rng.choice([0, 1, 64, 65, 200]))
        return LazyList(lambda item: [item], items), [[item] for item in items]
    pairs = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    lazy = [pair[0] for pair in pairs]
    plain = [pair[1] for pair in pairs]
    return (lazy, plain) if kind == "list" else (dict(enumerate(lazy)), dict(enumerate(plain)))


def test_the_blocks_join_to_the_json():
    rng = random.Random(0)
    for _ in range(100):
        lazy, plain = random_value(rng)
        blocks = list(in_blocks(json_pieces(lazy)))
        assert b"".join(blocks).decode() == json.dumps(plain, separators=(",", ":"))
        assert all(len(block) == BLOCK_SIZE for block in blocks[:-1])


def test_a_block_converts_only_the_items_in_it():
    converted = []
    next(in_blocks(json_pieces({"a": [LazyList(converted.append, range(10**6))]})))
    assert len(converted) < BLOCK_SIZE // len("null,") + 100
