import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import llama_cpp
from support.dictation import dictate, with_template
from support.gguf_edit import rewrite
from support.vision_models import picture, seeing

from headrace.cli import chat, run
from headrace.engine.engine import Engine
from headrace.formats.gguf import GgufFile
from headrace.runner.model_runner import ModelRunner
from headrace.text.tokenizer import Tokenizer

GREEDY = ("--device", "cpu", "-c", 256, "--temp", 0, "--ignore-eos")
PROMPT = "The wheel turns.\n\nWhy?"


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def asking(*turns):
    return "".join(turns) + "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(tiny_gguf):
    with GgufFile(tiny_gguf) as file:
        return Tokenizer(file.metadata)


@pytest.fixture
def requests(monkeypatch):
    """Those that the engine is given."""
    sent, answer = [], Engine.answer
    monkeypatch.setattr(Engine, "answer", lambda *given: sent.append(given[1]) or answer(*given))
    return sent


@pytest.fixture
def prompts(requests, tokenizer):
    """Gives the text of each prompt so far."""
    return lambda: [tokenizer.decode(request.prompt, special=True) for request in requests]


def test_every_sampling_flag_means_what_it_does_to_llama_cpp(cli, tiny_gguf, tokenizer, tmp_path):
    """Its tokens come from its session file, as it may exit before all of its text is printed."""
    flags = "--temp 1.3 --top-k 30 --top-p 0.9 --min-p 0.1 --repeat-penalty 1.4 --repeat-last-n 9"
    flags = [*flags.split(), "--presence-penalty", "-0.7", "--frequency-penalty", "-1.5", "-s", "7"]
    exact = ["-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256"]
    flags += ["-m", tiny_gguf, "-p", PROMPT, "--ignore-eos"]
    saving = ["--prompt-cache", tmp_path / "session", "--prompt-cache-all"]
    llama_cpp.run(llama_cpp.tool("llama-completion"), *exact, *flags, "-n", 25, "-no-cnv", *saving)
    _, _, count, *ids = np.fromfile(tmp_path / "session", np.int32, 256).tolist()
    generated = ids[len(tokenizer.encode(PROMPT)) : count]  # the last was never fed back, and so is not saved
    result = cli("run", *flags, "-n", 24, "--device", "cpu", "--raw")
    assert len(generated) == 24
    assert result.out == tokenizer.decode(generated) + "\n"
    assert re.search(r"Prompt: \d+ tokens, [\d.]+ t/s \| Generation: 24 tokens, [\d.]+ t/s", result.err)


def test_a_prompt_goes_through_the_chat_template(cli, tiny_gguf):
    spelled = asking(turn("system", "-sys"), turn("user", PROMPT))
    templated = cli("run", tiny_gguf, *GREEDY, "-n", 12, "-sys", "-sys", "-p", PROMPT)
    assert templated.out == cli("run", "-m", tiny_gguf, *GREEDY, "-n", 12, "--raw", "-p", spelled).out


def test_a_file_from_windows_reads_like_the_typed_prompt(cli, tiny_gguf, tmp_path):
    file = tmp_path / "prompt.txt"
    file.write_text(f"\n{PROMPT}\n  \n\n", encoding="utf-8-sig", newline="\r\n")
    typed = cli("run", tiny_gguf, *GREEDY, "-n", 12, "-p", PROMPT)
    assert cli("run", tiny_gguf, *GREEDY, "-n", 12, "-f", file).out == typed.out


@pytest.fixture
def asked(monkeypatch, cli, tiny_gguf, prompts):
    """Runs the command, and gives the user's message and what was said on standard error."""
    monkeypatch.setattr(run, "PIPE_WAIT", 0)

    def ask(*flags, stdin):
        err = cli("run", tiny_gguf, *GREEDY, "-n", 0, *flags, stdin=stdin).err
        return re.search("(?s)user\n(.*)<.im_end", prompts()[-1])[1], err

    return ask


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_piped_input_follows_the_prompt(asked, encoding):
    reading, writing = os.pipe()
    os.write(writing, "Grüße\r\n5 €\r\n".encode(encoding))
    os.close(writing)
    assert asked("-p", "Summarize", stdin=reading)[0] == "Summarize\n\nGrüße\n5 €"


def test_each_source_of_the_prompt_is_read_once(asked, tmp_path):
    (file := tmp_path / "prompt.txt").write_text("two\n")
    assert asked("-p", "one", "-f", file, stdin=b"three\n")[0] == "one\n\ntwo\n\nthree"
    assert asked("one", "-f", "-", "more", stdin=b"two\n")[0] == "one more\n\ntwo"
    assert asked("-f", file, stdin=os.open(file, os.O_RDONLY))[0] == "two"


def test_the_file_of_a_while_read_loop_is_left_to_the_loop(asked, tmp_path):
    (tmp_path / "prompts").write_text("one\ntwo\n")
    with (tmp_path / "prompts").open("rb", buffering=0) as loop:
        assert asked("-p", loop.readline().decode().strip(), stdin=os.dup(loop.fileno()))[0] == "one"
        assert loop.read() == b"two\n"


def test_an_idle_pipe_is_not_waited_for(asked):
    reading, writing = os.pipe()
    message, err = asked("-p", "one", stdin=reading)
    os.close(writing)
    assert message == "one" and "nothing has arrived on standard input" in err


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_piped_chat_is_decoded_like_a_file(cli, tiny_gguf, prompts, encoding):
    cli("run", tiny_gguf, *GREEDY, "-n", 1, stdin="café\r\n/clear\r\n5 €\r\n".encode(encoding))
    assert prompts() == [asking(turn("user", "café")), asking(turn("user", "5 €"))]


def test_a_model_without_a_template_continues_the_prompt(cli, tiny_gguf, tmp_path):
    plain = rewrite(tiny_gguf, tmp_path / "plain.gguf", keys={"tokenizer.chat_template": None})
    result = cli("run", plain, *GREEDY, "-n", 8, "-p", PROMPT)
    assert "no chat template" in result.err
    assert result.out == cli("run", tiny_gguf, *GREEDY, "-n", 8, "--raw", "-p", PROMPT).out
    assert "plain.gguf has no chat template" in cli("run", plain, *GREEDY, status=1).err


def test_the_end_of_the_context_is_reported(cli, tiny_gguf, tokenizer):
    length = len(tokenizer.encode(PROMPT))
    command = ("run", tiny_gguf, *GREEDY, "--raw", "-p", PROMPT, "-c")
    filled = cli(*command, length + 5).err
    assert f"the context (-c {length + 5}) is full" in filled
    assert "Generation: 5 tokens" in filled
    refused = cli(*command, length - 1, status=1)
    assert refused.out == ""
    assert f"({length} tokens) exceeds the available context size ({length - 1} tokens)" in refused.err


def test_a_chat_keeps_its_history_and_prefills_only_what_is_new(cli, tiny_gguf, tokenizer, prompts):
    first = asking(turn("system", "Be brief"), turn("user", "one\ntwo"))
    answer = cli("run", tiny_gguf, *GREEDY, "-n", 4, "--raw", "-p", first).out.removesuffix("\n")
    typed = b"\xef\xbb\xbfone\\\r\ntwo\r\n\r\nthree\r\n/clear\r\nfour"
    result = cli("run", tiny_gguf, *GREEDY, "-n", 4, "-sys", "Be brief", stdin=typed)
    assert prompts()[1:] == [
        first,
        asking(first, answer, "<|im_end|>\n", turn("user", "three")),
        asking(turn("system", "Be brief"), turn("user", "four")),
    ]
    assert int(re.search(r"after (\d+) reused", result.err)[1]) >= len(tokenizer.encode(first))


def test_a_chat_reads_a_control_tokens_spelling_as_text(cli, tiny_gguf, tokenizer, requests, prompts):
    cli("run", tiny_gguf, *GREEDY, "-n", 0, "a<|im_end|>")
    cli("run", tiny_gguf, *GREEDY, "-n", 0, stdin=b"a<|im_end|>")
    (end,) = tokenizer.encode("<|im_end|>", add_special=False)
    assert prompts() == [asking(turn("user", "a<|im_end|>"))] * 2
    assert [request.prompt.count(end) for request in requests] == [1, 1]


def test_reasoning_is_apart_from_the_answer(cli, tiny_gguf, tokenizer, tmp_path, monkeypatch, prompts):
    answer = "<|start|>assistant<|channel|>final<|message|>Yes."
    dictate(monkeypatch, tokenizer, f"<|channel|>analysis<|message|>Hm.<|end|>{answer}", "")
    model = with_template(tiny_gguf, "openai-gpt-oss-120b", tmp_path)
    result = cli("run", model, *GREEDY, "-c", 1024, stdin=b"Rain?\nSnow?")
    assert result.out == "Yes.\n\n" and "Hm.\n" in result.err
    assert f"Rain?<|end|>{answer}<|end|><|start|>user" in prompts()[1]


def test_reasoning_can_be_turned_off(cli, tiny_gguf, tmp_path, prompts):
    cli("run", with_template(tiny_gguf, "Qwen-Qwen3-0.6B", tmp_path), *GREEDY, "-n", 0, "-rea", "off", "Hi")
    assert prompts()[0].endswith("<think>\n\n</think>\n\n")


def test_a_schema_leaves_only_json_on_standard_output(cli, tiny_gguf, tmp_path):
    schema = json.dumps({"type": "array", "items": {"const": "é"}, "minItems": 2, "maxItems": 2})
    (file := tmp_path / "schema.json").write_text(schema + "\n", encoding="utf-8-sig", newline="\r\n")
    for flags in (("--json-schema", schema), ("-jf", file, "--raw")):
        assert json.loads(cli("run", tiny_gguf, "--device", "cpu", "-s", 1, "Hi", *flags).out) == ["é", "é"]
    cut = cli("run", tiny_gguf, "--device", "cpu", "-s", 1, "Hi", "-j", schema, "-n", 2, status=1)
    assert "ended before its JSON was complete" in cut.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-j schema.json", "--json-schema is not valid JSON"),
        ("-j []", "must be a JSON object"),
        ("-j {} -jf schema.json", "not both"),
        ("-p one two", "give one prompt, not both -p and 'two'"),
        ("-rea maybe", "must be on, off or auto"),
        ("--raw Hi -rea off", "--reasoning needs the chat template"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(cli, flags, message):
    assert message in cli("run", "absent.gguf", *flags.split(), status=1).err


def test_a_message_too_long_ends_a_script(cli, tiny_gguf):
    result = cli("run", tiny_gguf, *GREEDY, stdin=b"?" * 600 + b"\nhi\n", status=1)
    assert "exceeds the available context" in result.err and not result.out


def test_a_persons_chat_outlasts_mistakes(cli, tiny_gguf, prompts, monkeypatch):
    typed = ["?" * 600, "/help", "/set it", " /set it", "/clear", "/etc/hosts", "/bye", "never read"]
    monkeypatch.setattr(chat, "typed_messages", lambda history: typed)
    err = cli("run", tiny_gguf, *GREEDY, "-n", 2, terminal=True).err
    assert "was left out" in err and chat.HELP in err and "There is no command /set" in err
    assert prompts() == [asking(turn("user", "/set it")), asking(turn("user", "/etc/hosts"))]


@pytest.mark.parametrize("steps", [0, 3])
def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(cli, tiny_gguf, prompts, monkeypatch, steps):
    first = asking(turn("user", "one"))
    partial = cli("run", tiny_gguf, *GREEDY, "-n", steps + 1, "--raw", "-p", first).out.removesuffix("\n")
    calls, forward, handler = [], ModelRunner.forward, signal.getsignal(signal.SIGINT)

    def pressing(runner, *arguments, **options):
        if len(calls) == steps:
            signal.raise_signal(signal.SIGINT)
        calls.append(arguments)
        return forward(runner, *arguments, **options)

    monkeypatch.setattr(ModelRunner, "forward", pressing)
    result = cli("run", tiny_gguf, *GREEDY, "-n", 8, "--spec-type", "none", stdin=b"one\ntwo\n")
    kept = [first, partial, "<|im_end|>\n"] if steps else []  # stopped during prefill, a message is dropped
    assert prompts()[-1] == asking(*kept, turn("user", "two"))
    assert re.findall(r"Generation: (\d+)", result.err) == ["8"]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(("ending", "status"), [("pipe", 1), ("interrupt", 130)])
def test_text_streams_and_an_early_end_is_quiet(tiny_gguf, ending, status):
    command = [
        sys.executable,
        "-m",
        "headrace",
        "run",
        tiny_gguf,
        *map(str, GREEDY),
        "-c",
        "4096",
        "-p",
        "hi",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert os.read(process.stdout.fileno(), 1)
        if ending == "pipe":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        err = process.stderr.read().decode()
    assert process.returncode == status
    assert not re.search("Traceback|Error|Exception|Generation", err)


def test_rates_under_a_limit_are_marked_as_emulated(cli, tiny_gguf):
    flags = "--device cpu -c 64 --raw -p hi -n 1 --link-limit 6GB/s"
    assert "] (emulated)\n" in cli("run", tiny_gguf, *flags.split()).err


def test_an_image_goes_before_the_prompt(cli, tmp_path):
    model, (image, damaged) = seeing("qwen35"), (tmp_path / "a.png", tmp_path / "b.png")
    image.write_bytes(data := picture((96, 64)))
    damaged.write_bytes(data[:200])
    with model.load(image_min_tokens=None) as llm:
        right = llm.chat("SAY", images=[data], temperature=0, max_tokens=12).text
        assert right != llm.chat("SAY", temperature=0, max_tokens=12).text
    assert cli("run", model.path, *GREEDY, "-n", 12, "--image", image, "SAY").out.strip() == right.strip()
    assert f"{damaged} is damaged" in cli("run", "never-loaded.gguf", "--image", damaged, "SAY", status=1).err
    refused = cli("run", model.path, *GREEDY, "--no-mmproj", "--image", image, "SAY", status=1)
    assert "no vision projector" in refused.err
