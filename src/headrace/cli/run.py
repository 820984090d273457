"""`headrace run`."""

import json
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from headrace.cli.console import say
from headrace.cli.options import Context, Loader, loads_a_model, option_group
from headrace.cli.sampling import SamplingOptions
from headrace.cli.text_input import read_piped, read_text, stdin_is_piped
from headrace.errors import HeadraceError
from headrace.formats.image import ImageFile

PIPE_WAIT = 3.0  # seconds to wait for piped input to start, including the time to load the model
_THINKING = {"on": True, "off": False, "auto": None}


@dataclass(frozen=True)
class PromptOptions:
    """A group, so that its argument can follow the loader's MODEL."""

    words: Annotated[list[str] | None, Argument(metavar="PROMPT", help="The prompt. Without one, chat.")] = (
        None
    )
    prompt: Annotated[
        str | None, Option("-p", "--prompt", metavar="TEXT", help="Another way to give PROMPT.")
    ] = None
    file: Annotated[
        Path | None, Option("-f", "--file", help="A file to add to the prompt; -: standard input.")
    ] = None

    def parts(self, raw: bool) -> list[str]:
        """The texts of those that are given."""
        if self.words and self.prompt is not None:
            raise HeadraceError(f"give one prompt, not both -p and {' '.join(self.words)!r}; quote its words")
        typed = " ".join(self.words) if self.words else self.prompt
        if typed == "":
            raise HeadraceError("the prompt is empty")
        parts = [typed] if typed else []
        if self.file:
            parts.append(_trimmed(read_text(self.file), raw))
        if raw and not parts:
            raise HeadraceError("--raw needs a prompt; give PROMPT or -f")
        return parts


@option_group(SamplingOptions)
@option_group(PromptOptions)
@loads_a_model
def run(
    load: Loader,
    prompt_options: PromptOptions,
    sampling: SamplingOptions,
    system: Annotated[
        str | None, Option("-sys", "--system-prompt", metavar="TEXT", help="The system message.")
    ] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image for the first message. May be repeated.")
    ] = None,
    json_schema: Annotated[
        str | None,
        Option("-j", "--json-schema", metavar="JSON", help="Reply in JSON of this schema; {}: any object."),
    ] = None,
    json_schema_file: Annotated[
        Path | None, Option("-jf", "--json-schema-file", help="A file that holds that schema.")
    ] = None,
    reasoning: Annotated[
        str, Option("-rea", "--reasoning", metavar="WAY", help="Whether the model thinks: on, off or auto.")
    ] = "auto",
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    predict: Annotated[
        int, Option("-n", "--predict", "--n-predict", min=-2, help="Most tokens to generate; -1: no limit.")
    ] = -1,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Never choose a token that ends the reply.")
    ] = False,
    history: Annotated[
        bool, Option("--history/--no-history", help="Keep what is typed in a chat for later ones.")
    ] = True,
    context: Context = None,
) -> None:
    """Answer a prompt, or chat if none is given. Piped input is added to the prompt."""
    parts = prompt_options.parts(raw)
    if reasoning not in _THINKING:
        raise HeadraceError(f"--reasoning must be on, off or auto, not {reasoning!r}")
    for flag, given in (
        ("-sys", system is not None),
        ("--reasoning", reasoning != "auto"),
        ("--image", bool(image)),
    ):
        if raw and given:
            raise HeadraceError(f"{flag} needs the chat template, which --raw leaves out")
    opening: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    images = [_checked_image(path) for path in image or ()]
    settings: dict[str, Any] = {"max_tokens": max(predict, -1), "ignore_eos": ignore_eos, "stream": True}
    settings |= sampling.given | {"schema": _schema(json_schema, json_schema_file)}

    deadline = time.monotonic() + PIPE_WAIT
    piped = read_piped(wait=0) if parts and stdin_is_piped(besides=prompt_options.file) else ""

    from headrace.cli.chat import chat, print_reply

    with load(context) as engine:
        if piped is None and (piped := read_piped(deadline - time.monotonic())) is None:
            say("Warning: nothing has arrived on standard input, so it is left out. To wait for it, add -f -")
        text = "\n\n".join([*parts, _trimmed(piped, raw)] if piped and piped.strip() else parts)
        if not raw and not engine.template.present:
            if not parts or opening or images:
                raise HeadraceError(
                    f"{engine.file.path} has no chat template; give a prompt, and no -sys or --image"
                )
            say("The model has no chat template, so it continues the prompt as it is.")
            raw = True
        ask = partial(engine.chat, enable_thinking=_THINKING[reasoning], **settings)
        asked: list[Any] = engine.with_images(text, images) if images else [{"role": "user", "content": text}]
        if not parts:
            chat(engine, ask, opening, history, asked[0]["content"] if images else [])
            return
        messages = [*opening, *asked]
        reply = print_reply(
            engine, partial(engine.complete, text, **settings) if raw else partial(ask, messages)
        )
        if settings["schema"] is not None and reply.finish_reason == "length":
            raise HeadraceError("the reply ended before its JSON was complete; raise -n or -c")


def _checked_image(path: Path) -> bytes:
    """Decodes it, so that a damaged one is found before the model loads."""
    (file := ImageFile.read(path)).decode()
    return file.data


def _schema(text: str | None, file: Path | None) -> dict[str, Any] | None:
    """Reads the schema and checks it, so that a mistake is found before the model loads."""
    if text is not None and file:
        raise HeadraceError("give either --json-schema or --json-schema-file, not both")
    name, text = (str(file), read_text(file)) if file else ("--json-schema", text)
    if text is None:
        return None
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "" if file else "; for a file, use --json-schema-file"
        raise HeadraceError(f"{name} is not valid JSON: {error}{hint}") from error
    if not isinstance(schema, dict):
        raise HeadraceError(f"{name} must be a JSON object")

    from headrace.text.grammar import from_json_schema, prepare

    prepare(from_json_schema(schema))
    return schema


def _trimmed(text: str, raw: bool) -> str:
    return text if raw else text.lstrip("\n").rstrip()
