"""`headrace run`."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from headrace.cli.console import say
from headrace.cli.options import Context, Loader, loads_a_model, option_group
from headrace.cli.sampling import SamplingOptions
from headrace.cli.text_input import read_piped, read_text, stdin_is_piped
from headrace.errors import HeadraceError

PIPE_WAIT = 3.0  # seconds to wait for piped input to start, including the time to load the model


@loads_a_model
@option_group(SamplingOptions)
def run(
    load: Loader,
    sampling: SamplingOptions,
    prompt: Annotated[str | None, Option("-p", "--prompt", metavar="TEXT", help="The prompt.")] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", help="A file that holds the prompt; -: standard input.")
    ] = None,
    system: Annotated[
        str | None, Option("-sys", "--system-prompt", metavar="TEXT", help="The system message.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    predict: Annotated[
        int, Option("-n", "--predict", "--n-predict", min=-2, help="Most tokens to generate; -1: no limit.")
    ] = -1,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Never choose a token that ends the reply.")
    ] = False,
    context: Context = None,
) -> None:
    """Answer a prompt, or chat if none is given. Piped input is added to the prompt."""
    parts = _prompt(prompt, file, raw)
    if raw and system is not None:
        raise HeadraceError("-sys needs the chat template, which --raw leaves out")
    opening = [] if system is None else [{"role": "system", "content": system}]

    deadline = time.monotonic() + PIPE_WAIT
    piped = read_piped(wait=0) if parts and stdin_is_piped(besides=file) else ""

    from headrace.cli.chat import chat, print_reply
    from headrace.engine.request import Request

    max_tokens = predict if predict >= 0 else None
    with load(context) as engine, engine.session() as session:
        params = sampling.params(engine.file.metadata)
        request = partial(Request, max_tokens=max_tokens, sampling=params, ignore_eos=ignore_eos)
        if piped is None and (piped := read_piped(deadline - time.monotonic())) is None:
            say("Warning: nothing has arrived on standard input, so it is left out. To wait for it, add -f -")
        text = "\n\n".join([*parts, _trimmed(piped, raw)] if piped and piped.strip() else parts)
        if not raw and not engine.template.present:
            if not parts or opening:
                raise HeadraceError(f"{engine.file.path} has no chat template; give -p or -f, and no -sys")
            say("The model has no chat template, so it continues the prompt as it is.")
            raw = True
        if not parts:
            chat(session, opening, request)
        else:
            messages = [*opening, {"role": "user", "content": text}]
            ids = engine.tokenizer.encode(text) if raw else engine.template.encode(messages)
            print_reply(session, request(ids))


def _prompt(prompt: str | None, file: Path | None, raw: bool) -> list[str]:
    """Returns the texts of -p and -f, for those that are given."""
    if prompt == "":
        raise HeadraceError("the prompt (-p) is empty")
    parts = [prompt] if prompt else []
    if file:
        parts.append(_trimmed(read_text(file), raw))
    if raw and not parts:
        raise HeadraceError("--raw needs a prompt; give -p or -f")
    return parts


def _trimmed(text: str, raw: bool) -> str:
    return text if raw else text.lstrip("\n").rstrip()
