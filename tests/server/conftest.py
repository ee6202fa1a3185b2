"""A server that is a trainer's sampler, which several files of tests share."""

import os

import pytest


@pytest.fixture(scope="session")
def sampler(tiny, tmp_path_factory):
    """The server has a key and tempered logprobs. A test that changes its weights must restore them."""
    from tests.support.server import serving  # here, since the tests of the engine process run without OpenAI's client

    folder = tiny(max_position_embeddings=400_000)
    spool = tmp_path_factory.mktemp("spool")
    options = ["--device", "cpu", "--dtype", "float32", "--num-kv-blocks", 6000, "--api-key", "sesame"]
    options += ["--enable-weight-updates", "--logprobs-mode", "processed_logprobs", "--max-logprobs", 100]
    options += ["--max-update-bytes", 8 << 20, "--client-timeout", 2]
    with serving(folder, *options, key="sesame", env=os.environ | {"TMPDIR": str(spool)}) as server:
        server.folder = folder
        server.uploads = lambda: list(spool.glob("twinpass-update-*"))
        yield server
        assert server.pages_held() == 0
