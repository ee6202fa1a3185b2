"""The routes with which a trainer changes what is served, against transformers and PEFT."""

import io
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psutil
import pytest
import torch
from safetensors.torch import load_file, save
from typer.testing import CliRunner

from tests.support.adapters import loaded_by_peft, peft_model, randomise, save_adapter
from tests.support.oracle import reference_model
from tests.support.sampling import assert_serves, trained
from tests.support.server import TRAINER_ROUTES, until
from twinpass import load_model, lora
from twinpass.cli import app
from twinpass.server.client import push_adapter, push_weights
from twinpass.server.http_process.trainer_routes import MAX_ADAPTERS, MAX_OPEN_UPLOADS
from twinpass.server.http_process.uploads import MAX_PARTS

NORM = "model.norm.weight"
ENDLESS = {"max_tokens": 300_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def original(sampler):
    return reference_model(sampler.folder)


@pytest.fixture
def server(sampler, original, monkeypatch):
    """The sampler, which gets its weights back afterwards, and must then have left no file behind."""
    monkeypatch.setenv("TWINPASS_API_KEY", sampler.key)
    yield sampler
    sampler.call("/resume")
    push_weights(sampler.url, original)
    for name in served_names(sampler)[1:]:
        sampler.call("/v1/unload_lora_adapter", {"lora_name": name})
    until(lambda: not sampler.uploads())


def served_names(server):
    return [card.id for card in server.openai.models.list()]


def new_norm(original):
    return {NORM: 2 * original.model.norm.weight.detach()}


def start_update(server):
    return server.call("/start_weight_update")[1]["update_id"]


def assert_refused(outcome, status, cause):
    assert outcome[0] == status, outcome
    assert cause in outcome[1]["error"]["message"]


def test_every_new_route_needs_the_key_and_no_web_page_may_call_a_trainers(sampler):
    for method, route in [*TRAINER_ROUTES, ("POST", "/inference/v1/generate")]:
        assert sampler.call(route, method=method, headers={"Authorization": "Bearer wrong"})[0] == 401
    for method, route in TRAINER_ROUTES:
        assert_refused(sampler.call(route, method=method, headers={"Origin": "http://localhost"}), 403, "web page")
    with pytest.raises(ValueError, match=r"401.*API key"):
        push_weights(sampler.url, {}, api_key="wrong")


def test_new_weights_answer_with_their_version(server, original):
    version = assert_serves(server, original)
    model = trained(server.folder)
    assert push_weights(f"{server.url}/v1", model, part_bytes=20_000) == version + 1
    assert assert_serves(server, model) == version + 1
    checkpoint = (server.folder / "model.safetensors").read_bytes()
    assert server.call("/update_weights", checkpoint) == (200, {"version": version + 2})
    assert assert_serves(server, original) == version + 2


def test_a_bad_update_changes_nothing(server, original):
    version = assert_serves(server, original)
    good = new_norm(original)
    pickled = io.BytesIO()
    torch.save(good, pickled)
    head = original.lm_head.weight.detach()
    for body, status, cause in [
        (b"", 400, "empty"),
        (pickled.getvalue(), 400, "pickles"),
        ({"update_info": {"names": [NORM]}}, 400, "NCCL"),
        (save(good)[:-1], 400, "the body is not a whole safetensors file"),
        (save(good) + b"\0", 400, "the body is not a whole safetensors file"),
        (save({}), 400, "no tensor"),
        (save(good | {"lm_head.weight": head[1:]}), 400, "misshapen: lm_head.weight"),
        (save(good | {"module.lm_head.weight": head}), 400, "unexpected: module.lm_head.weight"),
        (save(good | {"lm_head.weight": head.long()}), 400, "floating"),
        (save(good | {"lm_head.weight": head.to(torch.float8_e4m3fn)}), 400, "lacks its scales"),
        (save(good | {"lm_head.weight": head.sqrt()}), 400, "lm_head.weight is not finite"),
        (save(good | {"lm_head.weight": 1e300 * head.double()}), 400, "not finite in torch.float32"),
        (save({"large": torch.zeros(2 << 20)}), 413, "--max-update-bytes"),
        (iter([save({"large": torch.zeros(2 << 20)})]), 413, "--max-update-bytes"),
    ]:
        assert_refused(server.call("/update_weights", body), status, cause)
    assert_refused(server.call("/update_weights?updateid=1", save(good)), 400, "updateid")
    with pytest.raises(ValueError, match="twice, with different values"):
        push_weights(server.url, [*good.items(), (NORM, original.model.norm.weight)])
    with pytest.raises(ValueError, match="push_adapter"):
        push_weights(server.url, peft_model(server.folder, target_parameters=None))
    assert assert_serves(server, original) == version


def test_parts_take_effect_together_or_not_at_all(server, original):
    version = assert_serves(server, original)
    part = save(new_norm(original))

    abandoned = start_update(server)
    assert server.call(f"/update_weights?update_id={abandoned}", part)[0] == 200
    spoilt = start_update(server)
    assert len(server.uploads()) == 1
    assert_refused(server.call(f"/finish_weight_update?update_id={abandoned}"), 409, "not open")
    assert_refused(server.call(f"/finish_weight_update?update_id={spoilt}"), 409, "no parts")

    assert server.call(f"/update_weights?update_id={spoilt}", part)[0] == 200
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        headers = {"Authorization": f"Bearer {server.key}", "Content-Length": len(part)}
        connection.request("POST", f"/update_weights?update_id={spoilt}", part[:-9], headers)
        until(lambda: len(list(server.uploads()[0].iterdir())) == 2)
        assert_refused(server.call(f"/finish_weight_update?update_id={spoilt}"), 409, "still arriving")
    until(lambda: not server.uploads())
    assert_refused(server.call(f"/finish_weight_update?update_id={spoilt}"), 409, "not open")

    with pytest.raises(ValueError, match="413"):  # the limit is on their sum
        push_weights(server.url, ((str(number), torch.zeros(1 << 20)) for number in range(3)), part_bytes=1)
    assert assert_serves(server, original) == version


@pytest.mark.slow
def test_a_part_too_many_ends_its_update(server, original):
    version = assert_serves(server, original)
    part = save(new_norm(original))
    update_id = start_update(server)
    for _ in range(MAX_PARTS):
        assert server.call(f"/update_weights?update_id={update_id}", part)[0] == 200
    assert_refused(server.call(f"/update_weights?update_id={update_id}", part), 413, "at most 4,096 parts")
    assert_refused(server.call(f"/finish_weight_update?update_id={update_id}"), 409, "not open")
    assert assert_serves(server, original) == version


def test_an_upload_too_many_is_refused_until_the_others_end(server, original):
    body = save(new_norm(original))
    update_id = start_update(server)
    assert server.call(f"/update_weights?update_id={update_id}", body)[0] == 200
    with ExitStack() as stack:
        for _ in range(MAX_OPEN_UPLOADS):
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            headers = {"Authorization": f"Bearer {server.key}", "Content-Length": len(body)}
            connection.request("POST", "/update_weights", body[:-9], headers)
        until(lambda: len(server.uploads()) == MAX_OPEN_UPLOADS + 1)
        for route in ("/update_weights", "/update_adapter?lora_name=a", f"/finish_weight_update?update_id={update_id}"):
            assert_refused(server.call(route, body), 429, "4 updates are arriving or waiting")
    until(lambda: len(server.uploads()) == 1)
    assert server.call("/update_weights", body)[0] == 200
    assert server.call(f"/finish_weight_update?update_id={update_id}")[0] == 200


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("num_values", [1 << 10, 1 << 19], ids=["as the file closes", "in a write"])
def test_a_disk_without_room_refuses_the_update_and_keeps_none_of_it(server, original, num_values):
    """A limit on the size of the HTTP process's files makes its writes fail as they do on a full disk."""
    version = assert_serves(server, original)
    body = save({"large": torch.zeros(num_values, dtype=torch.bfloat16)})
    (http_process,) = psutil.Process(server.process.pid).children()
    limits = resource.prlimit(http_process.pid, resource.RLIMIT_FSIZE)
    update_id = start_update(server)
    resource.prlimit(http_process.pid, resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        for route in ("/update_weights", f"/update_weights?update_id={update_id}", "/update_adapter?lora_name=a"):
            assert_refused(server.call(route, body), 507, "TMPDIR on a disk with room")
    finally:
        resource.prlimit(http_process.pid, resource.RLIMIT_FSIZE, limits)
    assert not server.uploads()
    assert assert_serves(server, original) == version


def test_an_upload_may_outlast_the_client_timeout_while_others_are_served(server, original):
    body = save({NORM: original.model.norm.weight.detach()}, metadata={"padding": " " * (5 << 20)})

    def slowly():
        for start in range(0, len(body), 1 << 20):
            yield body[start : start + (1 << 20)]
            assert server.call("/health", method="GET")[0] == 200
            time.sleep(0.45)

    assert server.call("/update_weights", slowly())[0] == 200


def test_a_pause_ends_running_requests_and_holds_new_ones_for_the_new_weights(server):
    model = trained(server.folder)
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(server.generate, [1], logprobs=0, **ENDLESS)
        until(lambda: server.gauge("choices_running") == 1)
        assert server.call("/pause") == (200, {"status": "paused"})
        (choice,) = running.result()["choices"]
        assert choice["finish_reason"] == "abort"
        assert 0 < len(choice["token_ids"]) == len(choice["logprobs"]["content"])

        held = pool.submit(assert_serves, server, model)
        until(lambda: server.gauge("choices_waiting") == 1)
        version = push_weights(server.url, model)
        assert server.call("/is_paused", method="GET") == (200, {"is_paused": True})
        assert not held.done()
        assert server.call("/resume") == (200, {"status": "resumed"})
        assert held.result() == version
    assert_refused(server.call("/pause?mode=later"), 400, "'keep'")
    assert server.call("/is_paused", method="GET") == (200, {"is_paused": False})


def test_an_adapter_is_replaced_under_its_name(server, original, tmp_path):
    base_version = assert_serves(server, original)
    ours = randomise(lora.add(load_model(server.folder, device="cpu"), rank=4))
    lora.save(ours, tmp_path / "ours")
    of_peft = peft_model(server.folder, target_parameters=None)
    folder = save_adapter(server.folder, tmp_path / "saved", seed=5)
    for adapter, reference in [
        (ours, loaded_by_peft(server.folder, tmp_path / "ours")),
        (of_peft, of_peft),
        (folder, loaded_by_peft(server.folder, folder)),
    ]:
        version = push_adapter(server.url, "team/policy 雪", adapter)
        assert assert_serves(server, reference, "team/policy 雪") == version
    assert served_names(server) == ["tiny", "team/policy 雪"]
    assert assert_serves(server, original) == base_version

    model = trained(server.folder)
    model.save_pretrained(tmp_path / "base")
    assert push_weights(server.url, model) == version + 1
    assert assert_serves(server, loaded_by_peft(tmp_path / "base", folder), "team/policy 雪") == version + 1


def test_an_adapter_by_path_outlives_its_folder_until_it_is_unloaded(server, tmp_path):
    folder = save_adapter(server.folder, tmp_path / "adapter")
    body = {"lora_name": "a", "lora_path": str(folder)}
    assert server.call("/v1/load_lora_adapter", body)[0] == 200
    assert_serves(server, loaded_by_peft(server.folder, folder), "a")
    reference = loaded_by_peft(server.folder, save_adapter(server.folder, folder, seed=1))
    assert_refused(server.call("/v1/load_lora_adapter", body), 400, "load_inplace")
    _, answer = server.call("/v1/load_lora_adapter", body | {"load_inplace": True})
    shutil.rmtree(folder)
    assert assert_serves(server, reference, "a") == answer["version"]
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "a"})[0] == 200
    assert server.call("/inference/v1/generate", {"model": "a", "token_ids": [1]})[0] == 404
    for name in ("a", "tiny"):
        assert server.call("/v1/unload_lora_adapter", {"lora_name": name})[0] == 404


@pytest.mark.integration
def test_an_adapter_too_many_is_refused_while_one_may_be_replaced(server, tmp_path):
    folder = save_adapter(server.folder, tmp_path)

    def load(name, **options):
        return server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **options})

    for number in range(MAX_ADAPTERS):
        assert load(str(number))[0] == 200
    assert_refused(load("more"), 400, "256 adapters are loaded")
    with pytest.raises(ValueError, match="256 adapters are loaded"):
        push_adapter(server.url, "more", folder)
    assert load("0", load_inplace=True)[0] == 200
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "0"})[0] == 200
    assert load("more")[0] == 200


def test_a_bad_adapter_leaves_the_earlier_one(server, tiny, tmp_path):
    folder = save_adapter(server.folder, tmp_path / "good")
    version = push_adapter(server.url, "a", folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    config = (folder / "adapter_config.json").read_text()
    not_finite = {key: tensor.log() for key, tensor in tensors.items()}
    for body, cause in [
        (save(tensors), "under the key 'adapter_config'"),
        (save(tensors, {"adapter_config": "{"}), "adapter_config.json"),
        (save(tensors, {"adapter_config": '{"use_dora": true}'}), "DoRA"),
        (save(tensors, {"adapter_config": config})[:-1], "the body is not a whole safetensors file"),
        (save(not_finite, {"adapter_config": config}), "finite"),
        (save(dict(list(tensors.items())[1:]), {"adapter_config": config}), "missing"),
    ]:
        outcome = server.call("/update_adapter?lora_name=a", body)
        assert_refused(outcome, 400, cause)
        assert "twinpass-update" not in outcome[1]["error"]["message"]

    pickled = shutil.copytree(folder, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tensors, pickled / "adapter_model.bin")
    for changes, cause in [
        ({"lora_path": str(pickled)}, "never read"),
        ({"lora_path": "no-such/folder"}, "/update_adapter"),
        ({"lora_path": "a\0"}, "no folder"),
        ({"lora_name": "tiny"}, "the model's name"),
        ({"lora_name": "\ud800"}, "lora_name"),
    ]:
        body = {"lora_name": "a", "lora_path": str(folder), "load_inplace": True} | changes
        assert_refused(server.call("/v1/load_lora_adapter", body), 400, cause)
    assert served_names(server) == ["tiny", "a"]
    assert assert_serves(server, loaded_by_peft(server.folder, folder), "a") == version


def test_nccl_is_refused_with_the_way_that_works(sampler):
    assert_refused(sampler.call("/init_weight_transfer_engine", {"init_info": {}}), 400, "/update_weights")
    result = CliRunner().invoke(app, ["serve", "unused", "--weight-transfer-config", '{"backend": "nccl"}'])
    assert "--enable-weight-updates" in str(result.exception)
    assert "/update_weights" in str(result.exception)
