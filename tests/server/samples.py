"""A tool, and what Qwen3.5 generates to call it."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
ASK = [{"role": "user", "content": "Rain?"}]


def call_text(name="weather", parameter="city", value="Zürich"):
    argument = f"<parameter={parameter}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{argument}\n</function>\n</tool_call>"


CALLING = f"Hm.\n</think>\n\nLet me see.\n\n{call_text()}\n{call_text(value='Oslo')}"
