"""Compiles a grammar in a child process first, with limited memory and time.

llguidance has no limit on some of its work: in a schema of 4 KB, `$ref`s can double it at each of 40 levels.
Nothing in this process could stop that, or survive its running out of memory.
"""

import subprocess
import sys
from functools import lru_cache

from headrace import limits
from headrace.sizes import format_size
from headrace.text.grammar import GrammarError, bounded

# It exits normally whether or not the grammar is valid. The real compilation reports that.
_CHILD = """
import resource, sys
from llguidance import LLMatcher
grammar = LLMatcher.grammar_from_lark(sys.stdin.buffer.read().decode())
kinds = resource.RLIMIT_CORE, resource.RLIMIT_DATA, resource.RLIMIT_CPU
for kind, most in zip(kinds, map(int, sys.argv[1:])):
    ceiling = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling),) * 2)
LLMatcher.validate_grammar(grammar)
"""


@lru_cache(maxsize=16)  # an agent sends the same one at every turn
def check_cost(grammar: str) -> None:
    """Raises if compiling `grammar` would pass a limit."""
    memory, seconds = limits.COMPILE_BYTES, limits.COMPILE_SECONDS
    child = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD, "0", str(memory), str(seconds)],
        input=bounded(grammar).encode(errors="replace"),
        capture_output=True,
        start_new_session=True,  # out of reach of Ctrl-C
        check=False,
    )
    if child.returncode < 0:
        raise GrammarError(
            f"the grammar or schema takes more than the limit of {format_size(memory)} "
            f"or {seconds} s of CPU time to compile"
        )
    if child.returncode:
        raise RuntimeError(f"the grammar could not be checked: {child.stderr.decode(errors='replace')}")
