"""The ledger: a file of prefill measurements, with one JSON line for each run and prompt length."""
