"""Python functions as tools: their schemas, and what the model is told of each call."""

import asyncio
import sys
from functools import partial

import pytest

from twinpass.rl.sampling.tools import Toolbox, ToolCall, ToolResult


def divide(a: int, b: int) -> float:
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


def run(tools, *calls):
    toolbox = Toolbox(tools)
    return toolbox.run([ToolCall(name, arguments, toolbox.functions) for name, arguments in calls])


def test_the_schema_comes_from_the_signature_and_the_docstring():
    (schema,) = Toolbox(f"{__file__}:divide").schemas
    assert schema["function"]["description"] == "Divide two numbers."
    assert schema["function"]["parameters"]["properties"]["b"] == {"type": "integer", "description": "The divisor."}
    assert schema["function"]["parameters"]["required"] == ["a", "b"]


def test_errors_go_to_the_model_as_in_trl():
    def leave():
        """Exit."""
        sys.exit()

    calls = [
        ("divide", {"a": 1, "b": 4}),
        ("divide", {"a": 1, "b": 0}),
        ("divide", {"a": 1}),
        ("add", {}),
        ("leave", {}),
    ]
    assert run([divide, leave], *calls) == [
        ToolResult("0.25"),
        ToolResult("{'error': 'division by zero'}", has_failed=True),
        ToolResult("{'error': \"divide() missing 1 required positional argument: 'b'\"}", has_failed=True),
        ToolResult("{'error': 'Tool add not found.'}", has_failed=True),
        ToolResult("{'error': 'SystemExit'}", has_failed=True),
    ]


def test_a_value_without_a_text_is_an_error_and_each_kind_of_error_is_logged_once(caplog):
    def power(exponent: int):
        """Raise ten to a power.

        Args:
            exponent: The power.
        """
        return 10**exponent

    results = run([power], *[("power", {"exponent": 5000})] * 2, ("unknown", {}))
    assert all(result.has_failed for result in results)
    (record,) = caplog.records
    assert "The tool power raised 'ValueError: Exceeds the limit" in record.getMessage()


def test_async_tools_run_together_and_results_keep_the_order_of_the_calls():
    barrier = asyncio.Barrier(2)  # which also binds itself to the first loop that it meets

    async def meet(word: str) -> str:
        """Wait for another call.

        Args:
            word: What to return.
        """
        await asyncio.wait_for(barrier.wait(), timeout=20)
        if not word:
            raise KeyError("word")
        return word

    async def in_a_notebook():
        return run([meet, divide], ("meet", {"word": "a"}), ("divide", {"a": 4, "b": 2}), ("meet", {"word": ""}))

    for _ in range(2):
        assert [result.text for result in asyncio.run(in_a_notebook())] == ["a", "2.0", "{'error': \"'word'\"}"]


def test_values_become_text_and_arguments_stay_as_written():
    class Shelf:
        def take(self, items: list):
            """Take the last item.

            Args:
                items: The items.
            """
            return items.pop()

    text_parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    arguments = [{"items": [value]} for value in (None, [], "\ud800", [{"type": "image", "id": 1}], text_parts)]
    results = run(Shelf().take, *(("take", entry) for entry in arguments))
    assert [result.text for result in results] == ["None", "[]", "\\ud800", "[{'type': 'image', 'id': 1}]", "a\nb"]
    assert arguments[0] == {"items": [None]}
    with pytest.raises(ValueError, match="the tool take returned an image"):
        run(Shelf().take, ("take", {"items": [[{"type": "image", "image": "..."}]]}))


def without_hints(a):
    """Do nothing.

    Args:
        a: Anything.
    """


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([divide, divide], "two tools are called divide"),
        ([without_hints], "without_hints cannot be described.*type hint"),
        ([lambda: 1], "<lambda> cannot be described.*docstring"),
        ([partial(divide, b=2)], "must be a function or a method"),
        ([{"type": "function"}], "must be a function or a method"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused(tools, message):
    with pytest.raises(ValueError, match=message):
        Toolbox(tools)


def test_names_with_commas_between_are_told_to_repeat_the_flag():
    with pytest.raises(ValueError, match="repeat --tool for each"):
        Toolbox("tools:add,tools:multiply")
