"""Z-Image from a folder, or from the three files that it is usually published as."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import gguf
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders import single_file_utils
from torch import Tensor, nn

from headrace.diffusion.weights import HostWeight, assign, read_weights, stream_linears
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile
from headrace.layers.loader import Hyperparameters
from headrace.text.tokenizer import Tokenizer

TURBO_SHIFT, BASE_SHIFT = 3.0, 6.0  # of the noise schedule
VAE_SCALE, VAE_SHIFT = 0.3611, 0.1159  # FLUX's, whose VAE it has


class PromptEncoder(nn.Module):
    """Qwen3's hidden states before its last layer, for a prompt in its chat template."""

    def __init__(
        self, model: Any, table: HostWeight, encode: Callable[[str, bool], list[int]], dtype: torch.dtype
    ) -> None:
        """`encode` is told whether to parse special tokens. The embeddings' `table` stays on the host."""
        super().__init__()
        self.model, self._table, self._encode, self._dtype = model, table, encode, dtype

    def tokens(self, prompt: str) -> list[int]:
        opening, closing = (
            self._encode("<|im_start|>", True),
            self._encode("<|im_end|>\n<|im_start|>assistant\n", True),
        )
        return [*opening, *self._encode(f"user\n{prompt}", False), *closing]

    def forward(self, prompt: str) -> Tensor:
        embeddings = (
            self._table.rows(self.tokens(prompt)).values(self._dtype).to(self.model.norm.weight.device)
        )
        outputs = self.model(inputs_embeds=embeddings[None], output_hidden_states=True, use_cache=False)
        return torch.as_tensor(outputs.hidden_states[-2][0])


def load_z_image(
    path: Path, vae: Path | None, text_encoder: Path | None, dtype: torch.dtype, *, turbo: bool
) -> tuple[Any, PromptEncoder]:
    """Returns a pipeline that takes embeddings, and what makes those. Given parts replace a folder's."""
    if path.is_dir():
        vae, text_encoder = vae or path / "vae", text_encoder or path / "text_encoder"
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(path / "scheduler")
        transformer = _pretrained(diffusers.ZImageTransformer2DModel, path / "transformer", dtype)
        stream_linears(transformer, dtype)
    elif not (vae and text_encoder):
        raise ModelError(
            f"{path} is only Z-Image's transformer; give its other parts with --vae and --text-encoder"
        )
    else:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=TURBO_SHIFT if turbo else BASE_SHIFT)
        transformer = _transformer(path, dtype)
    decoder = _pretrained(diffusers.AutoencoderKL, vae, dtype) if vae.is_dir() else _vae(vae, dtype)
    encoder = (_encoder_from_folder if text_encoder.is_dir() else _encoder_from_gguf)(text_encoder, dtype)
    if (width := encoder.model.config.hidden_size) != (wanted := transformer.config.cap_feat_dim):
        raise ModelError(f"{text_encoder} has a hidden size of {width}, and {path} takes {wanted}")
    if (channels := decoder.config.latent_channels) != (wanted := transformer.config.in_channels):
        raise ModelError(f"{vae} has {channels} latent channels, and {path} makes {wanted}")
    return diffusers.ZImagePipeline(scheduler, decoder, None, None, transformer), encoder


def _pretrained(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    return kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, local_files_only=True)


def _transformer(path: Path, dtype: torch.dtype) -> Any:
    """Its sizes follow from those of its tensors."""
    weights: dict[str, HostWeight] = {}
    for name, weight in read_weights(path).items():
        if name.endswith(".qkv.weight"):
            rows = weight.shape[0] // 3
            parts = (weight.rows(slice(first, first + rows)) for first in range(0, 3 * rows, rows))
            weights |= {
                name.replace("qkv", f"to_{own}"): part for own, part in zip("qkv", parts, strict=True)
            }
        else:
            weights[name] = weight
    weights = single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers(weights)
    width, caption = _shape(weights, "cap_embedder.1.weight", path)
    (size,) = _shape(weights, "layers.0.attention.norm_q.weight", path)
    with init_empty_weights():
        model = diffusers.ZImageTransformer2DModel(
            in_channels=_shape(weights, "all_x_embedder.2-1.weight", path)[1] // 4,
            dim=width,
            n_layers=_count(weights, "layers"),
            n_refiner_layers=_count(weights, "noise_refiner"),
            n_heads=width // size,
            n_kv_heads=width // size,
            cap_feat_dim=caption,
            axes_dims=[size // 4, size * 3 // 8, size * 3 // 8],
        )
    assign(model, weights, dtype, path)
    return model.eval()


def _vae(path: Path, dtype: torch.dtype) -> Any:
    """`ae.safetensors`, by its original names or by those of `diffusers`. Only the decoder is kept."""
    tensors = {name: weight.values(dtype) for name, weight in read_weights(path).items()}
    if levels := _count(tensors, "decoder.up"):
        blocks = {"down_block_types": [None] * levels, "up_block_types": [None] * levels}
        tensors = single_file_utils.convert_ldm_vae_checkpoint(tensors, blocks)
    weights = {name: HostWeight.of(own) for name, own in tensors.items() if name.startswith("decoder.")}
    levels = _count(weights, "decoder.up_blocks")
    channels = [
        _shape(weights, f"decoder.up_blocks.{n}.resnets.0.conv1.weight", path)[0] for n in range(levels)
    ]
    latent_channels = _shape(weights, "decoder.conv_in.weight", path)[1]
    with init_empty_weights():
        model = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * levels,
            up_block_types=("UpDecoderBlock2D",) * levels,
            block_out_channels=tuple(reversed(channels)),
            layers_per_block=_count(weights, "decoder.up_blocks.0.resnets") - 1,
            latent_channels=latent_channels,
            sample_size=1024,
            scaling_factor=VAE_SCALE,
            shift_factor=VAE_SHIFT,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
    del model.encoder
    assign(model, weights, dtype, path)
    return model.eval()


def _encoder_from_folder(folder: Path, dtype: torch.dtype) -> PromptEncoder:
    """A checkpoint of Qwen3, or a pipeline's `text_encoder`, whose tokenizer lies beside it."""
    words = folder if (folder / "tokenizer_config.json").exists() else folder.with_name("tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(words, local_files_only=True)
    model = transformers.Qwen3Model.from_pretrained(
        folder, dtype=dtype, use_safetensors=True, local_files_only=True
    )
    table = HostWeight.of(model.embed_tokens.weight)
    del model.embed_tokens
    stream_linears(model, dtype)

    def encode(text: str, special: bool) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not special))

    return PromptEncoder(model, table, encode, dtype)


def _encoder_from_gguf(path: Path, dtype: torch.dtype) -> PromptEncoder:
    if path.suffix != ".gguf":
        raise ModelError(f"{path} has no tokenizer; the text encoder must be a GGUF or a folder of Qwen3")
    with GgufFile(path) as file:
        keys, tokenizer = Hyperparameters(file), Tokenizer(file.metadata)
    if keys.architecture != "qwen3":
        keys.refuse(f"Z-Image's text encoder is a qwen3, not a {keys.architecture}")
    settings: dict[str, Any] = {
        "hidden_size": keys.width,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": keys.count("attention.head_count"),
        "num_key_value_heads": keys.count("attention.head_count_kv"),
        "head_dim": keys.count("attention.key_length"),
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {"rope_type": "default", "rope_theta": keys.real("rope.freq_base")},
    }
    with init_empty_weights():
        model = transformers.Qwen3Model(transformers.Qwen3Config(**settings))
    del model.embed_tokens
    stored, names = (
        read_weights(path),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, settings["num_hidden_layers"]),
    )
    found = {name: names.get_name(f"model.{name}", [".weight"]) for name, _ in model.named_parameters()}
    assign(model, {name: stored[own] for name, own in found.items() if own in stored}, dtype, path)
    _shape(stored, "token_embd.weight", path)
    return PromptEncoder(
        model.eval(),
        stored["token_embd.weight"],
        lambda text, special: tokenizer.encode(text, False, special),
        dtype,
    )


def _shape(weights: Mapping[str, HostWeight], name: str, path: Path) -> tuple[int, ...]:
    if name not in weights:
        raise ModelError(f"{path}: tensor {name} is missing")
    return weights[name].shape


def _count(names: Collection[str], prefix: str) -> int:
    """Of the numbered blocks under a prefix."""
    return len({found[1] for name in names if (found := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})
