"""The Triton kernels. Only a machine with a card imports them."""
