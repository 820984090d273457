"""`headrace check`: small test cases for each kernel, run on the device and against a float64 reference."""
