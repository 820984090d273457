"""Golden models of further families with latent, sparse or recurrent layers."""

VARIANTS = {}
