"""The cost model's fitted constants. Most scale a rate that is measured on the machine.

`tests/support/planner_accuracy.py --fit` fits them again, and rewrites the numbers here.
"""

PREFILL_KERNELS = 0.91  # their time in a whole pass, over that at the profile's rates
SMALL_KERNEL = 0.61  # the mean time of a decode step's small kernels, over that of the profile's norm
EXPERT_GEMV = 2.17  # its time for each byte, over that of one large matrix
FETCH = 0.91  # a kernel's time to fetch experts, over that at its best rate
STAGING = 0.93  # the time to stage experts, over that at the measured rate
CPU_EXPERTS = 0.71  # their time in a pass, over that at the measured rates
DISK = 1.1  # the time to read scattered experts, over that at the drive's rate

# In small kernels, for each layer.
FETCH_KERNELS = 5.11  # to update the cache table and start a fetch
CPU_KERNELS = 14.26  # to hand experts to the CPU and add its outputs

# The host's work, in kernel launches.
STEP_LAUNCHES = 12.58  # to schedule a pass and sample from it
DRAFT_LAUNCHES = 21.77  # to get a draft token and check it
ROUTER_LAUNCHES = 12.0  # to read a layer's routing back, and find the cache entries
READ_LAUNCHES = 12.0  # to start a layer's reads from disk, and have the first
