"""Trained models, from their checkpoints and from llama.cpp's converter. Run with `pytest -m granite -s`."""

import inspect
import json
import re
import sys
import textwrap

import pytest
import torch
from cli.test_serve import started
from server.samples import WEATHER
from support import ik_llama_cpp, llama_cpp
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.granite import GRANITE_4, REPOSITORY, TEXT, cached, granite_4, q4_k_m

import headrace
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_writer import PlannedTensor
from headrace.formats.types import Type

pytestmark = pytest.mark.granite

TRIMMED_VOCABULARY = 2048


def first_layer(out):
    """Small enough to carry to a machine that has a GPU but no network."""
    whole = q4_k_m()
    keys = keys_of(whole)
    tokens = keys["tokenizer.ggml.tokens"][:TRIMMED_VOCABULARY]
    known = set(tokens)
    merges = [merge for merge in keys["tokenizer.ggml.merges"] if merge.replace(" ", "") in known]
    changes = {
        "granitemoe.block_count": 1,
        "granitemoe.vocab_size": TRIMMED_VOCABULARY,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": keys["tokenizer.ggml.token_type"][:TRIMMED_VOCABULARY],
        "tokenizer.ggml.merges": merges,
    }
    with GgufFile(whole) as file:
        table = file.tensors["token_embd.weight"]
        rows = table.bytes.reshape(table.shape[0], -1)[:TRIMMED_VOCABULARY]
        trimmed = PlannedTensor(table.name, (len(rows), table.shape[1]), table.type, lambda: [rows])
        later = [name for name in file.tensors if re.match(r"blk\.[1-9]", name)]
        return rewrite(whole, out, changes, add=[trimmed], drop=later)


def test_it_answers_from_the_hub():
    command = ["run", REPOSITORY, "-p", "What is the capital of France?", "--temp", 0, "-n", 16]
    assert "Paris" in llama_cpp.run(sys.executable, "-m", "headrace", *command)


def test_q4_k_m_agrees_with_llama_cpp(tmp_path):
    model, text, base = q4_k_m(), tmp_path / "text", tmp_path / "base"
    text.write_text(TEXT)
    flags = ["-m", model, "-c", 512, "--kl-divergence-base", base]
    llama_cpp.run(llama_cpp.tool("llama-perplexity"), *flags, "-f", text, "--chunks", 4, "-t", 1)
    for products in ("fp16", "int8", "auto"):
        command = ["perplexity", *flags, "--kl-divergence", "--products", products]
        report = llama_cpp.run(sys.executable, "-m", "headrace", *command)
        divergence, same_top = (
            re.search(rf"{name}:\s+([\d.]+)", report)[1] for name in ("Mean KLD", "Same top p")
        )
        print(f"--products {products}: mean KLD {divergence}, same top token {same_top}%")
        assert float(divergence) <= 0.02
        assert float(same_top) >= 92


def compare(name, right, ours):
    """Returns the mean KL divergence of two sets of logits, and how often their top tokens agree."""
    right, ours = (torch.as_tensor(logits).double().log_softmax(1) for logits in (right, ours))
    divergence = (right.exp() * (right - ours)).sum(1).mean().item()
    same_top = (right.argmax(1) == ours.argmax(1)).double().mean().item()
    print(f"{name}: mean KLD {divergence:.1e}, same top token {same_top:.1%}")
    return divergence, same_top


IK_MIXES = {  # the trellis types, IQ4_KSS and IQ2_KL take long to make, so they get a few layers
    "IQ4_KS": r"\.[5-7].ffn_down=iq4_kss ffn_(up|gate)=iq3_ks attn_q=iq5_ks attn_k=iq6_k attn_v=q6_0",
    "IQ4_K_R4": "ffn_down=iq5_k_r4 ffn_(up|gate)=iq3_k_r4 attn_q=iq4_ks_r4",
    "IQ4_K": r"\.[5-7].attn_q=iq2_kt \.[5-7].attn_o=iq3_kt attn_k=iq4_kt \.9.ffn_(up|gate)=iq2_kl",
}


def without_residual_scale(out):
    """Folds it into the weights, since that build of ik_llama.cpp applies it wrongly."""
    scale, weights = keys_of(granite_4())["granite.residual_scale"], values_of(granite_4())
    names = [name for name in weights if name.endswith(("attn_output.weight", "ffn_down.weight"))]
    scaled = [planned(name, weights[name] * scale, Type.BF16) for name in names]
    return rewrite(granite_4(), out, {"granite.residual_scale": 1.0}, scaled)


@pytest.mark.parametrize("mix", IK_MIXES)
def test_ik_llama_cpps_quants_agree_with_it(mix, tmp_path):
    """The model is the dense one: that build gives nonsense for Granite 3.1's experts, even in F16.

    Its quantized products round much more than ours, so it also runs the same weights expanded to F32.
    """
    source = cached("granite-4-unscaled.gguf", without_residual_scale)
    flags = "--ignore-imatrix-rules", "--custom-q", IK_MIXES[mix].replace(" ", ",")
    model = cached(f"granite-4-{mix}.gguf", lambda out: ik_llama_cpp.quantize(source, out, mix, *flags))
    with headrace.load(model, context=512, products="fp16") as engine:
        ours = engine.logits(ids := engine.tokenizer.encode(TEXT)[:500])
    theirs = ik_llama_cpp.logits(model, ids)
    exact = ik_llama_cpp.logits(ik_llama_cpp.expanded(model, tmp_path / "f32.gguf"), ids)
    assert compare(f"{mix} against its F32", exact, ours)[0] <= 1e-5
    own_error = compare("ik_llama.cpp against its F32", theirs, torch.from_numpy(exact))[0]
    assert compare(f"{mix} against ik_llama.cpp", theirs, ours)[0] <= 1.05 * own_error


def test_granite_4_agrees_with_transformers_and_llama_cpp():
    import transformers

    text = TEXT[:800]
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE_4).encode(text)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE_4, dtype=torch.float32)
        by_transformers = model(torch.tensor([ids]), use_cache=False).logits[0]
    oracles = {"transformers": by_transformers, "llama.cpp": llama_cpp.logits(granite_4(), ids)}
    for source, kind, limit in ((granite_4(), "BF16 GGUF", 1e-5), (GRANITE_4, "checkpoint as Q8_0", 0.02)):
        with headrace.load(source, device="cpu", context=256) as engine:
            assert engine.tokenizer.encode(text) == ids
            ours = engine.logits(ids)
        for oracle, right in oracles.items():
            divergence, same_top = compare(f"{kind} against {oracle}", right, ours)
            assert divergence <= limit
            assert same_top >= 0.92


def test_granite_4_calls_a_tool_from_its_checkpoint():
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    body = {"messages": messages, "tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    with started(GRANITE_4, "-c", 1024, "-t", 1, patience=1200) as (_, client):
        reply = client.post("/v1/chat/completions", json=body, timeout=1200).json()
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] == "Oslo"


def test_one_layer_on_the_gpu_agrees_with_the_cpu():
    model = cached("granite-q4_k_m-layer.gguf", first_layer)
    if not torch.cuda.is_available():
        pytest.skip(f"needs a GPU; copy {model} to the same place on a machine with one")
    with (
        headrace.load(model, device="cpu", context=4096, products="fp16") as cpu,
        headrace.load(model, device="cuda", context=4096) as gpu,
    ):
        ids = cpu.tokenizer.encode(TEXT)
        for length in (20, 100, 4096):  # each kind of tile
            divergence, same_top = compare(f"{length} tokens", *(e.logits(ids[:length]) for e in (cpu, gpu)))
            assert divergence <= 0.02 / 24  # one layer's share
            assert same_top >= 0.95
        with gpu.session() as session:
            steps = torch.stack([session.prefill([token]) for token in ids[:300]])
        divergence, same_top = compare("300 decode steps", cpu.logits(ids[:300]), steps)
        assert divergence <= 0.02 / 24 and same_top >= 0.95


@pytest.mark.parametrize(
    ("task", "copies"), [("Rename the function to `wrap` in this code:", True), ("What is this for?", False)]
)
def test_lookup_gives_the_plain_reply(task, copies):
    messages, replies = [{"role": "user", "content": f"{task}\n\n{inspect.getsource(textwrap.shorten)}"}], []
    for source in ("none", "ngram-simple"):
        with headrace.load(q4_k_m(), context=1024, spec_type=source) as engine, engine.session() as session:
            session.prefill(engine.template.encode(messages))
            replies.append(list(session.generate(160, temperature=0)))
            drafted, accepted = session.draft.drafted, session.draft.accepted
    print(f"{task} {len(replies[0])} tokens, {drafted} draft tokens, {accepted} accepted")
    assert replies[0] == replies[1]
    assert accepted > 0 or not copies
