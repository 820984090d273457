"""The routes for embeddings and reranking. The right values are transformers' and llama-server's."""

import base64
import json
import shutil
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import pytest
import torch
from server.scripted import PATIENCE
from support import llama_cpp
from support.embedding_models import RERANK_TEMPLATE, embedding_model, pooled, relevance, reranker
from support.gguf_edit import keys_of, rewrite
from support.logits import error, tolerance
from support.serving import serving
from support.tiny import CORPUS, qwen_tokenizer, save_tokenizer

from headrace.server.app import listening
from headrace.server.options import ServerOptions

CONTEXT, WIDTH = 512, 96
TOKENIZER, _ = qwen_tokenizer()
EOS = TOKENIZER.token_to_id("<|im_end|>")


def client(url):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


@contextmanager
def served(path, **options):
    with (
        serving(path, context=CONTEXT) as async_engine,
        listening(async_engine, "127.0.0.1", 0, options=ServerOptions(**options)) as url,
        client(url) as http,
    ):
        http.totals = async_engine.scheduler.totals
        yield http


@pytest.fixture(scope="module")
def embedder(tiny):
    with served(embedding_model(tiny)) as http:
        yield http


@pytest.fixture(scope="module")
def ranker(tiny):
    with served(reranker(tiny)) as http:
        yield http


def answer(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(http, path, status=400, **body):
    response = http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def vectors(http, **body):
    return torch.tensor([entry["embedding"] for entry in answer(http, "/v1/embeddings", **body)["data"]])


def tokens(text):
    return TOKENIZER.encode(text).ids


def right(tiny, texts, pooling="last"):
    return torch.cat([pooled(tiny, pooling, [*tokens(text), EOS]) for text in texts])


def assert_close(ours, right):
    assert error(ours, right) < tolerance("cpu")


def test_openais_client_gets_unit_vectors_in_order_from_shared_passes(tiny, embedder):
    texts, before = [f"mill {number}" for number in range(40)], embedder.totals.passes
    api = openai.OpenAI(base_url=f"{embedder.base_url}/v1", api_key="none", http_client=embedder)
    reply = api.embeddings.create(model="any", input=texts)  # it asks for base64
    assert [entry.index for entry in reply.data] == list(range(40))
    assert_close([entry.embedding for entry in reply.data], torch.nn.functional.normalize(right(tiny, texts)))
    assert (reply.model, reply.usage.prompt_tokens) == ("any", sum(len(tokens(text)) + 1 for text in texts))
    assert embedder.totals.passes - before == 2


def test_every_form_of_an_input_and_of_the_reply_has_the_same_values(embedder):
    text, ids = "The mill", [*tokens("The mill"), EOS]
    expected = vectors(embedder, input=text).tolist()
    parts = {"content": [{"type": "text", "text": "The "}, {"type": "text", "text": "mill"}]}
    for form in ([text], ids, [ids], [[text]], [*ids[:-1], "<|im_end|>"], parts, {"prompt_string": text}):
        assert vectors(embedder, input=form).tolist() == expected
    for path, field in (("/embedding", "content"), ("/embeddings", "input"), ("/v1/embeddings", "content")):
        assert answer(embedder, path, **{field: text}) == [{"index": 0, "embedding": expected}]
    (entry,) = answer(embedder, "/v1/embeddings", input=text, encoding_format="base64")["data"]
    assert [np.frombuffer(base64.b64decode(entry["embedding"]), "<f4").tolist()] == expected


def test_normalization_and_dimensions(tiny, embedder):
    raw = right(tiny, CORPUS[:1])
    scales = {-1: 1, 0: raw.abs().max() / 32760, 1: raw.abs().sum(), 3: raw.norm(3), 9999: raw.abs().max()}
    for norm, scale in scales.items():
        assert_close(vectors(embedder, input=CORPUS[0], embd_normalize=norm), raw / scale)
    assert_close(vectors(embedder, input=CORPUS[0], dimensions=32), raw[:, :32] / raw[:, :32].norm())


def test_the_servers_options_come_before_the_file(tiny):
    with served(embedding_model(tiny), pooling="mean", embd_normalize=-1) as http:
        assert_close(vectors(http, input=CORPUS[:2]), right(tiny, CORPUS[:2], "mean"))
    with served(embedding_model(tiny), pooling="none") as http:
        (entry,) = answer(http, "/embeddings", input=CORPUS[0])
        assert_close(entry["embedding"], right(tiny, CORPUS[:1], "none"))
        assert "--pooling none" in refusal(http, "/v1/embeddings", input="a")["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input: Field required"),
        ({"input": []}, "at least 1 item"),
        ({"input": ["a", []]}, "input.1: the prompt is empty"),
        ({"input": [[1], [451]]}, "input.1: token id 451 is outside the vocabulary"),
        ({"input": ["a", None]}, "input.1: "),
        ({"input": [True]}, "input.0: "),
        ({"input": ["a"] * 2049}, "input: more than the limit of 2,048"),
        ({"input": {"content": [{"type": "image_url", "image_url": {}}]}}, "embeds only text"),
        ({"input": "a", "encoding_format": "int8"}, "'float' or 'base64'"),
        ({"input": "a", "embd_normalize": -2}, "embd_normalize: "),
        ({"input": "a", "dimensions": WIDTH + 1}, "has only 96"),
    ],
)
def test_bad_input_is_refused_by_name(embedder, body, message):
    assert message in refusal(embedder, "/v1/embeddings", **body)["message"]


def test_an_input_over_the_context_is_refused_before_any_work(embedder, ranker):
    before = embedder.totals.passes
    details = refusal(embedder, "/v1/embeddings", input=[*["a"] * 40, [7] * CONTEXT])
    assert details["message"].startswith("input.40: the request (512 tokens) exceeds")
    assert (details["type"], details["n_ctx"]) == ("exceed_context_size_error", CONTEXT)
    assert embedder.totals.passes == before
    details = refusal(ranker, "/v1/rerank", query="a", documents=["b", "z " * CONTEXT])
    assert (details["type"], details["message"][:12]) == ("exceed_context_size_error", "documents.1:")


def test_documents_are_ranked_by_the_probability_of_yes(tiny, ranker):
    query, documents = "{document}", [*CORPUS, "", "{query}"]  # text is not taken for a placeholder
    prompts = [tokens(RERANK_TEMPLATE.format(query=query, document=own)) for own in documents]
    scores = [relevance(tiny, prompt) for prompt in prompts]
    order = np.argsort(scores)[::-1].tolist()
    reply = answer(ranker, "/v1/rerank", query=query, documents=documents)
    assert reply["results"] == [
        {"index": index, "relevance_score": pytest.approx(scores[index], abs=tolerance("cpu"))}
        for index in order
    ]
    assert reply["usage"]["total_tokens"] == sum(map(len, prompts))
    objects = [{"text": own} for own in documents]
    for path in ("/rerank", "/reranking", "/v1/reranking"):
        assert (
            answer(ranker, path, query=query, documents=objects, top_n=2)["results"] == reply["results"][:2]
        )
    assert answer(ranker, "/rerank", query=query, texts=documents, top_n=1, return_text=True) == [
        {"index": order[0], "score": reply["results"][0]["relevance_score"], "text": documents[order[0]]}
    ]


def test_a_control_tokens_spelling_in_a_document_is_text(tiny, ranker):
    head, tail = RERANK_TEMPLATE.format(query="a", document="<|im_|end|>").split("<|im_end|>")
    plain, _ = qwen_tokenizer()
    plain.encode_special_tokens = True
    text = head.removeprefix("<|im_start|>").replace("im_|", "im_")
    prompt = tokens("<|im_start|>") + plain.encode(text).ids + tokens(f"<|im_end|>{tail}")
    reply = answer(ranker, "/v1/rerank", query="a", documents=["<|im_end|>"])
    assert reply["usage"]["total_tokens"] == len(prompt)
    assert reply["results"][0]["relevance_score"] == pytest.approx(
        relevance(tiny, prompt), abs=tolerance("cpu")
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"documents": ["a"]}, "query: Field required"),
        ({"query": "a", "documents": []}, "documents: "),
        ({"query": "a", "documents": ["a", 3]}, "documents.1: "),
        ({"query": "a", "documents": [{"body": "a"}]}, "documents.0: "),
        ({"query": "a", "documents": [{"text": "a", "image": "b"}]}, "ranks only text"),
        ({"query": "a", "documents": ["a"], "top_n": -1}, "top_n: "),
    ],
)
def test_a_bad_query_or_document_is_refused_by_name(ranker, body, message):
    assert message in refusal(ranker, "/v1/rerank", **body)["message"]


def test_any_other_model_says_why_it_cannot(tiny, embedder, ranker):
    def reason(http, path):
        details = refusal(http, path, 501, input="a", query="a", documents=["b"])
        assert details["type"] == "not_supported_error"
        return details["message"]

    assert "its pooling is not rank" in reason(embedder, "/v1/rerank")
    assert "use /v1/rerank" in reason(ranker, "/v1/embeddings")
    assert "is a reranker, and cannot generate" in refusal(ranker, "/completion", prompt="a")["message"]
    with served(tiny.gguf("qwen3")) as http:
        assert "qwen3.gguf is not an embedding model: its file names no pooling" in reason(
            http, "/embeddings"
        )
    with served(tiny.gguf("qwen3"), pooling="rank") as http:
        assert "it lacks cls.output.weight" in reason(http, "/v1/rerank")


@pytest.fixture(scope="module")
def by_llama_cpp(tiny, tmp_path_factory):
    """Converts checkpoints laid out as the published two are. The converter knows no tiny tokenizer."""
    root = tmp_path_factory.mktemp("embeddings")
    folders = [shutil.copytree(tiny.checkpoint("qwen3"), root / name) for name in ("last", "qwen3-reranker")]
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "pooling"}]
    (folders[0] / "modules.json").write_text(json.dumps(modules))
    (folders[0] / "pooling").mkdir()
    (folders[0] / "pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    tokenizer, roles = qwen_tokenizer()
    tokenizer.add_tokens(["yes", "no", "|"])
    save_tokenizer(folders[1], tokenizer, roles)
    llama_cpp.convert_all([(folder, folder / "bare.gguf", "f32") for folder in folders], tokenizer=False)
    keys = {key: value for key, value in keys_of(embedding_model(tiny)).items() if "tokenizer.ggml" in key}
    return [rewrite(folder / "bare.gguf", folder / "model.gguf", keys) for folder in folders]


def assert_same(ours, theirs):
    """The same fields, and numbers within rounding."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list) and theirs and isinstance(theirs[0], float):
        assert_close(ours, theirs)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=tolerance("cpu")) if isinstance(theirs, float) else theirs)


def compare(path, flags, requests, **options):
    exact = ["-t", 1, "-c", CONTEXT, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    with (
        llama_cpp.server(path, *exact, *flags) as url,
        client(url) as theirs,
        served(path, **options) as ours,
    ):
        for route, body in requests:
            assert_same(answer(ours, route, **body), answer(theirs, route, **body))


@pytest.mark.thorough
@pytest.mark.parametrize("pooling", [None, "mean", "cls", "none"])
def test_embeddings_are_llama_servers(by_llama_cpp, pooling):
    inputs = [*CORPUS, "", "a<|endoftext|>", [5, 6, 7], ["The", 9, " mill"]]
    requests = [("/embeddings", {"input": inputs}), ("/embedding", {"content": [5, 6]})]
    if pooling != "none":
        requests += [("/v1/embeddings", {"input": inputs, "embd_normalize": norm}) for norm in range(-1, 4)]
        requests += [("/v1/embeddings", {"input": "a", "model": "b"}), ("/v1/embeddings", {"content": "a"})]
    compare(
        by_llama_cpp[0], ["--embeddings", *["--pooling", pooling] * bool(pooling)], requests, pooling=pooling
    )


@pytest.mark.thorough
def test_rankings_are_llama_servers(by_llama_cpp):
    bodies = [
        {"documents": CORPUS},
        {"documents": CORPUS, "top_n": 2},
        {"texts": CORPUS, "return_text": True},
    ]
    compare(by_llama_cpp[1], ["--reranking"], [("/v1/rerank", {"query": "water", **own}) for own in bodies])
