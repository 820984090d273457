"""What the flags of `serve` say about requests."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from starlette.requests import Request

from headrace.engine.sampler import SamplingParams
from headrace.server.json_io import Json, without_nulls

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


@dataclass(eq=False)
class ServerOptions:
    aliases: tuple[str, ...] = ()  # names of the model
    sampling: Json = field(default_factory=dict)  # the fields of `SamplingParams` that flags have set
    fields: Json = field(default_factory=dict)  # defaults of a body's other fields
    template_kwargs: Json = field(default_factory=dict)
    disabled: frozenset[str] = frozenset()  # of "ui", "slots" and "metrics"
    pooling: str | None = None  # of embeddings, in place of the one that the model's file names
    embd_normalize: int = 2
    _params: Json = field(default_factory=dict, init=False)

    @staticmethod
    def of(http: Request) -> "ServerOptions":
        options: ServerOptions = http.app.state.options
        return options

    def model_name(self, engine: "Engine") -> str:
        return min(self.aliases, default=engine.file.path.name)  # llama-server's choice among several

    def defaults(self, engine: "Engine") -> Json:
        """For the fields that a body leaves out: the flags, then the model's file, then llama.cpp's."""
        if not self._params:
            params = SamplingParams.for_model(engine.file.metadata, **self.sampling)
            self._params = {"seed": -1} | without_nulls(asdict(params))
        return self._params | self.fields
