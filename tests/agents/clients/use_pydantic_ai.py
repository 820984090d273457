"""Asks through pydantic-ai, and prints the answers as JSON. The argument names the provider."""

import json
import os
import sys
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput


class Settings(BaseModel):
    port: int


def read_file(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


model, task = f"{sys.argv[1]}:local", os.environ["TASK"]
agent = Agent(model, tools=[read_file])
first = agent.run_sync(task)
second = agent.run_stream_sync("What was the port number?", message_history=first.all_messages())
answers = {"tool": first.output, "second turn": second.get_output()}
answers["structured"] = Agent(model, output_type=Settings).run_sync("The port is 7431.").output.model_dump()
if sys.argv[1] != "anthropic":  # for which it allows this only with models that it knows
    answers["structured, after a tool"] = agent.run_sync(
        task, output_type=NativeOutput(Settings)
    ).output.model_dump()
print(json.dumps(answers))
