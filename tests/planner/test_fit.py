from dataclasses import replace

import torch
from support.golden import golden
from support.serving import RECURRENT

from headrace.config import ModelConfig, SpeculativeConfig
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.models.registry import build
from headrace.planner.fit import fit
from headrace.planner.memory import Budget
from headrace.sizes import GIB, MIB


def test_only_spare_memory_keeps_the_state_of_idle_conversations():
    gpu = replace(open_backend("cpu"), dtype=torch.float16, ffn_dtype=torch.bfloat16, tensor_cores=True)

    def plan_in(nbytes):
        with GgufFile(golden(RECURRENT).path) as file:
            model = build(
                file, ModelConfig(256, slots=4, speculation=SpeculativeConfig.parse("none", 0, None))
            )
            return fit(model, gpu, lambda overhead: [Budget("--vram", nbytes, overhead)])[1]

    roomy, tight = plan_in(8 * GIB), plan_in(64 * MIB)
    assert (roomy.offloads, tight.offloads) == (False, False)
    assert roomy.footprint.state_count == tight.footprint.state_count + 3
