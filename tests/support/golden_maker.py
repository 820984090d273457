"""Makes golden models: a random transformers model, llama.cpp's conversion of it, and the logits of both."""

import copy
import json
import re
from collections import defaultdict

import numpy as np
import torch
from gguf import TokenType
from safetensors.torch import load_file, save_file

from headrace.formats.gguf_writer import write_gguf
from support import deepseek41, llama_cpp
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden_variants import VARIANTS, VOCABULARY_SIZE
from support.golden_weights import randomize
from support.routing import avoiding_ties

SCORED_POSITIONS = 200  # at the end of a prompt
_NO_VISION = {
    "depth": 0,
    "hidden_size": 32,
    "num_heads": 1,
    "out_hidden_size": 32,
    "projection_intermediate_size": 32,
}
_DEEPSEEK_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "hc_head.hc": "hc_head",
    "attn.norm": "attn.kv_norm",
}


def make_golden_models(variants, scratch):
    """Returns a new folder in `scratch` for each name, with its .gguf and .npz."""
    llama_cpp.tool("llama-results")  # without it, skip before the work
    folders = {name: scratch / "golden" / name for name in variants}
    for folder in folders.values():
        folder.mkdir(parents=True)
    if "deepseek41" in variants:
        _make_deepseek41(folders["deepseek41"])
    names = [name for name in variants if variants[name].model_type]
    results = {name: _run_and_save(variants[name], scratch / name) for name in names}
    jobs = [(scratch / name, scratch / f"{name}.gguf", "f32", *variants[name].flags) for name in names]
    llama_cpp.convert_all(jobs, tokenizer=False)
    for name, result in results.items():
        experts, folder = result.pop("experts", ()), folders[name]
        path = rewrite(scratch / f"{name}.gguf", folder / f"{name}.gguf", byte_tokenizer(), add=experts)
        if not variants[name].recent:
            logits = llama_cpp.logits(_for_llama_cpp(path, scratch / "edited.gguf"), result["prompt"])
            result["by_llama_cpp"] = logits[-SCORED_POSITIONS:]
        np.savez(folder / f"{name}.npz", **result)
    return list(folders.values())


def random_model(variant):
    model = (variant.make or _blank_model)(variant)
    randomize(model, variant.gains)
    return model.eval()


def _blank_model(variant):
    import transformers  # takes seconds, and reading golden models must not need it

    config = transformers.AutoConfig.for_model(variant.model_type, **copy.deepcopy(variant.settings))
    family = transformers.AutoModelForCausalLM
    if variant.model_type == "glm5_next_text":  # which has a head only beside a vision tower
        family, config = (
            transformers.AutoModelForImageTextToText,
            transformers.Glm5NextConfig(text_config=config, vision_config=_NO_VISION),
        )
    return family.from_config(config, attn_implementation=variant.attention, experts_implementation="eager")


def _prompt(variant):
    return torch.randint(
        VOCABULARY_SIZE, (variant.prompt_length,), generator=torch.Generator().manual_seed(0)
    )


def _make_deepseek41(folder):
    model, ids = deepseek41.Reference(), _prompt(VARIANTS["deepseek41"])
    logits = model.logits(ids, VOCABULARY_SIZE).float().numpy()
    tensors = [planned(*tensor) for tensor in model.tensors.items()]
    write_gguf(
        folder / "deepseek41.gguf",
        "deepseek41",
        deepseek41.keys(VOCABULARY_SIZE) | byte_tokenizer(),
        tensors,
    )
    np.savez(
        folder / "deepseek41.npz", prompt=ids.tolist(), by_transformers=logits, layers=len(deepseek41.RATIOS)
    )


def _run_and_save(variant, checkpoint):
    model = random_model(variant)
    ids = _prompt(variant)
    with torch.no_grad(), avoiding_ties(model, SCORED_POSITIONS):
        logits = model(ids[None], use_cache=False).logits[0, -SCORED_POSITIONS:]
    model.save_pretrained(checkpoint)
    # Given a model type, the converter would have transformers fill in again what is left out here.
    settings = json.loads((checkpoint / "config.json").read_text())
    settings |= (
        settings.pop("text_config", {}) | variant.settings | {"architectures": settings["architectures"]}
    )
    stated = {key: value for key, value in settings.items() if key not in ("model_type", *variant.unstated)}
    if variant.publish:
        tensors = load_file(checkpoint / "model.safetensors")
        variant.publish(tensors, stated)
        save_file(tensors, checkpoint / "model.safetensors")
    (checkpoint / "config.json").write_text(json.dumps(stated))
    # Gemma's converter cuts the embeddings to the tokenizer's size.
    tokenizer = {"model": {"vocab": {str(id): id for id in range(VOCABULARY_SIZE)}}, "added_tokens": []}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    layers = model.config.get_text_config().num_hidden_layers
    result = {"prompt": ids.tolist(), "by_transformers": logits.numpy(), "layers": layers}
    return result | (
        {"experts": _set_experts_aside(checkpoint)} if variant.model_type == "deepseek_v4" else {}
    )


def _set_experts_aside(checkpoint):
    """Swaps the experts for zeros, since this family's converter takes only 4-bit ones, and returns them."""
    tensors, stacks = load_file(checkpoint / "model.safetensors"), defaultdict(dict)
    for saved, published in _DEEPSEEK_NAMES.items():
        tensors = {name.replace(saved, published): values for name, values in tensors.items()}
    for name, values in list(tensors.items()):
        if found := re.fullmatch(r"layers\.(\d+)\.ffn\.experts\.(\d+)\.w(\d)\.weight", name):
            layer, expert, part = map(int, found.groups())
            stacks[f"blk.{layer}.ffn_{('gate', 'down', 'up')[part - 1]}_exps.weight"][expert] = values.numpy()
            for kind, values_each in (("weight", 2), ("scale", 32)):
                shape = len(values), values.shape[1] // values_each
                tensors[name.replace("weight", kind)] = torch.zeros(shape, dtype=torch.uint8)
    save_file(tensors, checkpoint / "model.safetensors")
    return [planned(name, np.stack([own[e] for e in sorted(own)])) for name, own in stacks.items()]


def byte_tokenizer():
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys("▁etaoinshrdlu"[: VOCABULARY_SIZE - len(kinds)], TokenType.NORMAL)
    keys = {
        "model": "llama",
        "tokens": list(kinds),
        "token_type": [int(kind) for kind in kinds.values()],
        "scores": [0.0] * len(kinds),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _for_llama_cpp(model, out):
    """Rewrites a model in a form that llama.cpp's build 9222 loads."""
    keys, values = keys_of(model), values_of(model)
    architecture = keys["general.architecture"]
    if architecture == "deepseek2":  # it lets only models of certain depths leave this key out
        rank = "deepseek2.attention.q_lora_rank"
        return rewrite(model, out, keys={rank: keys.get(rank, 0)})
    if architecture != "qwen35":
        return model
    merges = {  # these are newer than the build
        "attn_qkv_gate": ("attn_qkv", "attn_gate", keys["qwen35.ssm.inner_size"]),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", keys["qwen35.ssm.time_step_rank"]),
    }
    parts, merged = [], []
    for whole, (first, second, rows) in merges.items():
        for name in (name for name in values if f".{whole}." in name):
            merged.append(name)
            parts.append(planned(name.replace(whole, first), values[name][:-rows]))
            parts.append(planned(name.replace(whole, second), values[name][-rows:]))
    return rewrite(model, out, add=parts, drop=merged)
