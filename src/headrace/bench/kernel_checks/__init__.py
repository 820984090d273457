"""`headrace check`: small problems for each kernel, solved on the device and in float64."""
