"""The body and the response of vLLM's /inference/v1/generate, which takes token ids and returns token ids."""

import uuid
from typing import Any

from pydantic import Field

from ..messages import ChoiceDelta, Failure, Job, ServerSettings
from .engine_client import ApiError
from .logprob_shapes import token_logprobs
from .request_bodies import RequestBody, TopLogprobCount
from .responses import ResponseWriter
from .strict_json import is_unset

# The parameters that stand beside `sampling_params`. All others stand inside it.
_OUTER_PARAMS = {"model", "token_ids", "request_id", "stream", "stream_options", "cache_salt", "return_token_ids"}
# These shape a text, vLLM's internal messages or its record of routed experts, none of which the answer has.
_IGNORED_SAMPLING_PARAMS = {
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
    "output_kind",
    "routed_experts_prompt_start",
}
_MAX_REQUEST_ID_LENGTH = 256  # every chunk of a stream repeats it


class TokenBody(RequestBody):
    """The body of POST /inference/v1/generate, with the entries of its `sampling_params` as fields of their own."""

    token_ids: list[int] = Field(fail_fast=True)
    request_id: str = Field(default_factory=lambda: uuid.uuid4().hex, max_length=_MAX_REQUEST_ID_LENGTH)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: TopLogprobCount | None = None

    @classmethod
    def _flatten(cls, entries: dict[str, Any], settings: ServerSettings) -> dict[str, Any]:
        params = {name: value for name, value in entries.items() if not is_unset(value)}
        sampling_params = params.pop("sampling_params", {})
        if not isinstance(sampling_params, dict):
            raise ApiError(Failure(400, "sampling_params must be a JSON object", param="sampling_params"))
        for name in cls.model_fields:
            is_outer = name in _OUTER_PARAMS
            if name in (sampling_params if is_outer else params):
                message = f"{name} belongs {'beside' if is_outer else 'inside'} sampling_params"
                raise ApiError(Failure(400, message, param=name))
        used_params = {name: value for name, value in sampling_params.items() if name not in _IGNORED_SAMPLING_PARAMS}
        return {"model": settings.name} | used_params | params

    @property
    def sampled_logprobs(self) -> int | None:
        return self.logprobs

    def to_job(self) -> Job:
        return self._make_job([self.token_ids])


class TokenWriter(ResponseWriter):
    """Writes the answer of /inference/v1/generate."""

    _body: TokenBody

    @property
    def _shows_token_ids(self) -> bool:
        return True

    def _identity(self) -> dict[str, Any]:
        return {"request_id": self._body.request_id}

    def _content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        return {} if delta.logprobs is None else {"logprobs": token_logprobs(delta.logprobs)}
