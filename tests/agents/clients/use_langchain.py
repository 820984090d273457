"""Asks through LangChain, and prints the answers as JSON. The argument names the API."""

import json
import os
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

OPTIONS = {
    "default": {},
    "responses": {"use_responses_api": True},
    "stored responses": {"use_responses_api": True, "use_previous_response_id": True},
}


class Settings(BaseModel):
    port: int


def read_file(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


model = ChatOpenAI(model="local", **OPTIONS[sys.argv[1]])
agent = create_agent(model, [read_file])
first = agent.invoke({"messages": [("user", os.environ["TASK"])]})["messages"]
second = agent.invoke({"messages": [*first, ("user", "What was the port number?")]})["messages"]
*_, settings = model.with_structured_output(Settings).stream("The port is 7431. Give it as JSON.")
print(
    json.dumps({"tool": first[-1].text, "second turn": second[-1].text, "structured": settings.model_dump()})
)
