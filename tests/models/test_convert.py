import io
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support import llama_cpp
from support.gguf_edit import keys_of
from support.tiny import (
    CHAT_TEMPLATE,
    CORPUS,
    LLAMA3_WORDS,
    QWEN_WORDS,
    byte_pairs,
    random_model,
    save_tokenizer,
    split_by,
)
from tokenizers import pre_tokenizers

from headrace.errors import ModelError
from headrace.formats.checkpoint import CONFIG, TOKENIZER_FILES
from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type
from headrace.models.convert import converter
from headrace.models.convert.config import Config
from headrace.models.convert.converter import convert
from headrace.models.convert.vocabulary import PROBE, vocabulary_keys
from headrace.text.bpe import split_words
from headrace.text.pretokenizers import RULES
from headrace.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STORED_AS = {
    "llama3": torch.bfloat16,
    "llama-biased": torch.float16,
    "mixtral": torch.float32,
    "granite": torch.bfloat16,
    "granitemoe": torch.bfloat16,
    "granitemoeshared": torch.float16,
    "qwen3": torch.float32,
    "qwen3moe": torch.bfloat16,
}
TEXT = "The miller's water  turns 12345 wheels,\n\tand   7 cafés -> 水 \U0001f999 in the channel. "


@pytest.fixture
def editable(tiny, tmp_path):
    return lambda name="qwen3moe": shutil.copytree(tiny.checkpoint(name), tmp_path / name)


def edit_json(path, **changes):
    """A key set to `...` is removed."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def converted(folder, type=Type.F32):
    convert(folder, folder / "out.gguf", folder.name, type)
    return folder / "out.gguf"


def contents(model):
    with GgufFile(model) as file:
        return {name: (one.type, one.shape, one.bytes.tobytes()) for name, one in file.tensors.items()}


def assert_refused(folder, message):
    with pytest.raises(ModelError, match=message) as caught:
        converted(folder)
    assert str(folder) in str(caught.value)
    assert not list(folder.glob("out.gguf*"))


def use_sentencepiece(folder):
    """llama.cpp's converter knows byte-pair tokenizers by a list of hashes, but takes any tokenizer.model."""
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {
        400: {"content": "<|im_start|>", "special": False},
        401: {"content": "<think>", "special": False},
    }
    options = {"chat_template": CHAT_TEMPLATE, "added_tokens_decoder": added, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    edit_json(folder / CONFIG, bos_token_id=1, eos_token_id=2)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module")
def granite():
    """The real checkpoint, without its weights."""
    try:
        return Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=[CONFIG, *TOKENIZER_FILES]))
    except OSError as error:
        pytest.skip(f"cannot fetch {GRANITE}: {error}")


@pytest.fixture(scope="module")
def by_llama_cpp(granite, tmp_path_factory):
    """Holds a checkpoint of each family, and llama.cpp's conversion of it and of Granite's keys."""
    root = tmp_path_factory.mktemp("conversions")
    for name, stored_as in STORED_AS.items():
        if name == "qwen3moe":  # llama.cpp takes only a byte-pair tokenizer that it knows
            model = random_model(name, vocab_size=49160, tie_word_embeddings=True)
            shutil.copytree(granite, root / name, ignore=lambda _, names: set(names) - set(TOKENIZER_FILES))
        else:
            model = random_model(name)
        model.to(stored_as).save_pretrained(root / name, max_shard_size="300KB")
        if name != "qwen3moe":
            use_sentencepiece(root / name)
    jobs = [(root / name, root / f"{name}.gguf", "q8_0") for name in STORED_AS]
    llama_cpp.convert_all([*jobs, (granite, root / "real.gguf", "q8_0", "--vocab-only")])
    return root


def assert_same_keys(ours, theirs):
    """Ours may add keys that spell out a default. Names and labels are not compared."""
    if theirs["tokenizer.ggml.model"] == "gpt2":
        # llama.cpp's hash of one sample takes Granite's rule for Refact's, which splits "  1" differently.
        assert (ours["tokenizer.ggml.pre"], theirs.pop("tokenizer.ggml.pre")) == ("gpt-2", "refact")
        theirs.pop("tokenizer.ggml.add_space_prefix", None)  # means nothing to byte pairs
        theirs.pop("tokenizer.ggml.clean_spaces")  # would drop spaces from the model's output
    for key, value in theirs.items():
        if not key.startswith("general."):
            assert ours.get(key) == (pytest.approx(value) if isinstance(value, float) else value), key


@pytest.mark.parametrize("name", STORED_AS)
def test_matches_llama_cpps_converter(by_llama_cpp, name, monkeypatch):
    monkeypatch.setattr("headrace.models.convert.tensors.CHUNK_VALUES", 5000)  # several chunks per tensor
    monkeypatch.setattr(converter, "TASK_VALUES", 2048)
    ours, theirs = converted(by_llama_cpp / name, Type.Q8_0), by_llama_cpp / f"{name}.gguf"
    assert_same_keys(keys_of(ours), keys_of(theirs))

    ours, theirs = contents(ours), contents(theirs)
    if "rope_freqs.weight" in theirs:  # computed, in different precisions
        divisors = [np.frombuffer(one.pop("rope_freqs.weight")[2], np.float32) for one in (ours, theirs)]
        np.testing.assert_allclose(*divisors, rtol=1e-6)
    assert ours.keys() == theirs.keys()
    assert [tensor for tensor in ours if ours[tensor] != theirs[tensor]] == []


def test_real_granites_keys_match_llama_cpps_converter(granite, by_llama_cpp):
    config = Config(granite / CONFIG)
    assert_same_keys(config.keys | vocabulary_keys(config), keys_of(by_llama_cpp / "real.gguf"))


@pytest.mark.parametrize("name", ["llama3", "mixtral", "granitemoe", "qwen3moe"])
def test_token_ids_are_the_checkpoints(tiny, name):
    text = TEXT + "<|im_end|><think>" * (name != "mixtral")
    expected = tokenizers.Tokenizer.from_file(str(tiny.checkpoint(name) / "tokenizer.json")).encode(text).ids
    with GgufFile(tiny.gguf(name)) as file:
        assert Tokenizer(file.metadata).encode(text) == expected
    assert llama_cpp.tokenize(tiny.gguf(name), text) == expected


def test_token_ids_are_sentencepieces(editable):
    folder = editable("mixtral")
    expected = use_sentencepiece(folder).encode(TEXT, add_bos=True)
    assert llama_cpp.tokenize(converted(folder, Type.Q8_0), TEXT) == expected


def test_the_probe_tells_all_pre_tokenizers_apart():
    splits = {rule.patterns: tuple(split_words(PROBE, rule.patterns)) for rule in RULES.values()}
    assert len(set(splits.values())) == len(splits)


GPT4O_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = GPT4O_WORDS.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")


@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "ignore_merges"),
    [
        ("qwen2", split_by(QWEN_WORDS), False),
        ("llama-bpe", split_by(LLAMA3_WORDS), True),
        ("dbrx", split_by(LLAMA3_WORDS), False),
        ("gpt-4o", split_by(GPT4O_WORDS), True),
        ("tekken", split_by(TEKKEN_WORDS), True),
        ("gpt-2", pre_tokenizers.ByteLevel(add_prefix_space=False), False),
    ],
)
def test_the_pre_tokenizer_is_recognized(editable, name, pre_tokenizer, ignore_merges):
    folder = editable()
    save_tokenizer(folder, *byte_pairs(pre_tokenizer, ignore_merges))
    assert vocabulary_keys(Config(folder / CONFIG))["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize("name", ["mixtral", "granitemoeshared", "qwen3moe"])
def test_experts_saved_as_one_tensor(tiny, editable, name):
    folder = editable(name)
    tiny.model(name).save_pretrained(folder, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(folder / "model.safetensors"))
    assert contents(converted(folder)) == contents(tiny.gguf(name))


def test_files_as_older_tools_and_editors_save_them(tiny, editable):
    folder = editable("qwen3")
    rope = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 512}
    edit_json(folder / CONFIG, rope_parameters=..., rope_scaling=rope, rope_theta=5000, sliding_window=64)
    edit_json(folder / "tokenizer_config.json", chat_template=..., eos_token={"content": "<|im_end|>"})
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert keys_of(converted(folder)) == keys_of(tiny.gguf("qwen3"))


def test_several_chat_templates(editable):
    folder = editable()
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    keys = keys_of(converted(folder))
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("plain", "tools")


def test_the_makers_sampling_settings(editable):
    folder = editable()
    edit_json(folder / "generation_config.json", temperature=1, top_k=20, top_p=0.5, min_p=None)
    keys = {key: value for key, value in keys_of(converted(folder)).items() if "sampling" in key}
    assert keys == {"general.sampling.temp": 1, "general.sampling.top_k": 20, "general.sampling.top_p": 0.5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2', which is not supported as a checkpoint; .*qwen3_moe"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"use_sliding_window": True, "sliding_window": 128}, "sliding_window to 128"),
        (
            {"model_type": "mistral", "use_sliding_window": ..., "sliding_window": 128},
            "sliding_window to 128",
        ),
        ({"model_type": "granitemoehybrid"}, "num_local_experts to 8"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0}, 'position_embedding_type to "nope"'),
        ({"norm_topk_prob": False}, "norm_topk_prob to false"),
        ({"norm_topk_prob": ...}, "norm_topk_prob to false"),
        ({"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ({"mlp_only_layers": [0]}, r"mlp_only_layers to \[0\]"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step to 2"),
        ({"mlp_bias": True}, "mlp_bias to true"),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type to "longrope"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type to "dynamic"'),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "attention_factor": 1}}, "attention_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor to 0.5"),
        ({"rope_parameters": "yarn"}, "RoPE settings"),
        ({"hidden_size": ...}, "lacks the key hidden_size"),
        ({"hidden_size": "96"}, "hidden_size should be an integer"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"vocab_size": 10**12}, "vocab_size is 1000000000000"),
        ({"vocab_size": 10**7}, "vocab_size 10000000, but the embeddings have 451 rows"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ],
)
def test_settings_are_refused_by_name(editable, changes, message):
    folder = editable()
    edit_json(folder / CONFIG, **changes)
    assert_refused(folder, message)


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.sinks", torch.ones(6), "self_attn.sinks has no place"),
        ("visual.proj.weight", torch.ones(6), "visual.proj.weight has no place"),
        ("lm_head.weight", None, "lacks lm_head.weight"),
        (EXPERT, None, "should have 8 experts' .*layers.1.mlp.experts.0.up_proj.* has 7"),
        (EXPERT, torch.ones(64, 64), rf"{EXPERT} has the shape \(64, 64\)"),
        (EXPERT, torch.ones(64, 96, dtype=torch.int8), f"{EXPERT} is I8"),
        (EXPERT, torch.full((64, 96), torch.nan), f"{EXPERT} holds NaN"),
    ],
)
def test_tensors_are_refused_by_name(editable, name, tensor, message):
    folder = editable()
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({key: one for key, one in tensors.items() if one is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")
    assert_refused(folder, message)


def index_naming(shard):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return damage


def tokenizer_with(**changes):
    return lambda folder: edit_json(folder / "tokenizer.json", **changes)


def options_with(**changes):
    return lambda folder: edit_json(folder / "tokenizer_config.json", **changes)


PREFIXING = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
DAMAGE = {
    "config.json is not valid JSON": lambda folder: os.truncate(folder / CONFIG, 50),
    "config.json is not valid JSON: max": lambda folder: (folder / CONFIG).write_text("[" * 100_000),
    "config.json should hold a JSON object": lambda folder: (folder / CONFIG).write_text("[]"),
    "config.json is not UTF-8": lambda folder: (folder / CONFIG).write_text("{}", encoding="utf-16"),
    "safetensors is damaged, cut short": lambda folder: os.truncate(folder / "model.safetensors", 500_000),
    "safetensors is damaged": lambda folder: os.truncate(folder / "model.safetensors", 0),
    "lacks model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "lacks second.safetensors": index_naming("second.safetensors"),
    "not a file in its folder": index_naming("../model.safetensors"),
    "neither tokenizer.json nor tokenizer.model": lambda folder: (folder / "tokenizer.json").unlink(),
    "not a valid tokenizer": tokenizer_with(model=5),
    "501 tokens, but vocab_size is 451": tokenizer_with(
        model={"type": "BPE", "vocab": {"a": 500}, "merges": []}
    ),
    "Unigram tokenizer": tokenizer_with(model={"type": "Unigram", "vocab": [["a", 0]]}),
    "Lowercase normalizer": tokenizer_with(normalizer={"type": "Lowercase"}),
    "pre_tokenizer that matches none": tokenizer_with(pre_tokenizer=PREFIXING),
    "pre_tokenizer that matches": tokenizer_with(pre_tokenizer=None),
    "malformed": options_with(added_tokens_decoder=[1]),
    "malformed.*5 is not a string": options_with(chat_template=5),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_files_are_refused_by_name(editable, message):
    folder = editable()
    DAMAGE[message](folder)
    assert_refused(folder, message)
