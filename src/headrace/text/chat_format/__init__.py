"""Parses and constrains reasoning and tool calls, in the format of each model's chat template."""
