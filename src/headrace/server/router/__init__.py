"""Several models behind one port. Each runs in a child process, whose exit frees all of its GPU memory."""

# Set for a child: the descriptor of a nameless file, in which children leave their stored responses.
RESPONSES_VARIABLE = "HEADRACE_ROUTER_RESPONSES"
