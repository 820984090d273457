"""Times the hardware, and stores the rates as profiles."""
