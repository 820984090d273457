"""llama-server's command lines and variables, as far as what `serve` would load and serve with."""

import inspect
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.main
from support import llama_cpp

import headrace
from headrace.cli import main
from headrace.server import app


class LoadedError(Exception):
    """Carries the settings out of `headrace.load`."""


@pytest.fixture(scope="module")
def command():
    return typer.main.get_command(main.build_app())


@pytest.fixture
def serve(cli, command, monkeypatch, tmp_path):
    """Returns the settings, by their names in `load`, `ServerOptions`, `SamplingParams` and a request."""
    settings = {}

    def listen(async_engine, load, host, port, policy, routes, options):
        settings.update(vars(options), **options.sampling, **options.fields, host=host, port=port)
        settings["keys"] = policy.keys
        with pytest.raises(LoadedError):
            load()

    def load(model, **options):
        settings.update(options, model=model)
        raise LoadedError

    load.__signature__ = inspect.signature(headrace.load)
    monkeypatch.setattr(app, "serve", listen)
    monkeypatch.setattr(headrace, "load", load)
    monkeypatch.setattr(main, "build_app", lambda _: command)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    Path("draft.gguf").touch()

    def run(line, status=0, **variables):
        os.environ |= variables
        err = cli("serve", *shlex.split(line), status=status).err
        return SimpleNamespace(settings=settings, err=err)

    return run


def test_every_flag_and_variable_of_llama_server_is_known(command):
    """Those of the build on PATH, and those in the current source."""
    options = command.commands["serve"].params
    flags = {"-h", "--help", *(flag for option in options for flag in (*option.opts, *option.secondary_opts))}
    variables = {"HF_TOKEN", *(name for option in options for name in option.envvar or ())}
    unread = {"LLAMA_LOG_COLORS", "LLAMA_LOG_VERBOSITY", "MTMD_BACKEND_DEVICE"}  # of ignored flags

    text = subprocess.check_output([llama_cpp.tool("llama-server"), "--help"], text=True)
    listed = " ".join(re.findall(r"(?m)^(?:--?[a-zA-Z][\w.-]*,? *)+", text)).replace(",", " ").split()
    named = re.findall(r"\(env: (\w+)\)", text)
    for option in (llama_cpp.source() / "common/arg.cpp").read_text().split("add_opt(common_arg(")[1:]:
        programs = re.search(r"set_examples\(\{(.*?)\}", option, re.DOTALL)
        if "excludes({LLAMA_EXAMPLE_SERVER" not in option and re.search(
            "SERVER|COMMON", programs[1] if programs else "COMMON"
        ):
            listed += re.findall(r'"(-[\w.-]+)"', "".join(re.findall(r'\{"-.*?\}', option)))
            named += re.findall(r'set_env\("(\w+)"', option)
    assert len(set(listed)) > 400
    assert set(listed) - flags - {"--usage"} == set()
    assert set(named) - variables - unread == set()


# In the styles of model pages, tuning guides, container images and llama-swap's configurations.
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "-hf mill/oss-GGUF --ctx-size 0 --jinja --host 0.0.0.0 --n-cpu-moe 20 -ub 2048 -b 2048 -fa 1",
            {"model": "hf.co/mill/oss-GGUF", "aliases": ("mill/oss-GGUF",), "context": 0, "host": "0.0.0.0"},
        ),
        (
            "--model m.gguf --alias mill/M --threads -1 --fit on --seed 7 --temp 1 --min-p 0.01 --port 8001",
            {
                "aliases": ("mill/M",),
                "threads": None,
                "seed": 7,
                "temperature": 1,
                "min_p": 0.01,
                "port": 8001,
            },
        ),
        (
            "-m m.gguf -mm p -md draft.gguf --top-k 64 --chat-template-kwargs '{\"enable_thinking\":true}'",
            {"spec_draft_model": "draft.gguf", "top_k": 64, "template_kwargs": {"enable_thinking": True}},
        ),
        (
            "--hf-repo mill/M:Q8_0 --hf-file BF16/m-00001-of-00002.gguf -a m --n-gpu-layers 99",
            {"model": "hf.co/mill/M:BF16/m-00001-of-00002.gguf", "aliases": ("m",)},
        ),
        ("-ngl 99 -fa m.gguf -ub 1024 -dt 0.1 --cache-reuse 256 -fa", {"model": "m.gguf"}),
        (
            "-m m.gguf -kvu -ctk q8_0 -ctv q8_0 --cache-idle-slots --flash-attn on --parallel 3 --metrics",
            {"cache_type_k": "q8_0", "cache_type_v": "q8_0", "slots": 3, "disabled": frozenset()},
        ),
        (
            "-m m.gguf -dev CUDA1 -cram 16384 -cms 128 --cache-prompt -kvu --spec-type draft-mtp "
            "--spec-type ngram-mod --spec-draft-n-max 2 --ui-mcp-proxy",
            {"device": "cuda:1", "spec_type": "draft-mtp,ngram-simple", "spec_draft_n_max": 2, "fields": {}},
        ),
        (
            "-m m.gguf --no-context-shift --keep -1 --no-mmap --prio 2 --props --no-webui -np -1 "
            "--samplers 'top_k;top_p;min_p;temp;dry;typ_p;xtc' -ctkd q8_0 --flash-attn true -sm none -mg 1",
            {"samplers": ["top_k", "top_p", "min_p", "temperature"], "disabled": {"ui"}, "slots": -1}
            | {"device": "cuda:1"},
        ),
        (
            "-m m.gguf -ot '.ffn_.*_exps.=CPU' -ot 'blk.1=CUDA0' --presence_penalty 1.5 --dry-multiplier 0.0 "
            "--reasoning-format deepseek --draft-max 16 --draft-min 4 --api-key a --api-key b,c",
            {"presence_penalty": 1.5, "spec_draft_n_max": 16, "keys": ("a", "b", "c")},
        ),
        ("-m m.gguf --embedding --pooling last -ub 8192 --verbose-prompt", {"pooling": "last"}),
        ("-m m.gguf --reranking --embd-normalize -1", {"pooling": "rank", "embd_normalize": -1}),
        (
            "m.gguf --reasoning-effort low --no-reasoning-preserve -rea false --no-cache-prompt --ignore-eos",
            {
                "template_kwargs": {
                    "enable_thinking": False,
                    "reasoning_effort": "low",
                    "preserve_reasoning": False,
                }
            }
            | {"fields": {"ignore_eos": True, "cache_prompt": False}},
        ),
        (
            r"-m m.gguf -r 'a\nb' -r -fa -l 15+1 -l 16-0.5 --sampling-seq kt -j '{}' --alias=--top_k",
            {"stop": ["a\nb", "-fa"], "logit_bias": [(15, 1), (16, -0.5)], "json_schema": {}}
            | {"samplers": ["top_k", "temperature"], "aliases": ("--top_k",)},
        ),
    ],
)
def test_a_command_line_means_what_it_does_there(serve, line, expected):
    settings = serve(line).settings
    assert {name: settings[name] for name in expected} == expected


def test_placement_is_one_line_in_the_log(serve):
    said = "Ignoring -cmoe/--cpu-moe, --no-mmap: the planner decides placement and batching\n"
    assert serve("m.gguf --no-mmap -cmoe --jinja --log-file log").err == said
    assert Path("log").read_text().endswith(f" INFO {said}")
    assert serve("m.gguf -cmoe --log-disable").err == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-fa --jinja --reasoning-format none", "--reasoning-format 'none' is not supported"),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768", "--rope-scaling is not supported"),
        ("--cache-type-k q5_0", "--cache-type-k 'q5_0' is not implemented"),
        ("--dry-multiplier 0.8", "--dry-multiplier '0.8' is not supported"),
        ("--context-shift", "--context-shift is not supported"),
        ("--no-jinja", "--no-jinja is not supported"),
        ("--lora 0", "--lora is not supported"),
        ("--ssl-key-file key.pem", "--ssl-key-file is not supported"),
        ("--chat-template chatml", "--chat-template 'chatml' is not supported"),
        ("--chat-template-kwargs {a:1}", "--chat-template-kwargs is not valid JSON"),
        ("--chat-template-kwargs []", "--chat-template-kwargs must be an object"),
        ("--reasoning high", "--reasoning must be on, off or auto"),
        ("--alias a,", "--alias has an empty entry"),
        ("--samplers 'temperature;top_k'", "--samplers: only the order"),
        ("--grammar 'root ::= ('", "--grammar: "),
        ("-l Hello+1", "--logit-bias 'Hello+1' is not"),
        ("--pooling max", "--pooling must be one of"),
        ("-hf mill/M", "give one MODEL"),
        ("--api-key-file absent", "cannot read absent"),
        ("--log-file no/log", "--log-file: cannot write"),
    ],
)
def test_what_would_change_an_answer_is_refused_by_name(serve, flags, message):
    assert re.fullmatch(f"Error: {re.escape(message)}.*\n", serve(f"m.gguf {flags}", status=1).err)


def test_the_command_line_comes_before_the_variables(serve):
    variables = {"MODEL": "v.gguf", "CTX_SIZE": "512", "N_PARALLEL": "2", "THINK_BUDGET": "9", "PORT": "1"}
    variables |= {"NO_WEBUI": "1", "ENDPOINT_SLOTS": "0", "N_GPU_LAYERS": "99", "CPU_MOE": "0", "JINJA": "1"}
    variables = {f"LLAMA_ARG_{name}": value for name, value in variables.items()}
    result = serve("--port 2", LLAMA_API_KEY="a b,c", **variables)
    expected = {"model": "v.gguf", "context": 512, "slots": 2, "reasoning_budget_tokens": 9, "port": 2}
    assert result.settings.items() >= (expected | {"keys": ("a b", "c"), "disabled": {"ui", "slots"}}).items()
    assert re.fullmatch("Ignoring -ngl/--n-gpu-layers: .*\n", result.err)
    assert serve("m.gguf --ui").settings.items() >= {"model": "m.gguf", "disabled": {"slots"}}.items()
    assert "--rope-scaling is not" in serve("", status=1, LLAMA_ARG_ROPE_SCALING_TYPE="yarn").err


def test_keys_come_from_a_file_and_an_empty_source_is_refused(serve):
    Path("keys").write_bytes("one\r\n\r\n# old\r\n two,2 \r\n".encode("utf-8-sig"))
    assert serve("m.gguf --api-key-file keys --api-key zero").settings["keys"] == ("zero", "one", "two,2")
    Path("keys").write_text("# none yet\n")
    assert "keys has no keys" in serve("m.gguf --api-key-file keys", status=1).err
    assert "LLAMA_API_KEY is empty" in serve("m.gguf", status=1, LLAMA_API_KEY="").err
