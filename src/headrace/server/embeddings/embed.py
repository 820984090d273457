"""/v1/embeddings in OpenAI's format, and /embeddings in llama-server's."""

import base64
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictInt, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.admission import in_thread
from headrace.server.embeddings.encoder import Encoder, usage
from headrace.server.json_io import Items, Json, json_response, parsed_body
from headrace.server.options import ServerOptions
from headrace.server.protocol import PromptParts, as_list
from headrace.server.tokenization import encode_parts

INT16_RANGE = 32760  # what `embd_normalize` 0 scales the largest value to


def _as_inputs(given: object) -> object:
    """A list with an id in it is one input."""
    return given if isinstance(given, list) and int not in map(type, given) else [given]


def _as_parts(given: object) -> object:
    """llama-server also takes an input as an object, which is how it gets images."""
    if not isinstance(given, dict):
        return as_list(given)
    content = given.get("content", given.get("prompt_string"))
    texts = [_text_of(part) for part in content] if isinstance(content, list) else [content]
    if given.get("multimodal_data") or not all(isinstance(text, str) for text in texts):
        raise ValueError("this server embeds only text")
    return ["".join(map(str, texts))]


def _text_of(part: object) -> object:
    return part.get("text") if isinstance(part, dict) else None


class EmbeddingsBody(BaseModel):
    input: Annotated[
        Items[Annotated[PromptParts, BeforeValidator(_as_parts)]],
        Field(
            min_length=1, max_length=limits.POOLED_INPUTS, validation_alias=AliasChoices("input", "content")
        ),
        BeforeValidator(_as_inputs),
    ]
    model: Any = None
    encoding_format: Literal["float", "base64"] = "float"
    embd_normalize: StrictInt | None = Field(None, ge=-1, lt=2**31)
    dimensions: StrictInt | None = Field(None, ge=1)
    native: bool = False  # `content` asks for llama-server's format, on any route

    @model_validator(mode="before")
    @classmethod
    def _note_format(cls, fields: Json) -> Json:
        return fields | {"native": "input" not in fields}


async def embed(encoder: Encoder, http: Request, *, openai: bool) -> Response:
    engine, options, pooling = encoder.async_engine.engine, ServerOptions.of(http), encoder.pooling(http)
    name, width = options.model_name(engine), engine.model.loader.width if pooling else 0
    if pooling is None:
        raise HTTPException(
            501,
            f"{name} is not an embedding model: its file names no pooling. Serve a GGUF file of one "
            "such as Qwen3-Embedding, or give --pooling if the file only lacks the key",
        )
    if pooling == "rank":
        raise HTTPException(501, f"{name} is served as a reranker, which gives no embeddings; use /v1/rerank")
    if pooling == "none" and openai:
        raise HeadraceError(
            "OpenAI's format has no place for the vector of each token that --pooling none gives"
        )

    async with parsed_body(http, EmbeddingsBody) as body:
        if (body.dimensions or 0) > width:
            raise HeadraceError(f"dimensions: {name} has only {width}, not {body.dimensions}")
        encode = partial(encode_parts, engine.tokenizer)
        requests = await in_thread(lambda: encoder.requests(pooling, "input", body.input, encode))
    rows = usage(requests)["prompt_tokens"] if pooling == "none" else len(requests)
    limits.check("input", rows * width, limits.EMBEDDING_VALUES, "values in one response")
    embeddings = await encoder.run(http, requests)

    def respond() -> Response:
        norm = options.embd_normalize if body.embd_normalize is None else body.embd_normalize
        results = [
            normalize(own[:, : body.dimensions], -1 if pooling == "none" else norm) for own in embeddings
        ]
        if body.native or not openai:
            return json_response([{"index": i, "embedding": own.tolist()} for i, own in enumerate(results)])
        data = [_openai_entry(i, vector, body.encoding_format) for i, (vector,) in enumerate(results)]
        model = body.model if isinstance(body.model, str) else name
        return json_response({"model": model, "object": "list", "usage": usage(requests), "data": data})

    return await in_thread(respond)


def normalize(rows: np.ndarray, norm: int) -> np.ndarray:
    """Scales each row: for -1 not at all, for 0 to the range of an int16, and otherwise to a p-norm of 1."""
    largest = np.abs(rows).max(-1, keepdims=True).astype(np.float64)
    if norm < 0 or not largest.all():
        return rows
    scaled = rows / largest  # so that no power overflows
    scaled *= 1 / np.linalg.norm(scaled, norm, -1, keepdims=True) if norm else INT16_RANGE
    return np.asarray(scaled, np.float32)


def _openai_entry(index: int, vector: np.ndarray, encoding: str) -> Json:
    entry = {"index": index, "object": "embedding"}
    if encoding == "base64":
        return entry | {"embedding": base64.b64encode(vector.tobytes()), "encoding_format": encoding}
    return entry | {"embedding": vector.tolist()}
