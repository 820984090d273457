"""Models and oracles shared by the tests."""
