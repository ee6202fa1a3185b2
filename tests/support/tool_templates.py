"""Small chat templates that write tool calls as each family does, and a tokenizer for them."""

from tests.support.chat import make_tokenizer, template

SCHEMA = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Find things.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string"},
                "count": {"type": "integer"},
                "tags": {"type": "array"},
                "is_exact": {"type": "boolean"},
            },
        },
    },
}


def _each_call(text, *, before="", between="", after=""):
    return (
        "{% if m.tool_calls %}" + before + "{% for call in m.tool_calls %}{% set f = call.function %}" + text
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}"
    )  # fmt: skip


def _each_argument(text):
    return "{% for key, value in f.arguments.items() %}" + text + "{% endfor %}"


_LINE = "{{ '\\n' }}"
_VALUE = "{{ value if value is string else value | tojson }}"
_OBJECT = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
HERMES_CALLS = _each_call("<tool_call>" + _LINE + _OBJECT + _LINE + "</tool_call>", between=_LINE)

TOOL_TEMPLATES = {
    "Hermes": template(calls=HERMES_CALLS),
    "Qwen3.5": template(
        calls=_each_call(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each_argument("<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>"
        )
    ),
    "GLM-4.5": template(
        calls=_each_call(
            "<tool_call>{{ f.name }}"
            + _each_argument("\n<arg_key>{{ key }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>")
            + "</tool_call>"
        )
    ),
    "Llama 3": template(calls=_each_call(_OBJECT.replace("'arguments'", "'parameters'"))),
    "Mistral": template(
        calls=_each_call(_OBJECT.replace("} |", ", 'id': call.id} |"), before="[TOOL_CALLS] [", between=", ", after="]")
    ),
    "Ministral 3": template(calls=_each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "OLMo 3": template(
        calls=_each_call(
            "{{ f.name }}(" + _each_argument("{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}") + ")",
            before="<function_calls>",
            between=_LINE,
            after="</function_calls>",
        )
    ),
    "gpt-oss": template(
        calls=_each_call(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"),
        end="{{ '<|call|>' if m.tool_calls else '<|end|>' }}",
    ),
    # These two write no calls, and only show how they offer tools.
    "Granite 3": template(start="{{ 'Write <|tool_call|> followed by a JSON list.' if tools }}", calls=""),
    "Phi-4-mini": "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
    "{{ '<|turn|>assistant ' if add_generation_prompt else eos_token }}",
}


def tool_tokenizer(chat_template=TOOL_TEMPLATES["Hermes"], kind="bytes"):
    """Return a tokenizer whose tags of calls and results are added tokens that are not special, as Qwen's are."""
    tokenizer = make_tokenizer(chat_template, kind)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<result>", "</result>"])
    return tokenizer


def call(name="look_up", /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
