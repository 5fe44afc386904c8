/* Stands in for cuBLAS and for NVML. Each function passes its arguments on to the Python function
   of its name. All of them are integers or pointers, so one signature serves. */

int cuGetProcAddress_v2(const char *, void **, int, long, int *);

#define SIX(x, T) T x##0, T x##1, T x##2, T x##3, T x##4, T x##5
#define ALL(T) SIX(a, T), SIX(b, T), SIX(c, T), SIX(d, T)
#define FORWARD(name)                                                           \
    int name(ALL(long)) {                                                       \
        static int (*function)(ALL(long));                                      \
        if (!function) cuGetProcAddress_v2(#name, (void **)&function, 0, 0, 0); \
        return function(ALL());                                                 \
    }

FORWARD(cublasCreate_v2)
FORWARD(cublasSetMathMode)
FORWARD(cublasSetStream_v2)
FORWARD(cublasSetWorkspace_v2)
FORWARD(cublasGemmStridedBatchedEx)
FORWARD(nvmlInit_v2)
FORWARD(nvmlShutdown)
FORWARD(nvmlDeviceGetHandleByPciBusId_v2)
FORWARD(nvmlDeviceGetIndex)

const char *nvmlErrorString(int status) { return "the stand-in refuses"; }
