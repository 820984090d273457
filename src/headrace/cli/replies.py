"""The flags of `serve` that shape its replies, apart from sampling."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headrace import limits
from headrace.cli.options import split_commas
from headrace.cli.sampling import SamplingOptions
from headrace.cli.text_input import read_text
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.server.options import ServerOptions

_THINKING = {"auto": {}, "on": {"enable_thinking": True}, "off": {"enable_thinking": False}}


@dataclass(frozen=True)
class ReplyOptions:
    alias: Annotated[
        str | None, Option("-a", "--alias", metavar="NAME,...", help="The model's name. Default: the file's.")
    ] = None
    predict: Annotated[
        int, Option("-n", "--predict", "--n-predict", min=-1, help="Most tokens to generate; -1: no limit.")
    ] = -1
    chat_template_file: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None
    chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help="An object of variables for the template.")
    ] = "{}"
    reasoning: Annotated[str, Option("-rea", "--reasoning", metavar="WAY", help="on, off or auto.")] = "auto"
    reasoning_budget: Annotated[
        int, Option(min=-1, metavar="N", help="Close the reasoning after N tokens; -1: no limit.")
    ] = -1
    reasoning_budget_message: Annotated[
        str, Option(metavar="TEXT", help="The last words of reasoning that is closed so.")
    ] = ""
    verbose: Annotated[bool, Option("--verbose", help="Show the prompt in OpenAI's replies.")] = False
    show_ui: Annotated[bool, Option("--ui/--no-ui", help="Serve the page at /.")] = True
    show_slots: Annotated[bool, Option("--slots/--no-slots", help="Serve /slots.")] = True
    show_metrics: Annotated[bool, Option("--metrics/--no-metrics", help="Serve /metrics.")] = True

    def server_options(self, sampling: SamplingOptions) -> "ServerOptions":
        from headrace.server.options import ServerOptions

        message = self.reasoning_budget_message
        limits.check("--reasoning-budget-message", len(message), limits.STOP_CHARACTERS, "characters")
        defaults = (
            ("n_predict", self.predict, -1),
            ("reasoning_budget_tokens", self.reasoning_budget, -1),
            ("reasoning_budget_message", message, ""),
            ("verbose", self.verbose, False),
        )
        shown = {"ui": self.show_ui, "slots": self.show_slots, "metrics": self.show_metrics}
        return ServerOptions(
            aliases=split_commas("--alias", self.alias),
            sampling=sampling.given,
            fields={name: value for name, value, unset in defaults if value != unset},
            template_kwargs=self._template_kwargs(),
            disabled=frozenset(name for name, on in shown.items() if not on),
        )

    def read_template(self) -> str | None:
        return None if self.chat_template_file is None else read_text(self.chat_template_file)

    def _template_kwargs(self) -> dict[str, Any]:
        if self.reasoning not in _THINKING:
            raise HeadraceError(f"--reasoning must be on, off or auto, not {self.reasoning!r}")
        try:
            kwargs = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError) as error:
            raise HeadraceError(f"--chat-template-kwargs is not valid JSON: {error}") from None
        if not isinstance(kwargs, dict):
            raise HeadraceError('--chat-template-kwargs must be an object, as in {"enable_thinking": false}')
        return kwargs | _THINKING[self.reasoning]
