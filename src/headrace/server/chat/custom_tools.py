"""OpenAI's custom tools take free text. Open models know only functions, so they see one with one string."""

from headrace.server.chat.conversation import function_tool, paragraphs
from headrace.server.chat.writer import arguments_text
from headrace.server.json_io import Json
from headrace.text.parts import ToolCall


def custom_tool(name: str, description: str, grammar: object) -> Json:
    match grammar:
        case {"syntax": syntax, "definition": definition}:
            description = paragraphs(
                description, f"The input must match this {syntax} grammar:\n{definition}"
            )
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    return function_tool(name, description, {"properties": {"input": text}, "required": ["input"]})


def custom_input(call: ToolCall) -> str:
    """A model may rename the one argument."""
    match list(call.arguments.values()):
        case [str(text)]:
            return text
    named = call.arguments.get("input")
    return named if isinstance(named, str) else arguments_text(call)
