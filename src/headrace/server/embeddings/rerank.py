"""/v1/rerank: scores documents against a query, in Jina's format or that of Text Embeddings Inference."""

import re
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictInt, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from headrace import limits
from headrace.server.admission import in_thread
from headrace.server.embeddings.encoder import Encoder, Input, usage
from headrace.server.json_io import Items, Json, json_response, parsed_body
from headrace.server.options import ServerOptions
from headrace.text.escaping import Escaper

TEMPLATE_KEY = "tokenizer.chat_template.rerank"
_PLACEHOLDER = re.compile(r"\{(query|document)\}")


def _as_text(given: object) -> object:
    """Text may also come as `{"text": ...}`, whole or as a list of pieces."""
    if not isinstance(given, dict):
        return given
    if given.get("image") or given.get("video"):
        raise ValueError("this server ranks only text")
    text = given.get("text", given)
    return "".join(text) if isinstance(text, list) and all(isinstance(one, str) for one in text) else text


_Text = Annotated[str, BeforeValidator(_as_text)]


class RerankBody(BaseModel):
    query: _Text
    documents: Items[_Text] = Field(
        min_length=1, max_length=limits.POOLED_INPUTS, validation_alias=AliasChoices("documents", "texts")
    )
    model: Any = None
    top_n: StrictInt | None = Field(None, ge=0)
    return_text: bool = False
    tei: bool = False  # `texts` asks for the format of Text Embeddings Inference

    @model_validator(mode="before")
    @classmethod
    def _note_format(cls, fields: Json) -> Json:
        return fields | {"tei": "texts" in fields}

    def results(self, scores: list[float]) -> list[Json]:
        """The best first."""
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
        results: list[Json] = [
            {"index": i, "score" if self.tei else "relevance_score": scores[i]} for i in order
        ]
        if self.tei and self.return_text:
            return [result | {"text": self.documents[result["index"]]} for result in results]
        return results


async def rerank(encoder: Encoder, http: Request) -> Response:
    engine = encoder.async_engine.engine
    name, tokenizer = ServerOptions.of(http).model_name(engine), engine.tokenizer
    if encoder.pooling(http) != "rank":
        raise HTTPException(
            501,
            f"{name} is not served as a reranker: its pooling is not rank. Serve a GGUF file of "
            "one such as Qwen3-Reranker, as llama.cpp's converter writes it",
        )
    classifier, template = engine.model.classifier, engine.file.metadata.text(TEMPLATE_KEY, "")
    if not (classifier and template):
        lacking = TEMPLATE_KEY if classifier else "cls.output.weight"
        raise HTTPException(
            501,
            f"{name} cannot rerank: it lacks {lacking}, which llama.cpp's converter writes for a reranker",
        )
    escape = Escaper(tokenizer.reserved_texts, cuts=())  # so that no document can close its own turn

    def encode(pair: Input) -> list[int]:
        texts = dict(zip(("query", "document"), escape(pair), strict=True))
        return tokenizer.encode_escaped(_PLACEHOLDER.sub(lambda found: texts[found[1]], template))

    async with parsed_body(http, RerankBody) as body:
        pairs = [(body.query, document) for document in body.documents]
        requests = await in_thread(lambda: encoder.requests("rank", "documents", pairs, encode))
    states = np.concatenate(await encoder.run(http, requests))
    logits = states @ classifier.read().reshape(-1, states.shape[1]).T  # [documents, classes]
    if not np.isfinite(logits).all():
        raise HTTPException(500, f"{name} gave scores that are not finite; its weights may be damaged")
    results = body.results(_relevance(logits.astype(np.float64)).tolist())
    if body.tei:
        return json_response(results)
    model = body.model if isinstance(body.model, str) else name
    return json_response({"model": model, "object": "list", "usage": usage(requests), "results": results})


def _relevance(logits: np.ndarray) -> np.ndarray:
    """Each row's probability of the first class, which is "yes"."""
    return np.asarray(np.exp(logits[:, 0] - np.logaddexp.reduce(logits, axis=1)))
