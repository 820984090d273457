// As much of libcuda as Triton needs to load and launch a kernel. Nothing runs: launches go to `on_launch`.

void (*on_launch)(void *config, long function, void **parameters);

int cuLaunchKernelEx(void *config, long function, void **parameters) {
    on_launch(config, function, parameters);
    return 0;
}

int cuModuleGetFunction(long *function) {
    static long count;
    *function = ++count;
    return 0;
}

int cuModuleLoadData(long *module) { return *module = 1, 0; }
int cuCtxGetCurrent(long *context) { return *context = 1, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 99 << 10, 0; }  // only shared memory matters
int cuFuncGetAttribute(int *value) { return *value = 1024, 0; }        // only threads matter
int cuPointerGetAttribute(long *address, int attribute, long pointer) { return *address = pointer, 0; }
