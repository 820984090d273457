"""Every limit on what one request may ask of the server. The table in docs/server.md states them."""

from headrace.errors import HeadraceError
from headrace.sizes import KIB, MIB

# Connections
CONNECTIONS = 512  # or half of the process's descriptors, if that is less
CLIENT_SECONDS = 60.0  # to send a request's headers, to send its body, and to read any more of a response
WAITING_REQUESTS = 64  # in each queue: for a slot, for an action on one slot, and for the decode server

# Bodies
BODY_BYTES = 64 * MIB  # agents send every screenshot again with each request
OUTSIDE_STRINGS_BYTES = 8 * MIB  # parsing makes a number many times larger
LARGE_BODY_BYTES = 256 * KIB
LARGE_BODIES_BYTES = 256 * MIB  # of all unfinished requests together
JSON_VALUES = 500_000  # not counting token ids
JSON_LEVELS_PER_VALUE = 16  # a template may indent JSON, so a value counts once more for each of these

# Prompts. One for generation is limited by the context.
TOKENS = 2**20  # that are only counted or converted; the context, if that is more
TEXT_CHARACTERS = 2**24  # of text that grows from a body: by a template, tool references or detokenizing
PROMPT_STRINGS = 16_384
INFILL_FILES = 1024
RUN_CHARACTERS = 1_000_000  # that a tokenizer must take as one word
TEMPLATE_STEPS = 20_000_000  # some templates scan the conversation again for each message

# Chats
MESSAGES = 32_768
TOOLS = 4096
CHAT_OBJECTS = 100_000  # messages, content blocks, calls and tools
NAME_CHARACTERS = 1024  # a namespace is repeated for each of its tools, and a tool's name for each result
METADATA_ENTRIES = 1024
STORE_BYTES = 128 * MIB  # of recent responses
TOOL_SCHEMA_STEPS = 500_000  # `$ref`, `anyOf`, `enum` and `type` multiply each other

# Images
IMAGES = 512  # in one request
IMAGE_BYTES = 32 * MIB
IMAGE_PIXELS = 2**26  # more than a 50-megapixel photograph
IMAGE_SIDE = 2**16 - 1  # as in JPEG. Scaling a longer one takes gigabytes
REQUEST_PIXELS = 2**30  # of all the images in one request

# Image generation
IMAGE_PROMPT_CHARACTERS = 2**15
GENERATED_IMAGES = 10  # in one response, as at OpenAI
GENERATED_SIDE, GENERATED_PIXELS = 4096, 2048 * 2048
DIFFUSION_STEPS = 150
GUIDANCE = 100

# Replies
CHOICES = 64  # in one response: its prompts times `n`
LOGIT_BIAS_CHARACTERS = 2**16
STOP_STRINGS = 256
STOP_CHARACTERS = 4096
RESPONSE_FIELDS = 256
RESPONSE_FIELD_DEPTH = 8  # each level can repeat the whole of a schema
TOP_LOGPROBS = 20
REPLY_LOGPROBS = 1_000_000

# Markdown that the page has rendered at once
MARKDOWN_CHARACTERS = 2**16
MARKDOWN_NESTING = 64  # the parser drops what lies deeper than 100
MARKDOWN_MS = 500  # of CPU time; a short table can have many empty cells

# Grammars
GRAMMAR_CHARACTERS = 2**20
GRAMMAR_SYMBOLS = 50_000
GRAMMAR_DEPTH = 1000  # about a third of what overflows a stack of 8 MiB
SCHEMA_NESTING = 100
SCHEMA_FIELDS = 4000  # of a whole schema, since `allOf` can join them into one object, compiled by recursion
COMPILE_BYTES = 512 * MIB
COMPILE_SECONDS = 5  # of CPU time
# The time to compile or convert grows with the square of these.
RULE_SYMBOLS = 5000
SCHEMA_MEMBERS = 1000
SCHEMA_PATTERNS = 100

POOLED_INPUTS = 2048  # to embed or rank in one request, as at OpenAI
EMBEDDING_VALUES = 2**23  # in one response: the most inputs, at a width of 4,096


class LimitError(HeadraceError):
    def __init__(self, field: str, limit: int, unit: str) -> None:
        super().__init__(f"{field}: more than the limit of {limit:,} {unit}")


def check(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise LimitError(field, limit, unit)


class Budget:
    """A limit on a running total."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit, self._spent = limit, unit, 0

    def spend(self, field: str, count: int) -> None:
        self._spent += count
        check(field, self._spent, self._limit, self._unit)
