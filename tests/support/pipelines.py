"""Tiny random pipelines: as `diffusers` saves them, and as the single files that users download."""

import re

import diffusers
import gguf
import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from headrace.formats.gguf_writer import write_gguf
from headrace.formats.types import Type
from support.gguf_edit import planned

_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
# From the names of `diffusers` to the original ones, for two levels with one layer each.
_UNET = {
    r"^time_embedding.linear_1": "time_embed.0",
    r"^time_embedding.linear_2": "time_embed.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"^down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"^down_blocks.(\d).(resnets|attentions).0": lambda m: (
        f"input_blocks.{1 + 2 * int(m[1])}.{int(m[2] != 'resnets')}"
    ),
    r"^mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"^mid_block.attentions.0": "middle_block.1",
    r"^up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"^up_blocks.(\d).(resnets|attentions).(\d)": lambda m: (
        f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"
    ),
}
_VAE = {
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{1 + int(m[1])}",
    r"mid_block.attentions.0.(to_)?(group_)?": "mid.attn_1.",
    r"attn_1.out.0": "attn_1.proj_out",
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
    r"up_blocks.(\d).resnets": lambda m: f"up.{1 - int(m[1])}.block",
    r"up_blocks.(\d).upsamplers.0": lambda m: f"up.{1 - int(m[1])}.upsample",
}
_Z_IMAGE = {r"all_(\w+).2-1": r"\1", "to_out.0": "out", r"norm_([qk])\b": r"\1_norm"}
QWEN_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"


def vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=(32, 64), **blocks, **settings)


def stable_diffusion(xl):
    torch.manual_seed(0)
    words = [*sorted(ByteLevel.alphabet()), *(f"{c}</w>" for c in sorted(ByteLevel.alphabet()))]
    vocabulary = {word: id for id, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=514, bos_token_id=512, eos_token_id=513, projection_dim=32, **sizes
    )
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    }
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=["CrossAttnDownBlock2D"] * 2,
        up_block_types=["CrossAttnUpBlock2D"] * 2,
        cross_attention_dim=64 if xl else 32,
        **(added if xl else {}),
    )
    parts = {
        "vae": vae(),
        "unet": unet,
        "text_encoder": transformers.CLIPTextModel(text),
        "tokenizer": tokenizer,
    }
    parts["scheduler"] = diffusers.EulerDiscreteScheduler(steps_offset=1)
    if xl:
        second = {"text_encoder_2": transformers.CLIPTextModelWithProjection(text), "tokenizer_2": tokenizer}
        return diffusers.StableDiffusionXLPipeline(**parts, **second, add_watermarker=False)
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def z_image():
    torch.manual_seed(0)
    vocabulary = {word: id for id, word in enumerate([*sorted(ByteLevel.alphabet()), *QWEN_SPECIALS])}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=QWEN_SPECIALS[1:])
    tokenizer.chat_template = QWEN_TEMPLATE + "\n"  # Jinja drops the last line break
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 32}
    text = transformers.Qwen3Config(vocab_size=259, num_attention_heads=2, num_key_value_heads=1, **sizes)
    sizes = {"dim": 96, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
    transformer = diffusers.ZImageTransformer2DModel(**sizes, cap_feat_dim=64, axes_dims=[8, 12, 12])
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    flux = {
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ZImagePipeline(
        scheduler,
        vae(latent_channels=16, **flux),
        transformers.Qwen3Model(text).eval(),
        tokenizer,
        transformer,
    )


def renamed(tensors, rules, prefix=""):
    def rename(name):
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return prefix + name

    return {rename(name): values.contiguous() for name, values in tensors.items()}


def original_vae(model, prefix=""):
    tensors = renamed(model.state_dict(), _VAE, prefix)
    return {
        name: x[..., None, None] if "attn_1" in name and x.ndim == 2 else x for name, x in tensors.items()
    }


def save_checkpoint(pipeline, path):
    """Of Stable Diffusion 1.5."""
    resnets = {rf"(resnets\.\d\.){new}": rf"\g<1>{old}" for new, old in _RESNET.items()}
    tensors = renamed(pipeline.unet.state_dict(), resnets | _UNET, "model.diffusion_model.")
    tensors |= original_vae(pipeline.vae, "first_stage_model.")
    text = renamed(
        pipeline.text_encoder.state_dict(), {r"^text_model\.": ""}, "cond_stage_model.transformer.text_model."
    )
    save_file(tensors | text, path)
    return path


def original_z_image(transformer):
    tensors = renamed(transformer.state_dict(), _Z_IMAGE)
    for name in [name for name in tensors if ".to_q." in name]:
        tensors[name.replace("to_q", "qkv")] = torch.cat(
            [tensors.pop(name.replace("to_q", f"to_{x}")) for x in "qkv"]
        )
    return tensors


def round_to(model, type):
    """Gives the model the weights that `gguf` reads from a file of this type."""
    for values in model.state_dict().values():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            values.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), type), type)))


def save_gguf(path, architecture, keys, tensors, type):
    matrices = {name for name, values in tensors.items() if values.ndim == 2 and values.shape[1] % 32 == 0}
    write_gguf(
        path,
        architecture,
        keys,
        [planned(name, x.numpy(), type if name in matrices else Type.F32) for name, x in tensors.items()],
    )
    return path


def save_qwen3(pipeline, path, type):
    config, names = pipeline.text_encoder.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    tensors = {
        names.get_name(f"model.{name}", [".weight"]): x
        for name, x in pipeline.text_encoder.state_dict().items()
    }
    keys = {
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters["rope_theta"],
    }
    words = {"model": "gpt2", "pre": "qwen2", "tokens": [*sorted(ByteLevel.alphabet()), *QWEN_SPECIALS, "ĀĀ"]}
    words |= {"token_type": [1] * 256 + [3] * 3 + [1], "merges": ["Ā Ā"]}
    keys = {f"qwen3.{key}": value for key, value in keys.items()} | {
        f"tokenizer.ggml.{key}": x for key, x in words.items()
    }
    return save_gguf(path, "qwen3", keys, tensors, type)
