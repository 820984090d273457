"""A tracing JIT: Python functions whose operators emit LLVM IR."""
