"""Tiny random checkpoints of every family, sized so that a mistake changes the logits.

No two sizes in a model are equal, norm weights are not 1, and attention and routing are far from uniform.
"""

import json
from dataclasses import dataclass
from functools import cache

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from headrace.formats.types import Type
from headrace.models.convert.converter import convert

VOCABULARY_SIZE = 451  # more than any tokenizer here has, as in real checkpoints
PROMPT_LENGTH = 70
ROUTING_MARGIN = 0.15  # many times what 16-bit activations add to a router's logit

CORPUS = [
    "A headrace is the channel that carries water to a turbine. The tailrace carries it away again.",
    "Hello, world! The miller's wheel turns 12 times a minute, and it doesn't stop when the river is high.",
    "def flow(head, width):\n    return 1.84 * width * head ** 1.5  # cubic metres a second\n\n",
    "The user asks, the assistant answers, and the system watches the water in the channel.",
    "Le café près du moulin ouvre à 7 heures.",
]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def split_by(pattern):
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), spelling])


def byte_pairs(pre_tokenizer, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}


def qwen_tokenizer():
    tokenizer, roles = byte_pairs(split_by(QWEN_WORDS))
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer, roles


def granite_tokenizer():
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return byte_pairs(pre_tokenizers.Sequence(steps))


def llama3_tokenizer():
    return _adding_bos(*byte_pairs(split_by(LLAMA3_WORDS), ignore_merges=True))


def llama2_tokenizer():
    """SentencePiece's kind of vocabulary, as tokenizer.json holds it."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(
        [line for text in CORPUS for line in text.splitlines()],
        trainers.BpeTrainer(vocab_size=420, special_tokens=reserved, show_progress=False),
    )
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    return _adding_bos(tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})


def _adding_bos(tokenizer, roles):
    bos = roles["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    return tokenizer, roles


@dataclass(frozen=True)
class Variant:
    model_type: str
    tokenizer: object
    settings: dict


_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GRANITE_SCALES = {
    "attention_multiplier": 0.17,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.4,
}
_GRANITE = {**_GRANITE_SCALES, "intermediate_size": 64, "num_local_experts": 7, "num_experts_per_tok": 3}
_GRANITE_4 = {
    **_GRANITE_SCALES,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 224,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "mamba_n_heads": 6,
}
_QWEN3_MOE = {
    "head_dim": 32,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 2.5}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 512}

VARIANTS = {
    "llama3": Variant(
        "llama",
        llama3_tokenizer,
        {"head_dim": 32, "rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "llama-biased": Variant(
        "llama", llama2_tokenizer, {"attention_bias": True, "rope_parameters": _LINEAR_ROPE}
    ),
    "mixtral": Variant(
        "mixtral",
        llama2_tokenizer,
        {"head_dim": 32, "num_attention_heads": 4, "num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "granite": Variant("granite", granite_tokenizer, _GRANITE_SCALES),
    "granite4": Variant("granitemoehybrid", granite_tokenizer, _GRANITE_4),
    "granitemoe": Variant("granitemoe", granite_tokenizer, {**_GRANITE, "tie_word_embeddings": True}),
    "granitemoeshared": Variant(
        "granitemoeshared", granite_tokenizer, {**_GRANITE, "shared_intermediate_size": 80}
    ),
    "qwen3": Variant("qwen3", qwen_tokenizer, {"head_dim": 32, "rope_parameters": _YARN}),
    "qwen3moe": Variant("qwen3_moe", qwen_tokenizer, {**_QWEN3_MOE, "num_hidden_layers": 3}),
    # Every row is whole blocks of 256, so that the K types apply.
    "qwen3moe-wide": Variant(
        "qwen3_moe",
        qwen_tokenizer,
        {
            **_QWEN3_MOE,
            "hidden_size": 256,
            "moe_intermediate_size": 256,
            "head_dim": 64,
            "num_attention_heads": 8,
        },
    ),
}


def random_model(name, **changes):
    import transformers  # takes seconds, which a test of something else should not pay

    variant = VARIANTS[name]
    settings = json.loads(json.dumps(_COMMON | variant.settings | changes))  # transformers edits what it gets
    config = transformers.AutoConfig.for_model(variant.model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for parameter_name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter_name.endswith("norm.weight"):
            parameter.data = 1 + 0.3 * noise
        elif parameter_name.endswith(".bias"):
            parameter.data = 0.5 * noise
        else:
            parameter.data = 1.3 * noise / parameter.shape[-1] ** 0.5
    return model.eval()


def clearly_routed_prompt(model):
    """Random ids for which no router comes near a tie, where rounding could rightly choose another expert."""
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    margins = []

    def record_margins(router, inputs):
        best = (inputs[0].reshape(PROMPT_LENGTH, -1) @ router.weight.T).topk(
            model.config.num_experts_per_tok + 1
        )
        margins.append(best.values[:, -2] - best.values[:, -1])

    hooks = [router.register_forward_pre_hook(record_margins) for router in routers]
    generator = torch.Generator().manual_seed(0)
    ids = torch.zeros(PROMPT_LENGTH, dtype=torch.long)
    unclear = torch.ones(PROMPT_LENGTH, dtype=torch.bool)
    while unclear.any():
        ids[unclear] = torch.randint(VOCABULARY_SIZE, (int(unclear.sum()),), generator=generator)
        margins[:] = [torch.full((PROMPT_LENGTH,), torch.inf)]
        with torch.no_grad():
            model(ids[None])
        unclear = torch.stack(margins).amin(0) < ROUTING_MARGIN
    for hook in hooks:
        hook.remove()
    return ids.tolist()


def save_tokenizer(folder, tokenizer, roles):
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


class TinyModels:
    """Each model in each form, made when first asked for. Treat them as read-only."""

    def __init__(self, folder):
        self.folder = folder
        self.model = cache(random_model)
        self.prompt = cache(lambda name: clearly_routed_prompt(self.model(name)))

    def checkpoint(self, name):
        folder = self.folder / name
        if not folder.exists():
            self.model(name).save_pretrained(folder)
            save_tokenizer(folder, *VARIANTS[name].tokenizer())
        return folder

    def gguf(self, name):
        path = self.folder / f"{name}.gguf"
        if not path.exists():
            convert(self.checkpoint(name), path, name, Type.F32)
        return path

    def logits(self, name, ids):
        """Returns transformers' logits: float32 [len(ids), vocabulary]."""
        with torch.no_grad():
            return self.model(name)(torch.tensor([ids])).logits[0]
