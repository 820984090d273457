"""The flags of `serve` for its chat template, its names and its routes."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from headrace.cli.options import split_commas
from headrace.cli.request_defaults import RequestDefaults, json_object
from headrace.cli.sampling import SamplingOptions
from headrace.cli.text_input import read_text
from headrace.config import POOLINGS
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.server.options import ServerOptions

_ON, _OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")


@dataclass(frozen=True)
class ReplyOptions:
    heading: ClassVar = "Chats, embeddings and routes"

    alias: Annotated[
        str | None, Option("-a", "--alias", metavar="NAME,...", help="The model's name. Default: the file's.")
    ] = None
    chat_template: Annotated[
        str | None, Option(metavar="JINJA", help="A template to use in place of the model's.")
    ] = None
    chat_template_file: Annotated[Path | None, Option(metavar="FILE", help="The same, from a file.")] = None
    chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help="An object of variables for the template.")
    ] = "{}"
    reasoning: Annotated[str, Option("-rea", "--reasoning", metavar="WAY", help="on, off or auto.")] = "auto"
    reasoning_effort: Annotated[str, Option(metavar="LEVEL", help="Such as low or high.")] = "default"
    reasoning_preserve: Annotated[
        bool | None,
        Option("--reasoning-preserve/--no-reasoning-preserve", help="Keep earlier turns' reasoning."),
    ] = None
    pooling: Annotated[
        str | None,
        Option(metavar="TYPE", help=f"Of embeddings: {', '.join(POOLINGS)}. Default: the file's."),
    ] = None
    rerank: Annotated[bool, Option("--rerank", "--reranking", help="The same as --pooling rank.")] = False
    embeddings: Annotated[bool, Option("--embedding", "--embeddings", hidden=True)] = False  # always on
    embd_normalize: Annotated[
        int, Option(min=-1, metavar="N", help="The norm of embeddings; 2: Euclidean, -1: none.")
    ] = 2
    show_ui: Annotated[bool, Option("--ui/--no-ui", "--webui/--no-webui", help="Serve the page at /.")] = True
    show_slots: Annotated[bool, Option("--slots/--no-slots", help="Serve /slots.")] = True
    show_metrics: Annotated[bool, Option("--metrics/--no-metrics", help="Serve /metrics.")] = True

    def server_options(
        self, sampling: SamplingOptions, defaults: RequestDefaults, name: str | None = None
    ) -> "ServerOptions":
        """`name` is the model's if it has no alias, in place of its file's."""
        from headrace.server.options import ServerOptions

        if self.pooling not in (None, *POOLINGS):
            raise HeadraceError(f"--pooling must be one of {', '.join(POOLINGS)}, not {self.pooling!r}")
        shown = {"ui": self.show_ui, "slots": self.show_slots, "metrics": self.show_metrics}
        return ServerOptions(
            aliases=split_commas("--alias", name if self.alias is None else self.alias),
            sampling=sampling.given,
            fields=defaults.fields(),
            template_kwargs=self._template_kwargs(),
            disabled=frozenset(route for route, on in shown.items() if not on),
            pooling="rank" if self.rerank else self.pooling,
            embd_normalize=self.embd_normalize,
        )

    def read_template(self) -> str | None:
        if self.chat_template_file:
            return read_text(self.chat_template_file)
        if self.chat_template is not None and "{" not in self.chat_template:
            raise HeadraceError(
                f"--chat-template {self.chat_template!r} is not supported: there are no built-in templates; "
                "leave it out to use the model's own, or give Jinja"
            )
        return self.chat_template

    def _template_kwargs(self) -> dict[str, Any]:
        kwargs = json_object("--chat-template-kwargs", self.chat_template_kwargs)
        if self.reasoning in _ON + _OFF:
            kwargs["enable_thinking"] = self.reasoning in _ON
        elif self.reasoning not in ("auto", "-1"):
            raise HeadraceError(f"--reasoning must be on, off or auto, not {self.reasoning!r}")
        if self.reasoning_effort != "default":
            kwargs["reasoning_effort"] = self.reasoning_effort
        if self.reasoning_preserve is not None:
            kwargs["preserve_reasoning"] = self.reasoning_preserve
        return kwargs
