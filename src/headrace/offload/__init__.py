"""Where weights live (GPU, RAM or disk), and how they reach the device."""
