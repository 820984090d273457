"""The published sizes of the models that `synth` imitates, by its names for them."""

from collections.abc import Mapping
from dataclasses import replace

from headrace.bench.synthetic import families, hybrid_families, sparse_families
from headrace.bench.synthetic.shape import Shape
from headrace.formats.types import Type as Q

# fmt: off
GPT_OSS = families.GptOss(
    "gpt-oss", layers=24, vocabulary_size=201088, hidden=2880, heads=64, kv_heads=8, head_dim=64, ffn=2880,
    experts=32, top_k=4, expert_ffn=2880, rope_base=1.5e5, quant=Q.Q8_0, output_quant=Q.Q8_0,
)

SHAPES: Mapping[str, Shape] = {
    "qwen3moe-30b": families.Qwen3(
        "qwen3moe", layers=48, vocabulary_size=151936, hidden=2048, heads=32, kv_heads=4, head_dim=128,
        ffn=768, experts=128, top_k=8, expert_ffn=768,
    ),
    "qwen35moe-35b": families.HybridQwen(
        "qwen35moe", layers=40, vocabulary_size=248320, hidden=2048, heads=16, kv_heads=2, head_dim=256,
        ffn=512, experts=256, top_k=8, expert_ffn=512, value_heads=32, quant=Q.Q8_0,
    ),
    "qwen35moe-122b": families.HybridQwen(
        "qwen35moe", layers=48, vocabulary_size=248320, hidden=3072, heads=32, kv_heads=2, head_dim=256,
        ffn=1024, experts=256, top_k=8, expert_ffn=1024, value_heads=64, rope_base=1e7, quant=Q.Q8_0,
    ),
    "qwen35-27b": families.HybridQwen(
        "qwen35", layers=64, vocabulary_size=248320, hidden=5120, heads=24, kv_heads=4, head_dim=256,
        ffn=17408, value_heads=48, rope_base=1e7,
    ),
    "qwen3-coder-next": families.HybridQwen(
        "qwen3next", layers=48, vocabulary_size=151936, hidden=2048, heads=16, kv_heads=2, head_dim=256,
        ffn=5120, experts=512, top_k=10, expert_ffn=512, value_heads=32, rope_base=5e6, quant=Q.Q8_0,
    ),
    "qwen38-flash-next": sparse_families.Qwen4(
        "qwen4exp", layers=48, vocabulary_size=248320, hidden=2560, heads=24, kv_heads=2, head_dim=256,
        ffn=640, experts=512, top_k=10, expert_ffn=640, value_heads=48, rope_base=1e7,
        ngrams_per_token=2e7 / 248320, quant=Q.Q6_K,
    ),
    "mixtral-8x7b": Shape(
        "llama", layers=32, vocabulary_size=32000, hidden=4096, heads=32, kv_heads=8, head_dim=128, ffn=14336,
        experts=8, top_k=2, expert_ffn=14336,
    ),
    "mixtral-8x22b": Shape(
        "llama", layers=56, vocabulary_size=32000, hidden=6144, heads=48, kv_heads=8, head_dim=128, ffn=16384,
        experts=8, top_k=2, expert_ffn=16384, epsilon=1e-5,
    ),
    "llama31-8b": families.Llama3(
        "llama", layers=32, vocabulary_size=128256, hidden=4096, heads=32, kv_heads=8, head_dim=128,
        ffn=14336, rope_base=5e5, rope_factor=8, high_freq_factor=4, epsilon=1e-5, quant=Q.Q8_0,
        output_quant=Q.Q8_0,
    ),
    "llama4-scout": families.Llama4(
        "llama4", layers=48, vocabulary_size=202048, hidden=5120, heads=40, kv_heads=8, head_dim=128,
        ffn=16384, experts=16, top_k=1, expert_ffn=8192, rope_base=5e5, rope_factor=16, high_freq_factor=1,
        epsilon=1e-5,
    ),
    "gpt-oss-20b": GPT_OSS,
    "gpt-oss-120b": replace(GPT_OSS, layers=36, experts=128),
    "glm45-air": families.Glm4(
        "glm4moe", layers=46, vocabulary_size=151552, hidden=4096, heads=96, kv_heads=8, head_dim=128,
        ffn=10944, experts=128, top_k=8, expert_ffn=1408, routed_scale=1.0, epsilon=1e-5,
    ),
    "glm47-flash": families.Glm4Mla(
        "deepseek2", layers=47, vocabulary_size=154880, hidden=2048, heads=20, kv_heads=1, head_dim=256,
        ffn=10240, experts=64, top_k=4, expert_ffn=1536, routed_scale=1.8, q_rank=768, kv_rank=512,
        epsilon=1e-5,
    ),
    "glm52": sparse_families.GlmDsa(
        "glm-dsa", layers=78, vocabulary_size=154880, hidden=6144, heads=64, kv_heads=1, head_dim=256,
        ffn=12288, experts=256, top_k=8, expert_ffn=2048, routed_scale=2.5, q_rank=2048, index_heads=32,
        index_top_k=2048, dense_layers=3, epsilon=1e-5,
    ),
    "glm53-flash": sparse_families.Glm5Next(
        "glm5-next", layers=45, vocabulary_size=154880, hidden=4096, heads=64, kv_heads=1, head_dim=256,
        ffn=12288, experts=288, top_k=8, expert_ffn=2048, routed_scale=2.5, q_rank=1536, index_heads=32,
        index_top_k=2048, dense_layers=3, epsilon=1e-5, quant=Q.Q6_K,
    ),
    "deepseek-v4-flash": sparse_families.DeepSeek4(
        "deepseek4", layers=43, vocabulary_size=129280, hidden=4096, heads=64, kv_heads=1, head_dim=512,
        ffn=2048, experts=256, top_k=6, expert_ffn=2048, routed_scale=1.5, q_rank=1024, index_heads=64,
        index_top_k=512, rope_base=1e4, quant=Q.Q8_0, output_quant=Q.Q8_0,
    ),
    "deepseek-v41-flash": sparse_families.DeepSeek41(
        "deepseek41", layers=40, vocabulary_size=129280, hidden=5120, heads=64, kv_heads=1, head_dim=512,
        ffn=2304, experts=384, top_k=6, expert_ffn=2304, routed_scale=1.5, q_rank=1280, index_heads=32,
        index_top_k=512, hash_layers=0, ngrams_per_token=1.6e7 / 129280, rope_base=1e4, epsilon=1e-20,
        quant=Q.Q8_0, output_quant=Q.Q8_0,
    ),
    "gemma4-26b": families.Gemma4(
        "gemma4", layers=30, vocabulary_size=262144, hidden=2816, heads=16, kv_heads=2, head_dim=512,
        ffn=2112, experts=128, top_k=8, expert_ffn=704, swa_kv_heads=8, swa_head_dim=256,
    ),
    "nemotron-nano-9b": families.NemotronH(
        "nemotron_h", layers=56, vocabulary_size=131072, hidden=4480, heads=40, kv_heads=8, head_dim=128,
        ffn=15680, ssm_heads=128, ssm_head_dim=80, epsilon=1e-5,
        pattern="M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    ),
    "nemotron-nano-30b": families.NemotronH(
        "nemotron_h_moe", layers=52, vocabulary_size=131072, hidden=2688, heads=32, kv_heads=2, head_dim=128,
        ffn=1856, experts=128, top_k=6, expert_ffn=1856, shared_ffn=3712, routed_scale=2.5, ssm_heads=64,
        ssm_head_dim=64, epsilon=1e-5, pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    ),
    "granite4-h-small": hybrid_families.GraniteHybrid(
        "granitehybrid", layers=40, vocabulary_size=100352, hidden=4096, heads=32, kv_heads=8, head_dim=128,
        ffn=1536, experts=72, top_k=10, expert_ffn=768, first_attention=5, period=10, epsilon=1e-5,
    ),
    "lfm2-24b": hybrid_families.Lfm2(
        "lfm2moe", layers=40, vocabulary_size=65536, hidden=2048, heads=32, kv_heads=8, head_dim=64,
        ffn=11776, experts=64, top_k=4, expert_ffn=1536, first_attention=2, period=4, epsilon=1e-5,
    ),
    "kimi-linear-48b": hybrid_families.KimiLinear(
        "kimi-linear", layers=27, vocabulary_size=163840, hidden=2304, heads=32, kv_heads=1, head_dim=192,
        ffn=9216, experts=256, top_k=8, expert_ffn=1024, first_attention=3, period=4, dense_layers=1,
        routed_scale=2.446, epsilon=1e-5,
    ),
    "ling3-flash": hybrid_families.Ling3(
        "bailingmoe3", layers=42, vocabulary_size=157184, hidden=2560, heads=32, kv_heads=1, head_dim=192,
        ffn=6144, experts=512, top_k=8, expert_ffn=768, first_attention=5, period=6, dense_layers=2,
        routed_scale=2.5, rope_base=6e6,
    ),
    "mistral-small4": hybrid_families.Mistral4(
        "mistral4", layers=36, vocabulary_size=131072, hidden=4096, heads=32, kv_heads=1, head_dim=128,
        ffn=12288, experts=128, top_k=4, expert_ffn=2048, q_rank=1024, kv_rank=256, rope_base=1e4,
    ),
    "minimax-m2": hybrid_families.MiniMaxM2(
        "minimax-m2", layers=62, vocabulary_size=200064, hidden=3072, heads=48, kv_heads=8, head_dim=128,
        ffn=1536, experts=256, top_k=8, expert_ffn=1536, rope_base=5e6,
    ),
    "minimax-m3": hybrid_families.MiniMaxM3(
        "minimax-m3", layers=60, vocabulary_size=200064, hidden=6144, heads=64, kv_heads=4, head_dim=128,
        ffn=12288, experts=128, top_k=4, expert_ffn=3072, dense_layers=3, routed_scale=2.0, rope_base=5e6,
    ),
}
# fmt: on
