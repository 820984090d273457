"""Golden models of further families with plain attention."""

VARIANTS = {}
