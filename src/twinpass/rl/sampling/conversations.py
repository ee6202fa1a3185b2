"""Between the messages of an RL run and their tokens: prompts, sampled turns, and tools' results."""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from ...chat import ChatTemplate, ToolResultWriter, TurnReader, normalise_messages
from ...chat.marks import check_context
from ...chat.turn_ends import find_turn_ends
from ..episodes import Messages
from .rollout_settings import RolloutSettings
from .tools import Toolbox, Tools

logger = logging.getLogger(__name__)

_MAX_FORMATS = 256  # that are kept, since each record may have tools of its own
# transformers reads these options itself, so a template need not name them. Tools that it drops are refused.
_RENDERING_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template", "tools")


class ConversationFormat:
    """A chat template with one set of tools and options.

    A record may list the schemas of its own tools, under "tools" in `template_kwargs`. If the run has functions, those
    schemas choose among them. If it has none, the model's calls are parsed for the rewards, and are not run.
    """

    def __init__(self, tokenizer: Any, toolbox: Toolbox, template_kwargs: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        tools = None if template_kwargs.get("tools") else toolbox.schemas
        self._template = ChatTemplate(tokenizer, tools=tools, template_kwargs=template_kwargs)
        self.stop_token_ids = find_turn_ends(self._template.for_whole_turns()).token_ids
        self.unused_options = [
            name for name in template_kwargs if name not in _RENDERING_OPTIONS and name not in self._template.source
        ]

        self.tool_names: list[str] = []  # of the functions that the model may call
        self._result_writer: ToolResultWriter | None = None
        self._reader: TurnReader | None = None
        if toolbox.functions:
            self.tool_names = [_tool_name(schema, toolbox) for schema in self._template.tools or ()]
            self._result_writer = ToolResultWriter(self._template)
            self._reader = TurnReader(self._template)
        # As in TRL, a turn is left whole, with any <think> tags, unless there are tools or a response template.
        elif self._template.tools or getattr(tokenizer, "response_template", None):
            try:
                self._reader = TurnReader(self._template)
            except ValueError as error:  # no call has to be run, and a reward can read the text
                _warn_once(f"The rewards get each turn as text, without its reasoning or tool calls apart: {error}")

    def encode_prompt(self, messages: Messages) -> list[int]:
        """Return the tokens up to the start of the assistant's turn, or raise if the template would drop a part."""
        messages = normalise_messages(messages)
        check_context(self._template, messages, learnt=[len(messages)])
        text = self._template.render_prompt(messages)
        _check_unicode(text)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def read_turn(self, token_ids: list[int], *, after: list[int]) -> dict[str, Any]:
        """Return the message of a turn without its end token. `after` are the tokens since the turn before it."""
        if self._reader is None:
            return {"role": "assistant", "content": decode(self._tokenizer, token_ids, skip_special_tokens=True)}
        return self._reader.read(decode(self._tokenizer, token_ids), prompt=decode(self._tokenizer, after))

    def encode_results(
        self, prompt: Messages, turns: Messages, results: Sequence[str], *, end_token_id: int
    ) -> list[int]:
        """Return the tokens from the end of the last of `turns`, whose calls gave `results`, to the next turn."""
        assert self._result_writer is not None
        return self._result_writer.encode([*normalise_messages(prompt), *turns], results, end_token_id=end_token_id)


class PromptRenderer:
    """Turns prompts into token ids, in the format that each one's options give. It needs no model."""

    def __init__(self, tokenizer: Any, settings: RolloutSettings, tools: Tools = None) -> None:
        self.toolbox = Toolbox(tools)
        self.tokenizer = tokenizer
        self._template_kwargs = settings.chat_template_kwargs or {}
        self._formats: dict[str, ConversationFormat] = {}
        if self.toolbox.functions:
            self.format_for(None)  # so that an unfit template is refused at once, and not as the fault of a record

    def __call__(self, content: str | Messages, template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """Return the tokens of a text, or of a conversation up to the start of the assistant's turn."""
        if not isinstance(content, str):
            return self.format_for(template_kwargs).encode_prompt(content)
        if self.toolbox.functions:
            raise ValueError(
                "the prompt is a string, and tools need a conversation; give it as [{'role': 'user', 'content': ...}]"
            )
        return _encode_text(self.tokenizer, content)

    def omissions(self, content: str | Messages, template_kwargs: Mapping[str, Any] | None) -> list[str]:
        """Return the report's words for those options, the run's or the record's, that do nothing for a prompt."""
        if isinstance(content, str):
            has_options = self._template_kwargs or template_kwargs
            return ["Not used, arguments for the chat template beside plain text"] if has_options else []
        unused = self.format_for(template_kwargs).unused_options
        return [f"Not used by the chat template, the argument {name!r}" for name in unused]

    def format_for(self, template_kwargs: Mapping[str, Any] | None) -> ConversationFormat:
        """Return the format of a record with these options, which take precedence over the run's."""
        options = {**self._template_kwargs, **(template_kwargs or {})}
        key = json.dumps(options, default=repr)
        if key not in self._formats:
            if len(self._formats) >= _MAX_FORMATS:
                self._formats.clear()
            self._formats[key] = ConversationFormat(self.tokenizer, self.toolbox, options)
        return self._formats[key]

    @cached_property
    def longest_token(self) -> int:
        """The most characters that one token can stand for."""
        return max(map(len, self.tokenizer.get_vocab()))


def decode(tokenizer: Any, token_ids: list[int], *, skip_special_tokens: bool = False) -> str:
    """Return the text of tokens as the model wrote it."""
    return tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _encode_text(tokenizer: Any, text: str) -> list[int]:
    """Return a text's tokens with no end token added, and with no second BOS if a chat template wrote the first."""
    _check_unicode(text)
    encoding = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    token_ids, is_added = encoding["input_ids"], encoding["special_tokens_mask"]
    if token_ids[-1:] == [tokenizer.eos_token_id] and is_added[-1]:
        del token_ids[-1]
    if token_ids[:2] == [tokenizer.bos_token_id] * 2 and is_added[0]:
        del token_ids[0]
    return token_ids


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode: it has {text[error.start]!r}") from None


def _tool_name(schema: Any, toolbox: Toolbox) -> str:
    function = schema.get("function", schema) if isinstance(schema, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in toolbox.functions:
        raise ValueError(
            f"the prompt's 'tools' have {name!r}, which is none of the run's ({', '.join(toolbox.functions)}); add "
            "that function to tools (--tools), or remove its schema"
        )
    return name
