"""/infill: writes the code between a prefix and a suffix, with a prompt laid out as llama-server's is."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, BeforeValidator, Field
from starlette.exceptions import HTTPException
from starlette.routing import Route

from headrace import limits
from headrace.engine.async_engine import AsyncEngine
from headrace.server.json_io import Items, post
from headrace.server.llama_cpp.completion import CompletionWriter, complete
from headrace.server.protocol import PromptParts, RawBody, as_list
from headrace.server.tokenization import encode_parts, encode_within, token_limit
from headrace.vision.tokens import Prompt

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

WINDOW = 2048  # tokens around the cursor, three quarters of them before it: llama-server's default batch
_REPLY_TOKENS = 128  # that the other files leave room for, if the request sets no limit


def routes(async_engine: AsyncEngine) -> list[Route]:
    return [post("/infill", partial(complete, async_engine, InfillBody, CompletionWriter))]


class _File(BaseModel):
    text: str
    filename: str = "tmp"


class InfillBody(RawBody):
    input_prefix: Annotated[PromptParts, BeforeValidator(as_list)] = Field(exclude=True)
    input_suffix: Annotated[PromptParts, BeforeValidator(as_list)] = Field(exclude=True)
    input_extra: Items[_File] = Field([], max_length=limits.INFILL_FILES, exclude=True)
    prompt: str = Field("", exclude=True)  # the end of the prefix, which is never cut

    def encode(self, engine: "Engine", context: int) -> list[Prompt]:
        """The other files, then the prefix and suffix. What does not fit is cut, furthest from the cursor."""
        tokenizer, roles = engine.tokenizer, engine.tokenizer.roles
        if missing := [role for role in ("fim_pre", "fim_suf", "fim_mid") if role not in roles]:
            raise HTTPException(501, f"this model cannot fill in: its vocabulary has no {missing[0]} token")

        def ids(field: str, parts: list[int | str]) -> list[int]:
            encode = partial(encode_parts, tokenizer, parts, add_special=False, parse_special=False)
            return encode_within(token_limit(context), field, tokenizer, parts, encode, parse_special=False)

        window, typed = min(WINDOW, context), ids("prompt", [self.prompt])
        prefix = _last(ids("input_prefix", self.input_prefix), window // 4 * 3)
        suffix = ids("input_suffix", self.input_suffix)[: max(0, window // 4 - 2 - len(typed))]
        bos = [roles["bos"]] if tokenizer.adds_bos else []
        own = [*bos, roles["fim_pre"], *prefix, *typed, roles["fim_suf"], *suffix, roles["fim_mid"]]
        reply = self.n_predict if self.n_predict >= 0 else _REPLY_TOKENS
        room = min(context - WINDOW - 2 * reply, context - len(own) - 1)
        return [Prompt(_last(ids("input_extra", self._repository(roles)), room) + own)]

    def _repository(self, roles: dict[str, int]) -> list[int | str]:
        """The other files, and the heading of this one. The fixed names are those that llama-server uses."""
        parts: list[int | str] = [roles["fim_rep"], "myproject\n"] if "fim_rep" in roles else []
        if "fim_sep" not in roles:
            return parts + [
                part for file in self.input_extra for part in ("\n\n--- snippet ---\n\n", file.text)
            ]
        for file in self.input_extra:
            parts += [roles["fim_sep"], file.filename + "\n", file.text]
        return [*parts, roles["fim_sep"], "filename\n"]


def _last(ids: list[int], count: int) -> list[int]:
    return ids[-count:] if count > 0 else []
