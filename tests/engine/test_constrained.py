"""Random weights write noise, so any order in these replies comes from the grammar."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

import headrace
from headrace.engine.request import Request
from headrace.engine.sampler import SamplingParams
from headrace.text.grammar import from_json_schema


class Gate(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: Annotated[str, Field(min_length=1, max_length=5)]
    state: Literal["open", "fermé", "水 門"]
    flows: Annotated[list[Annotated[int, Field(ge=-5, le=300)]], Field(min_length=1, max_length=2)]


@pytest.mark.parametrize("model", ["qwen3moe", "mixtral"], ids=["BPE", "SentencePiece"])
def test_replies_fit_their_schema(tiny, model):
    grammar, replies = from_json_schema(Gate.model_json_schema()), set()
    with headrace.load(tiny.gguf(model), device="cpu", context=256) as engine, engine.session() as session:
        prompt = engine.tokenizer.encode("A gate:")
        for seed in range(4):
            sampling = SamplingParams(temperature=1, top_k=40 * (seed % 2), seed=seed)
            _, *tokens, end = session.answer(Request(prompt, sampling=sampling, grammar=grammar))
            reply = "".join(token.text for token in tokens)
            assert end.reason == "stop_token"
            assert Gate.model_validate_json(reply).model_dump() == json.loads(reply)
            replies.add(reply)
    assert len(replies) == 4
