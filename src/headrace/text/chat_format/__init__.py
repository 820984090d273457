"""A chat reply as reasoning, text and tool calls, in the format that the model's template teaches."""
