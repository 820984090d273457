"""Tiny random models that see, as llama.cpp converts them, with what `transformers` makes of two pictures."""

import copy
import fcntl
import hashlib
import io
import json
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from gguf import TokenType
from PIL import Image

import headrace
from headrace.engine.request import Request
from headrace.formats.image import ImageFile
from support import golden_maker, llama_cpp
from support.gguf_edit import rewrite
from support.golden_variants import VARIANTS as TEXT
from support.golden_variants import VOCABULARY_SIZE
from support.golden_weights import randomize
from support.routing import avoiding_ties

START, END, PLACEHOLDER = range(VOCABULARY_SIZE - 3, VOCABULARY_SIZE)
SPACE = 259
TEXTS = "SEE", "AND THEN", "WHAT IS IN BOTH?"  # around the two pictures; each byte is a token
TEMPLATE = "{% for message in messages %}{{ message.role.upper() }}:{{ message.content }};{% endfor %}A:"


@dataclass(frozen=True)
class Variant:
    config: str  # the name of its class
    text: dict
    gains: dict
    vision: dict
    processor: str | None
    markers: tuple
    sizes: tuple = ((150, 90), (70, 130))  # of the pictures
    tokens: tuple = (4, 12)  # the least and most of a picture
    flags: tuple = ()
    more: dict = field(default_factory=dict)


_QWEN = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 2,
    "num_position_embeddings": 25,
}
_GLM = {"depth": 2, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "image_size": 70}
_GEMMA = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 24}
_GEMMA |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 120}
_CLAMPS = "input_min", "input_max", "output_min", "output_max"
_MROPE = {"rope_type": "default", "rope_theta": 50.0}  # so low that every pair turns


def _with_mrope(settings, sections, **more):
    return settings | {
        "rope_parameters": settings["rope_parameters"] | _MROPE | {"mrope_section": sections} | more
    }


def _qwen(config, text, gains, **vision):
    markers = "<|vision_start|>", "<|vision_end|>"
    text = text | {"rms_norm_eps": 1e-6}  # the converter gives it to the encoder too, whose own is fixed
    flags = () if vision else ("--no-mtp",)
    return Variant(config, text, gains, _QWEN | vision, "Qwen2VLImageProcessorPil", markers, flags=flags)


def _glm(config, text, gains, processor, **vision):
    return Variant(config, text, gains, _GLM | vision, processor, ("<|begin_of_image|>", "<|end_of_image|>"))


def _gemma(config, name, text, vision, **more):
    """`transformers` scales every picture to a budget, so these have sizes that need no scaling."""
    sizes, markers = ((384, 192), (96, 144)), ("<|image>", "<image|>")
    text = TEXT[name].settings | text
    return Variant(config, text, TEXT[name].gains, vision, None, markers, sizes, (1, 32), more=more)


_QWEN3 = {key: TEXT["qwen35"].settings[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
_QWEN3 |= {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
VARIANTS = {
    "qwen3vl": _qwen(
        "Qwen3VLConfig",
        _with_mrope(_QWEN3 | {"rope_parameters": {}}, [6, 5, 5], mrope_interleaved=True),
        {"embed_tokens.weight": 6},
        deepstack_visual_indexes=[0, 1],
    ),
    "qwen35": _qwen("Qwen3_5Config", _with_mrope(TEXT["qwen35"].settings, [4, 4, 4]), TEXT["qwen35"].gains),
    "qwen4exp": _qwen(
        "Qwen4ExpConfig", _with_mrope(TEXT["qwen4exp"].settings, [4, 4, 4]), TEXT["qwen4exp"].gains
    ),
    "glm4v": _glm(
        "Glm4vMoeConfig",
        _with_mrope(TEXT["glm4moe"].settings, [2, 3, 3]) | {"use_qk_norm": False},
        TEXT["glm4moe"].gains,
        "Glm4vImageProcessorPil",
    ),
    "glm5v": _glm(
        "Glm5NextConfig",
        TEXT["glm5-next"].settings,
        TEXT["glm5-next"].gains,
        "Glm5NextImageProcessorPil",
        projection_intermediate_size=112,
        swiglu_limit=1.5,
    ),
    "gemma4v": _gemma("Gemma4Config", "gemma4", _BIDIRECTIONAL, _GEMMA | {"standardize": True}),
    "gemma4v-edge": _gemma(
        "Gemma4Config", "gemma4-edge", _BIDIRECTIONAL, _GEMMA | {"use_clipped_linears": True}
    ),
    "gemma4uv": _gemma(
        "Gemma4UnifiedConfig",
        "gemma4",
        _BIDIRECTIONAL,
        {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 40},
        audio_config={"audio_embed_dim": 32},
    ),
}


@dataclass(frozen=True)
class SeeingModel:
    path: Path
    variant: Variant
    ids: list  # of the texts and pictures
    logits: np.ndarray
    embeddings: list  # of each picture

    @property
    def mmproj(self):
        return self.path.with_name("mmproj-F32.gguf")

    def load(self, **options):
        least, most = self.variant.tokens
        fixed = {"device": "cpu", "context": 512, "image_min_tokens": least, "image_max_tokens": most}
        return headrace.load(self.path, **fixed | options)

    def prompt(self, engine):
        first, second = (picture(size, seed) for seed, size in enumerate(self.variant.sizes))
        return prompt_of(engine, TEXTS[0], first, TEXTS[1], second, TEXTS[2])


def picture(size, seed=0, format="PNG"):
    """The bytes of a file of colored blotches."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR).save(file := io.BytesIO(), format)
    return file.getvalue()


def prompt_of(engine, *parts):
    """Of texts, and pictures' bytes."""
    parts = [part if isinstance(part, str) else ImageFile("a picture", part) for part in parts]
    encode = engine.tokenizer.encode
    return engine.images.tokenize(engine.images.expand(parts, engine.context), encode, encode)


def all_logits(engine, prompt):
    with engine.session() as session:
        session._tokens += prompt.ids
        state = session._state(Request(prompt.ids, max_tokens=0, images=prompt.images))
        state.first_logit = 0
        session._run(state, None)
    return torch.cat([torch.from_numpy(part.values) for part in state.prompt_logits])


@cache
def seeing(name):
    sources = [
        Path(__file__).with_name(f"{own}.py")
        for own in ("vision_models", "golden_variants", "golden_weights")
    ]
    root = llama_cpp.CACHE / "golden"
    folder = root / f"vision-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:16]}"
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with (root / "vision-lock").open("w") as lock, tempfile.TemporaryDirectory(dir=root) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _make_all(Path(scratch)).rename(folder)
    with np.load(folder / name / "results.npz") as saved:
        results = saved["ids"].tolist(), saved["logits"], [saved["first"], saved["second"]]
    return SeeingModel(folder / name / "tiny.gguf", VARIANTS[name], *results)


def _make_all(scratch):
    jobs = []
    for name, variant in VARIANTS.items():
        (folder := scratch / "made" / name).mkdir(parents=True)
        np.savez(folder / "results.npz", **_run_and_save(variant, scratch / name))
        jobs += [(scratch / name, scratch / f"{name}.gguf", "f32", *variant.flags)]
        jobs += [(scratch / name, folder / "mmproj-F32.gguf", "f32", "--mmproj")]
    llama_cpp.convert_all(jobs, tokenizer=False)
    for name, variant in VARIANTS.items():
        rewrite(scratch / f"{name}.gguf", scratch / "made" / name / "tiny.gguf", _tokenizer(variant))
    return scratch / "made"


def _tokenizer(variant):
    keys = golden_maker.byte_tokenizer()
    keys["tokenizer.ggml.tokens"][START:] = *variant.markers, "<placeholder>"
    keys["tokenizer.ggml.token_type"][START:] = [int(TokenType.CONTROL)] * 3
    flags = dict.fromkeys(("tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_space_prefix"), False)
    return keys | flags | {"tokenizer.chat_template": TEMPLATE}


def _run_and_save(variant, checkpoint):
    import transformers

    variant = replace(variant, text=copy.deepcopy(variant.text), vision=dict(variant.vision))
    if variant.processor:
        variant.vision["out_hidden_size"] = variant.text["hidden_size"]
    else:
        variant.text["pad_token_id"] = 0
    settings = {"text_config": copy.deepcopy(variant.text), "vision_config": variant.vision, **variant.more}
    tied = variant.text.get("tie_word_embeddings", False)
    config = getattr(transformers, variant.config)(
        **settings, image_token_id=PLACEHOLDER, tie_word_embeddings=tied
    )
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_config(config, **eager).eval()
    _randomize(model, variant.gains)

    pictures = [Image.open(io.BytesIO(picture(size, seed))) for seed, size in enumerate(variant.sizes)]
    inputs, preprocessing = (_processed if variant.processor else _gemma_patches)(variant, pictures)
    with torch.no_grad():
        embeddings = model.model.get_image_features(*inputs.values(), return_dict=True).pooler_output
        spans = [[START, *[PLACEHOLDER] * len(own), END] for own in embeddings]
        texts = [[SPACE if byte == 32 else 3 + byte for byte in text.encode()] for text in TEXTS]
        ids = torch.tensor([[*texts[0], *spans[0], *texts[1], *spans[1], *texts[2]]])
        inputs["mm_token_type_ids"] = kinds = (ids == PLACEHOLDER).int()
        if (
            "Unified" in variant.config
        ):  # the mask of `generate` and of llama.cpp, which its `forward` does not use
            places = torch.zeros(*ids.shape, 1), None, None, torch.arange(ids.shape[1])[None]
            inputs["attention_mask"] = model.create_masks_for_generate(config, *places, kinds)
        with avoiding_ties(model, ids.shape[1]):
            logits = model(ids, **inputs, use_cache=False).logits[0]

    model.save_pretrained(checkpoint)
    stated = json.loads((checkpoint / "config.json").read_text())
    stated["text_config"] |= variant.text
    (checkpoint / "config.json").write_text(
        json.dumps({key: stated[key] for key in stated if key != "model_type"})
    )
    (checkpoint / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    tokenizer = {"model": {"vocab": {str(id): id for id in range(VOCABULARY_SIZE)}}, "added_tokens": []}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    return {"ids": ids[0], "logits": logits, "first": embeddings[0], "second": embeddings[1]}


def _randomize(model, gains):
    clamps = [(module, name) for module in model.modules() for name in _CLAMPS if hasattr(module, name)]
    for module, name in clamps:  # `randomize` takes no tensor without axes
        setattr(module, name, torch.zeros(1))
    randomize(
        model, gains | {"patch_embed.proj.weight": 0.1, "downsample.weight": 0.1, "pos_embed.weight": 4}
    )
    for module, name in clamps:
        getattr(module, name).add_(1.5).mul_(1 if name.endswith("max") else -1)


def _processed(variant, pictures):
    import transformers

    patch, (least, most) = 16 if "Qwen" in variant.processor else 14, variant.tokens
    pixels = (2 * patch) ** 2 * (2 if "Glm4v" in variant.processor else 1)  # that one counts both frames
    settings = {"patch_size": patch, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    if "Glm5" in variant.processor:
        settings |= {"min_image_tokens": least, "max_image_tokens": most}
    else:
        settings |= {"size": {"shortest_edge": least * pixels, "longest_edge": most * pixels}}
    inputs = getattr(transformers, variant.processor)(**settings)(pictures, return_tensors="pt")
    return {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}, settings


def _gemma_patches(variant, pictures):
    """Each patch's pixels from 0 to 1, with its column and row, padded to the larger picture."""
    patch, values, positions = 48 if "Unified" in variant.config else 16, [], []
    for own in pictures:
        corners = [(x, y) for y in range(0, own.height, patch) for x in range(0, own.width, patch)]
        crops = [np.array(own.crop((x, y, x + patch, y + patch))).ravel() for x, y in corners]
        values.append(torch.tensor(np.array(crops)) / 255)
        positions.append(torch.tensor(corners) // patch)
    pad = torch.nn.utils.rnn.pad_sequence
    inputs = {"pixel_values": pad(values, True), "image_position_ids": pad(positions, True, -1)}
    return inputs, {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
