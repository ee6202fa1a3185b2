"""The slow work on a command, which other threads do while the engine steps: templates, tokenising, reading files."""

import logging
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import Tensor

from ...engine.input_processor import PromptTooLong
from ...engine.llm import LLM
from ...engine.scheduling.request import Adapter
from ..messages import INTERNAL_ERROR, Failure, Job, LoadAdapter, UpdateWeights, unknown_model
from .generation import Generation
from .logprobs import TokenBytes
from .served_adapters import ServedAdapters
from .updates import read_update

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedWeights:
    """An `UpdateWeights` that is ready to be written."""

    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class CheckedAdapter:
    """A `LoadAdapter` that is ready to be served."""

    name: str
    adapter: Adapter


class Preparer:
    """Makes commands ready for the engine. It changes nothing that is served, and returns a failure for any error."""

    def __init__(self, llm: LLM, adapters: ServedAdapters) -> None:
        self._llm = llm
        self._adapters = adapters
        self._model_token_bytes = TokenBytes(llm.tokenizer)
        self._adapter_token_bytes: WeakKeyDictionary[Adapter, TokenBytes] = WeakKeyDictionary()

    def prepare_job(self, job: Job) -> Generation | Failure:
        """Return the job's generation, or its failure."""
        try:
            # Even a `ValueError` from an adapter counts as internal: it names a folder, which clients must not see.
            adapter = self._adapters.find(job.model)
            if job.is_adapter and adapter is None:  # it was unloaded while the job was on its way
                return unknown_model(job.model)
            return self._make_generation(job, adapter)
        except Exception:
            _log.exception("A request could not be prepared")
            return INTERNAL_ERROR

    def prepare_update(self, control: UpdateWeights | LoadAdapter) -> CheckedWeights | CheckedAdapter | Failure:
        """Return what a trainer has sent, read and checked, or its failure."""
        try:
            if isinstance(control, LoadAdapter):
                return CheckedAdapter(control.name, self._adapters.read(control))
            return CheckedWeights(read_update(self._llm.engine, [Path(file) for file in control.files]))
        except (ValueError, FileNotFoundError, PermissionError) as error:
            return Failure(400, str(error), code="invalid_update")
        except Exception:
            _log.exception("An update could not be read")
            return INTERNAL_ERROR

    def _make_generation(self, job: Job, adapter: Adapter | None) -> Generation | Failure:
        """Return the job's generation, or a failure with status 400 if the client has made a mistake."""
        try:
            return Generation(job, self._llm, adapter, self._token_bytes(adapter))
        except PromptTooLong as error:
            param = "messages" if job.chat else "prompt"
            return Failure(400, str(error), param=param, code="context_length_exceeded")
        except ValueError as error:
            # A message about one parameter begins with its name.
            first_word = str(error).partition(" ")[0]
            param_names = {*job.params, "prompt", "echo", "chat_template_kwargs"}
            return Failure(400, str(error), param=first_word if first_word in param_names else None)

    def _token_bytes(self, adapter: Adapter | None) -> TokenBytes:
        """Return the bytes of the tokens in an adapter's vocabulary, which is the model's unless it carries one."""
        if adapter is None or adapter.tokenizer is None:
            return self._model_token_bytes
        if adapter not in self._adapter_token_bytes:
            self._adapter_token_bytes[adapter] = TokenBytes(adapter.tokenizer)
        return self._adapter_token_bytes[adapter]
