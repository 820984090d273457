"""Image generation. `diffusers` supplies the pipelines; this package keeps their weights within a budget."""
