"""Gives a model that is being loaded its vision projector, if it has one."""

import logging
from contextlib import ExitStack
from typing import NamedTuple

from headrace.config import VisionConfig
from headrace.errors import BudgetError, ModelError
from headrace.kernels.backend import Backend
from headrace.kv_cache.disk_cache import model_fingerprint
from headrace.models.model import Model
from headrace.planner.images import EncoderPlan
from headrace.planner.memory import MemoryPlan
from headrace.text.tokenizer import Tokenizer
from headrace.vision.processor import ImageProcessor
from headrace.vision.registry import find_projector, open_projector
from headrace.vision.sizes import TokenRange

log = logging.getLogger(__name__)


class Vision(NamedTuple):
    processor: ImageProcessor
    encoder: EncoderPlan


def plan_vision(
    model: Model, tokenizer: Tokenizer, plan: MemoryPlan, backend: Backend, config: VisionConfig,
    on_failure: ExitStack,
) -> tuple[MemoryPlan, Vision | None]:  # fmt: skip
    """A projector that was only found, not named, never keeps the model from loading."""
    if isinstance(config.mmproj, bool):
        projector = find_projector(model, tokenizer) if config.mmproj else None
    else:
        projector = open_projector(config.mmproj, model, tokenizer)
    if not projector:
        return plan, None
    file, least = on_failure.enter_context(projector.loader.file), config.min_tokens or projector.tokens.least
    wanted = TokenRange(least, config.max_tokens or max(least, projector.tokens.most))
    try:
        encoder = EncoderPlan(projector, backend)
        plan, tokens = encoder.fit(plan, wanted)
    except (BudgetError, ModelError) as error:
        if config.mmproj is not True:
            raise
        log.warning("images are left out: %s", error)
        file.close()
        return plan, None
    limited = "" if tokens.most == wanted.most else f", not {wanted.most}: there is no room for more"
    log.info("%s encodes images, in %d to %d tokens%s", file.path.name, *tokens, limited)
    return plan, Vision(ImageProcessor(projector, tokens, model_fingerprint(file, (), None)), encoder)
