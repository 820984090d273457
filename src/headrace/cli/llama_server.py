"""llama-server's flags that `serve` has no use for. Those that would change an answer are refused."""

import logging
import re
from contextlib import suppress
from dataclasses import make_dataclass
from itertools import zip_longest
from typing import Annotated, Any

from typer import Option

from headrace.errors import HeadraceError

_log = logging.getLogger(__name__)

# Each word is one flag: its names with commas between, then `=` if it takes a value, or `/` and its opposite.
_IGNORED = {
    "the planner decides placement and batching": """
        -ngl,--gpu-layers,--n-gpu-layers= -ot,--override-tensor= -cmoe,--cpu-moe -ncmoe,--n-cpu-moe=
        -ncffn,--n-cpu-ffn= --moe-cache-mib= -fit,--fit= -fitt,--fit-target= -fitc,--fit-ctx=
        --numa= --op-offload/--no-op-offload --no-host
        -kvo,--kv-offload/-nkvo,--no-kv-offload --repack/-nr,--no-repack --mlock --mmap/--no-mmap
        -dio,--direct-io/-ndio,--no-direct-io -lm,--load-mode= -lzm,--lazy-mode= --models-memory-margin=
        -b,--batch-size= -ub,--ubatch-size= -fa,--flash-attn= -cb,--cont-batching/-nocb,--no-cont-batching
        -bs,--backend-sampling --warmup/--no-warmup
        -tb,--threads-batch= -C,--cpu-mask= -Cb,--cpu-mask-batch= -Cr,--cpu-range= -Crb,--cpu-range-batch=
        --cpu-strict= --cpu-strict-batch= --prio= --prio-batch= --poll= --poll-batch= --threads-http=
        -kvu,--kv-unified/-no-kvu,--no-kv-unified --swa-full -dt,--defrag-thold= --cache-reuse=
        -ctxcp,--ctx-checkpoints,--swa-checkpoints= -cms,--checkpoint-min-step=
        -cpent,--checkpoint-every-n-tokens= --cache-idle-slots/--no-cache-idle-slots
        -sps,--slot-prompt-similarity=
        """,
    "drafts are tuned as the model runs": """
        --spec-default --spec-draft-n-min,--draft-min,--draft-n-min= --spec-draft-p-min,--draft-p-min=
        --spec-draft-p-split,--draft-p-split= --spec-draft-sampling= --spec-draft-n-ubatch=
        --spec-draft-backend-sampling/--no-spec-draft-backend-sampling -cd,--ctx-size-draft=
        -ngld,--spec-draft-ngl,--gpu-layers-draft,--n-gpu-layers-draft=
        -devd,--spec-draft-device,--device-draft= -otd,--spec-draft-override-tensor,--override-tensor-draft=
        -cmoed,--spec-draft-cpu-moe,--cpu-moe-draft
        -ncmoed,--spec-draft-n-cpu-moe,--spec-draft-ncmoe,--n-cpu-moe-draft=
        -ctkd,--spec-draft-type-k,--cache-type-k-draft= -ctvd,--spec-draft-type-v,--cache-type-v-draft=
        -td,--spec-draft-threads,--threads-draft= -tbd,--spec-draft-threads-batch,--threads-batch-draft=
        -Cd,--spec-draft-cpu-mask,--cpu-mask-draft= -Cbd,--spec-draft-cpu-mask-batch,--cpu-mask-batch-draft=
        -Crd,--spec-draft-cpu-range,--cpu-range-draft= --spec-draft-cpu-strict,--cpu-strict-draft=
        --spec-draft-cpu-strict-batch,--cpu-strict-batch-draft= --spec-draft-prio,--prio-draft=
        --spec-draft-prio-batch,--prio-batch-draft= --spec-draft-poll,--poll-draft=
        --spec-draft-poll-batch,--poll-batch-draft= -lcs,--lookup-cache-static= -lcd,--lookup-cache-dynamic=
        --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits=
        --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= --spec-ngram-mod-n-match=
        --spec-ngram-simple-size-n= --spec-ngram-simple-size-m= --spec-ngram-simple-min-hits=
        --spec-ngram-map-k-size-n= --spec-ngram-map-k-size-m= --spec-ngram-map-k-min-hits=
        --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-size-m= --spec-ngram-map-k4v-min-hits=
        """,
    "images come inline, and are encoded on the model's device": """
        -mmdev,--mmproj-device= --mmproj-offload/--no-mmproj-offload --mtmd-batch-max-tokens=
        --media-path= --media-allow-private-urls
        """,
    "Headrace reads no video": "--video-fps= --video-timestamp-interval= --video-ffmpeg-dir=",
    "Headrace has no such setting": """
        --keep= --check-tensors --perf/--no-perf -to,--timeout= --sse-ping-interval= --reuse-port --props
        --tags= --cors-credentials/--no-cors-credentials --lora-init-without-apply
        --ui-config,--webui-config= --ui-config-file,--webui-config-file= --ui-mcp-proxy-allow-private-urls
        --ui-mcp-proxy,--webui-mcp-proxy/--no-ui-mcp-proxy,--no-webui-mcp-proxy
        -lv,--verbosity,--log-verbosity= --log-colors= --log-prefix/--no-log-prefix --log-prompts-dir=
        --log-timestamps/--no-log-timestamps --log-jsonl/--no-log-jsonl --verbose-prompt
        --dry-base= --dry-allowed-length= --dry-penalty-last-n= --dry-sequence-breaker= --xtc-threshold=
        --mirostat-lr= --mirostat-ent= --dynatemp-exp= --adaptive-decay=
        """,
}
_REFUSED = {
    "that sampler is not implemented": """
        --typical,--typical-p= --top-nsigma,--top-n-sigma= --xtc-probability= --dry-multiplier= --mirostat=
        --dynatemp-range= --adaptive-target=
        """,
    "RoPE is as the model's file has it": """
        --rope-scaling= --rope-scale= --rope-freq-base= --rope-freq-scale= --yarn-orig-ctx=
        --yarn-ext-factor= --yarn-attn-factor= --yarn-beta-slow= --yarn-beta-fast=
        """,
    "the file's metadata cannot be changed, but see --experts-used": "--override-kv=",
    "merge the adapter into the model": """
        --lora= --lora-scaled= --control-vector= --control-vector-scaled= --control-vector-layer-range=
        """,
    "a reply ends when the context is full": "--context-shift/--no-context-shift",
    "the slots share all of -c": "--kv-unified-per-slot=",
    "chats always go through a Jinja template": "--jinja/--no-jinja",
    "reasoning and tool calls always have fields of their own": """
        --reasoning-format= --skip-chat-parsing/--no-skip-chat-parsing -sp,--special
        """,
    "send continue_final_message: false with a request": "--prefill-assistant/--no-prefill-assistant",
    "/infill puts the prefix first": "--spm-infill",
    "every draft token is verified": "--spec-synth-len= --spec-synth-rates=",
    "put a reverse proxy in front": """
        --ssl-key-file= --ssl-cert-file= --api-prefix= --path= --cors-methods= --cors-headers=
        --connect --connect-code=
        """,
    "the server runs no tools": """
        --tools= --tools-runtime= -ag,--agent/-no-ag,--no-agent --allow-unauthenticated-tools
        --mcp-servers-config= --mcp-servers-json=
        """,
    "Headrace writes only text": """
        -mv,--model-vocoder= -hfv,-hfrv,--hf-repo-v= -hffv,--hf-file-v= --tts-use-guide-tokens --tts-lang=
        --tts-voice=
        """,
    "name the model with -m or -hf, and keep its shards in one folder": """
        -mu,--model-url= -dr,--docker-repo= --shard,--ple= --embd-gemma-default --gpt-oss-20b-default
        --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default --fim-qwen-1.5b-default
        --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default --fim-qwen-7b-spec
        --fim-qwen-14b-spec
        """,
    "download the file, and name it with --mmproj": "-mmu,--mmproj-url=",
    "use `headrace list`": "-cl,--cache-list",
    "use `headrace doctor`": "--list-devices",
    "use `headrace --show-completion`": "--completion-bash",
    "see the file LICENSE": "--license",
}
# The values with which a refused flag asks for what Headrace does anyway. For any other switch, that is off.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "--jinja": (True,),
    "--prefill-assistant": (True,),
    "--reasoning-format": ("auto", "deepseek"),
    "--typical": (1,),
    "--top-nsigma": (-1, 0),
    "--adaptive-target": (-1,),
    "--cors-headers": ("*",),
    "--api-prefix": ("",),
    **dict.fromkeys(("--xtc-probability", "--dry-multiplier", "--mirostat", "--dynatemp-range"), (0,)),
}


class _Flag:
    def __init__(self, word: str, reason: str, refused: bool) -> None:
        self.reason, self.refused, self.takes_value = reason, refused, word.endswith("=")
        names, _, opposites = word.removesuffix("=").partition("/")
        self.names, self.opposites = names.split(","), opposites.split(",") if opposites else []
        self.name = next(name for name in self.names if name.startswith("--"))

    @property
    def annotation(self) -> object:
        pairs = zip_longest(self.names, self.opposites, fillvalue=" ")  # as Click writes a lone opposite
        option = Option(*(f"{on}/{off}".removesuffix("/ ") for on, off in pairs), hidden=True)
        return Annotated[(str if self.takes_value else bool) | None, option]

    def spelled(self, value: str | bool) -> str:
        names = self.opposites if value is False else self.names
        return "/".join(dict.fromkeys((names[0], names[-1])))

    def check(self, value: str | bool) -> None:
        given: object = value
        with suppress(ValueError):
            given = float(value)
        if given not in _HARMLESS.get(self.name, () if self.takes_value else (False,)):
            shown = f" {value!r}" if self.takes_value and self.name in _HARMLESS else ""
            raise HeadraceError(f"{self.spelled(value)}{shown} is not supported: {self.reason}")


_FLAGS = {
    re.sub(r"\W", "_", flag.name[2:]): flag
    for table in (_IGNORED, _REFUSED)
    for reason, words in table.items()
    for flag in (_Flag(word, reason, table is _REFUSED) for word in words.split())
}


def report(unused: Any) -> None:
    """Raises for a flag of `UnusedOptions` that is refused, and logs those that are ignored."""
    ignored: dict[str, list[str]] = {}
    for name, value in vars(unused).items():
        flag = _FLAGS[name]
        if value is None or (value is False and not flag.opposites):
            continue
        if flag.refused:
            flag.check(value)
        else:
            ignored.setdefault(flag.reason, []).append(flag.spelled(value))
    for reason, names in ignored.items():
        _log.info("Ignoring %s: %s", ", ".join(names), reason)


UnusedOptions: Any = make_dataclass(
    "UnusedOptions", [(name, flag.annotation, None) for name, flag in _FLAGS.items()], repr=False, eq=False
)
