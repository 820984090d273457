"""A tiny Qwen3 as an embedding model and as a reranker, with transformers' values for both."""

import torch

from headrace.config import POOLINGS
from support.gguf_edit import planned, rewrite

YES, NO = 301, 302  # the tokens whose logits the reranker compares
RERANK_TEMPLATE = "<|im_start|>user\nIs {document} about {query}?<|im_end|>\n<think>"


def embedding_model(tiny, pooling="last"):
    path = tiny.folder / f"qwen3-{pooling}.gguf"
    keys = {"qwen3.pooling_type": POOLINGS.index(pooling), "tokenizer.ggml.add_eos_token": True}
    return path if path.exists() else rewrite(tiny.gguf("qwen3"), path, keys)


def reranker(tiny):
    keys = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": RERANK_TEMPLATE}
    head = planned("cls.output.weight", tiny.model("qwen3").lm_head.weight[[YES, NO]].detach().numpy())
    return rewrite(tiny.gguf("qwen3"), tiny.folder / "qwen3-rank.gguf", keys, [head], ["output.weight"])


def pooled(tiny, pooling, ids):
    """float32 [1, width], or with "none" [tokens, width]."""
    with torch.no_grad():
        (rows,) = tiny.model("qwen3").model(torch.tensor([ids])).last_hidden_state
    return {"none": rows, "mean": rows.mean(0, keepdim=True), "cls": rows[:1], "last": rows[-1:]}[pooling]


def relevance(tiny, ids):
    return tiny.logits("qwen3", ids)[-1, [YES, NO]].softmax(0)[0].item()
