"""Embeddings and reranking: the routes that read prompts and generate nothing."""

from functools import partial

from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.server.embeddings.embed import embed
from headrace.server.embeddings.encoder import Encoder
from headrace.server.embeddings.rerank import rerank
from headrace.server.json_io import post


def routes(async_engine: AsyncEngine) -> list[Route]:
    encoder = Encoder(async_engine)
    handlers = {
        partial(embed, encoder, openai=True): ("/v1/embeddings",),
        partial(embed, encoder, openai=False): ("/embeddings", "/embedding"),
        partial(rerank, encoder): ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"),
    }
    return [post(path, handler) for handler, paths in handlers.items() for path in paths]
