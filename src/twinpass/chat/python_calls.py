"""Reads tool calls in Python's syntax, as OLMo 3 writes them. The text is parsed, and never run."""

import ast
import json
import warnings
from typing import Any

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class _JSONConstants(ast.NodeTransformer):
    """Turns the names of JSON's constants into their values, since templates write arguments as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def parse_python_calls(text: str) -> list[dict[str, Any]]:
    """Return the name and arguments of each line such as `add(a=1, b=2)`, or raise a ValueError."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes in strings
            statements = ast.parse(text).body
    except (SyntaxError, MemoryError) as error:  # the parser raises the second for deep nesting
        raise ValueError(f"the calls are not Python: {error}") from None
    return [_read_call(statement) for statement in statements]


def _read_call(statement: ast.stmt) -> dict[str, Any]:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError("a line is not a call with keyword arguments")
    arguments = {keyword.arg: ast.literal_eval(_JSONConstants().visit(keyword.value)) for keyword in call.keywords}
    if None in arguments or len(arguments) < len(call.keywords):
        raise ValueError("an argument has no name of its own")
    return {"name": ast.unparse(call.func), "arguments": json.loads(json.dumps(arguments))}  # JSON's types alone
