"""The real models that stand-ins imitate, in their published sizes."""

from collections.abc import Mapping
from dataclasses import replace

from headrace.bench.synthetic.families import (
    Gemma4,
    Glm4,
    GptOss,
    HybridQwen,
    LatentGlm4,
    Llama3,
    Llama4,
    NemotronH,
    Qwen3,
    Shape,
)
from headrace.bench.synthetic.sparse_families import DeepSeek4, DeepSeek41, Glm5Next, GlmDsa, Qwen4
from headrace.formats.types import Type as Q

# fmt: off
GPT_OSS = GptOss(
    "gpt-oss", layers=24, vocabulary_size=201088, width=2880, heads=64, kv_heads=8, head=64, ff=2880,
    experts=32, used=4, expert_ff=2880, rope_base=1.5e5, trunk=Q.Q8_0, output=Q.Q8_0,
)

SHAPES: Mapping[str, Shape] = {
    "qwen3moe-30b": Qwen3(
        "qwen3moe", layers=48, vocabulary_size=151936, width=2048, heads=32, kv_heads=4, head=128, ff=768,
        experts=128, used=8, expert_ff=768,
    ),
    "qwen35moe-35b": HybridQwen(
        "qwen35moe", layers=40, vocabulary_size=248320, width=2048, heads=16, kv_heads=2, head=256, ff=512,
        experts=256, used=8, expert_ff=512, value_heads=32, trunk=Q.Q8_0,
    ),
    "qwen35moe-122b": HybridQwen(
        "qwen35moe", layers=48, vocabulary_size=248320, width=3072, heads=32, kv_heads=2, head=256, ff=1024,
        experts=256, used=8, expert_ff=1024, value_heads=64, rope_base=1e7, trunk=Q.Q8_0,
    ),
    "qwen35-27b": HybridQwen(
        "qwen35", layers=64, vocabulary_size=248320, width=5120, heads=24, kv_heads=4, head=256, ff=17408,
        value_heads=48, rope_base=1e7,
    ),
    "qwen3-coder-next": HybridQwen(
        "qwen3next", layers=48, vocabulary_size=151936, width=2048, heads=16, kv_heads=2, head=256, ff=5120,
        experts=512, used=10, expert_ff=512, value_heads=32, rope_base=5e6, trunk=Q.Q8_0,
    ),
    "qwen38-flash-next": Qwen4(
        "qwen4exp", layers=48, vocabulary_size=248320, width=2560, heads=24, kv_heads=2, head=256, ff=640,
        experts=512, used=10, expert_ff=640, value_heads=48, rope_base=1e7, ngrams_per_token=2e7 / 248320,
        trunk=Q.Q6_K,
    ),
    "mixtral-8x7b": Shape(
        "llama", layers=32, vocabulary_size=32000, width=4096, heads=32, kv_heads=8, head=128, ff=14336,
        experts=8, used=2, expert_ff=14336,
    ),
    "mixtral-8x22b": Shape(
        "llama", layers=56, vocabulary_size=32000, width=6144, heads=48, kv_heads=8, head=128, ff=16384,
        experts=8, used=2, expert_ff=16384, epsilon=1e-5,
    ),
    "llama31-8b": Llama3(
        "llama", layers=32, vocabulary_size=128256, width=4096, heads=32, kv_heads=8, head=128, ff=14336,
        rope_base=5e5, stretch=8, fast_turns=4, epsilon=1e-5, trunk=Q.Q8_0, output=Q.Q8_0,
    ),
    "llama4-scout": Llama4(
        "llama4", layers=48, vocabulary_size=202048, width=5120, heads=40, kv_heads=8, head=128, ff=16384,
        experts=16, used=1, expert_ff=8192, rope_base=5e5, stretch=16, fast_turns=1, epsilon=1e-5,
    ),
    "gpt-oss-20b": GPT_OSS,
    "gpt-oss-120b": replace(GPT_OSS, layers=36, experts=128),
    "glm45-air": Glm4(
        "glm4moe", layers=46, vocabulary_size=151552, width=4096, heads=96, kv_heads=8, head=128, ff=10944,
        experts=128, used=8, expert_ff=1408, routed_scale=1.0, epsilon=1e-5,
    ),
    "glm47-flash": LatentGlm4(
        "deepseek2", layers=47, vocabulary_size=154880, width=2048, heads=20, kv_heads=1, head=256, ff=10240,
        experts=64, used=4, expert_ff=1536, routed_scale=1.8, query_rank=768, latent=512, epsilon=1e-5,
    ),
    "glm52": GlmDsa(
        "glm-dsa", layers=78, vocabulary_size=154880, width=6144, heads=64, kv_heads=1, head=256, ff=12288,
        experts=256, used=8, expert_ff=2048, routed_scale=2.5, query_rank=2048, index_heads=32,
        chosen_keys=2048, dense_layers=3, epsilon=1e-5,
    ),
    "glm53-flash": Glm5Next(
        "glm5-next", layers=45, vocabulary_size=154880, width=4096, heads=64, kv_heads=1, head=256, ff=12288,
        experts=288, used=8, expert_ff=2048, routed_scale=2.5, query_rank=1536, index_heads=32,
        chosen_keys=2048, dense_layers=3, epsilon=1e-5, trunk=Q.Q6_K,
    ),
    "deepseek-v4-flash": DeepSeek4(
        "deepseek4", layers=43, vocabulary_size=129280, width=4096, heads=64, kv_heads=1, head=512, ff=2048,
        experts=256, used=6, expert_ff=2048, routed_scale=1.5, query_rank=1024, index_heads=64,
        chosen_keys=512, rope_base=1e4, trunk=Q.Q8_0, output=Q.Q8_0,
    ),
    "deepseek-v41-flash": DeepSeek41(
        "deepseek41", layers=40, vocabulary_size=129280, width=5120, heads=64, kv_heads=1, head=512, ff=2304,
        experts=384, used=6, expert_ff=2304, routed_scale=1.5, query_rank=1280, index_heads=32,
        chosen_keys=512, hash_layers=0, ngrams_per_token=1.6e7 / 129280, rope_base=1e4, epsilon=1e-20,
        trunk=Q.Q8_0, output=Q.Q8_0,
    ),
    "gemma4-26b": Gemma4(
        "gemma4", layers=30, vocabulary_size=262144, width=2816, heads=16, kv_heads=2, head=512, ff=2112,
        experts=128, used=8, expert_ff=704, window_kv_heads=8, window_head=256,
    ),
    "nemotron-nano-9b": NemotronH(
        "nemotron_h", layers=56, vocabulary_size=131072, width=4480, heads=40, kv_heads=8, head=128, ff=15680,
        state_heads=128, state_head=80, epsilon=1e-5,
        pattern="M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    ),
    "nemotron-nano-30b": NemotronH(
        "nemotron_h_moe", layers=52, vocabulary_size=131072, width=2688, heads=32, kv_heads=2, head=128,
        ff=1856, experts=128, used=6, expert_ff=1856, shared_ff=3712, routed_scale=2.5,
        state_heads=64, state_head=64, epsilon=1e-5,
        pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    ),
}
# fmt: on
