"""Native code for a CPU, compiled at first use by LLVM. It reads weights by the same decoders as a GPU."""
