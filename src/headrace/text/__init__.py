"""Tokenizers, chat templates, grammars, and parsers of reasoning and tool calls."""
