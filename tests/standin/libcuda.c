/* cuda.bindings finds every driver function through this one. BOOT is a line of Python that
   sets `find_function`; it runs in the interpreter that loaded this library. */

int PyGILState_Ensure(void);
void PyGILState_Release(int);
int PyRun_SimpleStringFlags(const char *, void *);

void *(*find_function)(const char *);

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    if (!find_function) {
        int gil = PyGILState_Ensure();
        int failed = PyRun_SimpleStringFlags(BOOT, 0);
        PyGILState_Release(gil);
        if (failed) return 999;
    }
    *function = find_function(name);
    if (status) *status = !*function;
    return 0;
}

/* nvmath's bindings look this one up by its name. */
int cuDriverGetVersion(int *version) {
    int (*function)(int *);
    return cuGetProcAddress_v2("cuDriverGetVersion", (void **)&function, 0, 0, 0) ?: function(version);
}
