"""Plans memory and predicts run time, from a model's header alone."""
