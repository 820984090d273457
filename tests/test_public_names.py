"""The names that release 0.1.0 documents. Programs depend on them, so they may be added to but never changed.

Other tests pin the rest: `bench`'s keys (cli/test_bench.py), perplexity's labels (cli/test_perplexity.py),
`synth`'s names (bench/synthetic/test_writer.py), and stored files (stored/).
"""

import inspect
import json
from operator import attrgetter

import httpx
import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from server.scripted import PATIENCE
from support import simulated_server
from support.ledgers import row, save
from support.serving import serving

import headrace
from headrace.cli.main import build_app
from headrace.server.app import listening

# fmt: off
LOAD = {
    "device": "auto", "context": None, "vram": None, "ram": None, "mirrors": (), "link_limit": None,
    "disk_limit": None, "cache_type_k": "f16", "cache_type_v": "f16", "products": "auto",
    "experts_used": None, "cpu_share": None, "threads": None, "deterministic": False, "spec_type": "auto",
    "spec_draft_n_max": 7, "spec_draft_model": None, "slots": 1,
}
ENGINE = "context vocabulary_size bytes_moved threads close"
TIERS = """card_bytes ram_bytes disk_bytes bytes_read read_by_drive link_limit disk_limit emulated
    uses.cached uses.fetched uses.on_cpu uses.hit_rate"""
SESSION = "tokens draft.drafted draft.accepted close"

# Each key is a flag's spellings, and each value its default.
MODEL_FLAGS = {
    "-m --model": None, "-dev --device": "auto", "-c --ctx-size": None, "--vram": None, "--ram": None,
    "--mirror": None, "--link-limit": None, "--disk-limit": None, "-ctk --cache-type-k": "f16",
    "-ctv --cache-type-v": "f16", "--products": "auto", "--experts-used": None,
    "--cpu-share --moe-cache-cpu-share": None, "-t --threads": None, "--deterministic": False,
    "--spec-type": "auto", "--spec-draft-n-max": 7, "-md --spec-draft-model --model-draft": None,
}
TEST_FLAGS = {
    "-p --n-prompt": None, "-n --n-gen": None, "-pg": None, "-d --n-depth": None, "--agent": False,
    "--agent-sizes": "16384,300,100", "--ledger": None, "--set": None,
}
CLIENT_FLAGS = {"--json": False, "--api-key": None, "--gpu": 0, "--timeout": 600}
FLAGS = {
    "run": MODEL_FLAGS | {
        "-p --prompt": None, "-f --file": None, "-sys --system-prompt": None, "--raw": False,
        "-n --predict --n-predict": -1, "--temp --temperature": None, "--top-k": None, "--top-p": None,
        "--min-p": None, "--repeat-penalty": None, "--presence-penalty": 0, "--frequency-penalty": 0,
        "--repeat-last-n": None, "-s --seed": -1, "--ignore-eos": False,
    },
    "serve": MODEL_FLAGS | {
        "--host": "127.0.0.1", "--port": 8080, "--api-key": None, "--cors-origins": None,
        "-np --parallel": -1,
        "-cram --cache-ram": None, "--cache-dir": None, "--cache-disk": "32GiB", "--slot-save-path": None,
        "--slot-version": None, "--slot-like": None, "--decode-on": None, "--decode-key": None,
        "--slot-dir": None, "--slot-token": None, "--handoff-min-tokens": None,
    },
    "plan": MODEL_FLAGS | {
        "-p --n-prompt": None, "-d --n-depth": 0, "-np --parallel": 1, "-ub --ubatch-size": 2048,
        "--gpu": None, "--link": None, "--disk": None, "--probe": False, "--json": False,
    },
    "prefill": MODEL_FLAGS | {
        "-f --file": None, "--save-slot": None, "--slot-version": None, "--slot-like": None,
    },
    "receive": {"--token": None, "--host": "127.0.0.1", "--port": 8081, "--max-size": "32GiB"},
    "bench": MODEL_FLAGS | TEST_FLAGS | {
        "-r --repetitions": 5, "-o --output": "md", "--no-warmup": False, "--delay": 0,
    },
    "ab": TEST_FLAGS | CLIENT_FLAGS | {
        "-r --repetitions": 3, "--rounds": 2, "--names": "A,B", "--fail-slower": None,
        "--fail-changed": False,
    },
    "soak": CLIENT_FLAGS | {
        "--duration": 600, "--interval": 30, "-np --parallel": 4, "-p --n-prompt": 2048, "-n --n-gen": 64,
        "--no-tools": False, "--pid": None,
    },
    "perplexity": MODEL_FLAGS | {
        "-f --file": None, "--chunks": -1, "--kl-divergence-base --save-all-logits": None,
        "--kl-divergence": False,
    },
    "synth": {"--layers": None, "--vocab": None, "-s --seed": 0, "--mtp": False, "--mtp-wrong": None},
    "check": {"-dev --device": "auto"},
    "ledger check": {},
    "ledger import": {"-o --output": None, "--set": None},
    "ledger merge": {"-o --output": None},
    "ledger fit": {"--schedule": None, "--chunk": None, "--json": False},
    "ledger report": {"--html": None},
    "ledger refresh": {},
}
# fmt: on

GET_ROUTES = "/ /health /v1/health /props /slots /metrics /models /v1/models"
POST_ROUTES = """/tokenize /detokenize /apply-template /completion /completions /v1/completions
    /chat/completions /chat/completions/input_tokens /v1/chat/completions /v1/chat/completions/input_tokens
    /responses /responses/input_tokens /v1/responses /v1/responses/input_tokens
    /v1/messages /v1/messages/count_tokens"""
LLAMACPP_METRICS = """prompt_tokens_total prompt_seconds_total tokens_predicted_total
    tokens_predicted_seconds_total spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total
    spec_decode_num_drafts_total requests_processing requests_deferred"""
HEADRACE_METRICS = "cached_tokens_total expert_bytes_total disk_bytes_total device_bytes"
TIER_METRICS = "expert_tier_bytes conversations conversation_tokens conversation_bytes"

# The keys of each JSON object, by its path.
PLAN = {
    "": """format model architecture device has_card estimated products link_bytes_per_s disk_bytes_per_s
        context longest_pass depth micro_batch""",
    "bytes": "all_experts state_per_token state_per_sequence",
    "bytes.card": "budget experts other_weights state workspace driver",
    "bytes.ram": "budget experts embeddings parked_streams",
    "bytes.disk": "experts",
    "prompts": """tokens seconds tokens_per_s marginal_tokens_per_s limit passes moved_bytes read_bytes
        micro_batched_seconds""",
    "prompts.busy_seconds": "compute link disk host",
    "prompts.seconds_with_twice": "vram ram drives link",
}
AB = {
    "servers": "name target build model vocabulary emulated gpu peak_bytes",
    "tests": """test n_prompt n_gen n_depth n_turns a_seconds b_seconds ratio low high drift verdict
        warm_seconds cold_seconds tokens_reused""",
    "tests.traffic": "bytes_moved disk_bytes",
    "answers": "prompt same_text shared_characters top shared_top a_repeats",
}
SOAK = {
    "": """ended_s requests mishaps read_per_s written_per_s probe_s errors private_bytes gpu_bytes
        gpu_counted""",
    "card": "used_bytes celsius generation lanes replays throttles",
}
FIT = {"": "run schedule points link_bytes_per_s transfer_s token_s attention_s worst_error notes"}


@pytest.fixture
def output(capsys):
    def run(*words):
        build_app()(list(map(str, words)), standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return run


def defaults(function):
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def assert_keys(printed, expected):
    for path, keys in expected.items():
        found = printed
        for name in filter(None, path.split(".")):
            found = first(found)[name]
        assert first(found).keys() >= set(keys.split()), path


def first(value):
    return value[0] if isinstance(value, list) else value


def test_load():
    arguments = defaults(headrace.load)
    assert arguments.items() >= LOAD.items()
    assert next(iter(arguments)) == "model" and "progress" in arguments
    assert issubclass(headrace.HeadraceError, Exception)


def test_engine_and_session(tiny_gguf):
    with headrace.load(tiny_gguf, device="cpu", context=64) as engine:
        session = engine.session()
        ids = engine.tokenizer.encode(text="Hi", add_special=True, parse_special=True)
        assert engine.tokenizer.decode(ids=ids, special=False) == "Hi"
        assert engine.template.encode(messages=[{"role": "user", "content": "Hi"}])
        assert engine.logits(ids=ids, first=0).shape == (len(ids), engine.vocabulary_size)
        session.prefill(ids=ids, progress=lambda stage, done, total: None)
        sampling = dict.fromkeys(("temperature", "top_k", "top_p", "repeat_penalty", "repeat_last_n"), 1)
        sampling |= dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "seed"), 0)
        assert len(list(session.generate(max_tokens=2, ignore_eos=True, **sampling))) == 2
        assert session.rewind(length=1) == 1
        assert defaults(session.generate).items() >= {"max_tokens": None, "ignore_eos": False}.items()
        for owner, members in ((engine, ENGINE), (engine.tiers, TIERS), (session, SESSION)):
            attrgetter(*members.split())(owner)


def test_flags_and_their_defaults():
    app = typer.main.get_command(build_app())
    for name, flags in FLAGS.items():
        command = app
        for word in name.split():
            command = command.commands[word]
        found = {flag: param.default for param in command.params for flag in param.opts}
        expected = {flag: default for spellings, default in flags.items() for flag in spellings.split()}
        assert {flag: found.get(flag, "missing") for flag in expected} == expected, name


def test_routes_and_metrics(tiny_gguf):
    with (
        serving(tiny_gguf, context=64) as async_engine,
        listening(async_engine, "127.0.0.1", 0) as url,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        for path in [*GET_ROUTES.split(), f"/v1/models/{tiny_gguf.name}"]:
            assert client.get(path).status_code == 200, path
        for path in POST_ROUTES.split():
            assert client.post(path, json=[]).status_code == 400, path
        families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(sample.name, *sample.labels.items()) for family in families for sample in family.samples}
    expected = {(f"llamacpp:{name}",) for name in LLAMACPP_METRICS.split()}
    expected |= {(f"headrace:{name}",) for name in HEADRACE_METRICS.split()}
    for tier, outcome in (("card", "cached"), ("ram", "fetched"), ("disk", "on_cpu")):
        expected |= {(f"headrace:{name}", ("tier", tier)) for name in TIER_METRICS.split()}
        expected.add(("headrace:expert_uses_total", ("outcome", outcome)))
    assert expected - found == set()


def test_the_keys_of_plan(output, tiny_gguf):
    assert_keys(output("plan", tiny_gguf, "--gpu", "h100", "-p", 8, "--json"), PLAN)


def test_the_keys_of_ab_and_soak(output):
    with simulated_server.serving(simulated_server.Simulated(simulated_server.Machine())) as url:
        assert_keys(output("ab", url, url, "-p", 8, "-n", 0, "-r", 1, "--json"), AB)
        assert_keys(output("soak", url, "--duration", 1, "-np", 1, "--json"), SOAK)


def test_the_keys_of_ledger_fit(output, tmp_path):
    assert_keys(output("ledger", "fit", save(tmp_path / "ledger", [row()]), "--json"), FIT)
