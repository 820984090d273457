"""The parts that models are made of. Each declares its weights and its state."""
