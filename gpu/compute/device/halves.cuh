// 16-bit floats in memory. Arithmetic is in float, rounded after each operation. CUDA's own
// headers for them would take longer to compile than everything else together.

struct float16 {
    uint16 word;

    static __device__ float16 nearest(float a) {
        uint16 word;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(word) : "f"(a));
        return {word};
    }
    static __device__ float16 nearest(double a) {
        uint16 word;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(word) : "d"(a));
        return {word};
    }
    explicit __device__ operator float() const {
        float a;
        asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(word));
        return a;
    }
};

struct bfloat16 {
    uint16 word;

    static __device__ bfloat16 nearest(float a) {
#if __CUDA_ARCH__ >= 800
        uint16 word;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(word) : "f"(a));
        return {word};
#else
        const uint32 wide = __float_as_uint(a);
        return {uint16(a != a ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
#endif
    }
    explicit __device__ operator float() const { return __uint_as_float(uint32(word) << 16); }
};
