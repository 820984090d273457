// As much of libcuda as it takes to load and launch a kernel. Nothing runs: the hooks are told instead.

void (*on_load)(long function, const char *name, const void *image, int most_shared);
void (*on_launch)(void *config, long function, void **parameters);

static long count;
static const char *last_name;
static const void *last_image;

int cuLaunchKernelEx(void *config, long function, void **parameters) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}

int cuFuncSetAttribute(long function, int attribute, int value) {
    if (on_load && attribute == 8) on_load(function, last_name, last_image, value);
    return 0;
}

int cuModuleGetFunction(long *function, long module, const char *name) {
    *function = ++count, last_name = name;
    return cuFuncSetAttribute(count, 8, 48 << 10);
}

int cuModuleLoadData(long *module, const void *image) { return *module = 1, last_image = image, 0; }
int cuCtxGetCurrent(long *context) { return *context = 1, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 227 << 10, 0; }  // only shared memory matters
int cuFuncGetAttribute(int *value) { return *value = 1024, 0; }         // only threads matter
int cuPointerGetAttribute(long *address, int attribute, long pointer) { return *address = pointer, 0; }
