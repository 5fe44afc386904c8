constexpr int RADIUS = 2;
constexpr int SPAN = TILE + 2 * RADIUS;

__constant__ float taps[2 * RADIUS + 1];

// Past its border, an image repeats its nearest pixel.
template <class T>
__device__ float pixel(const T* image, int x, int y, int width, int height) {
    return image[min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1)];
}

// A block loads its tile and the rim around it once, then filters from shared memory.
__global__ void blur(const uint8_t* image, float* blurred, int width, int height) {
    __shared__ float tile[SPAN][SPAN];
    int left = blockIdx.x * TILE, top = blockIdx.y * TILE;
    for (int y = threadIdx.y; y < SPAN; y += TILE)
        for (int x = threadIdx.x; x < SPAN; x += TILE)
            tile[y][x] = pixel(image, left + x - RADIUS, top + y - RADIUS, width, height);
    __syncthreads();

    int x = left + threadIdx.x, y = top + threadIdx.y;
    if (x >= width || y >= height) return;
    float sum = 0;
    for (int dy = 0; dy <= 2 * RADIUS; dy++)
        for (int dx = 0; dx <= 2 * RADIUS; dx++)
            sum += taps[dy] * taps[dx] * tile[threadIdx.y + dy][threadIdx.x + dx];
    blurred[y * width + x] = sum;
}

__global__ void sobel(const float* image, float* edges, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    auto at = [&](int dx, int dy) { return pixel(image, x + dx, y + dy, width, height); };
    float across = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1);
    float down = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1);
    edges[y * width + x] = sqrtf(across * across + down * down);
}

// Outputs start as zeros, so each block only adds its own counts.
__global__ void count_levels(const uint8_t* image, unsigned* histogram, int pixels) {
    __shared__ unsigned counts[256];
    for (int level = threadIdx.x; level < 256; level += blockDim.x) counts[level] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < pixels; i += gridDim.x * blockDim.x)
        atomicAdd(&counts[image[i]], 1);
    __syncthreads();
    for (int level = threadIdx.x; level < 256; level += blockDim.x)
        atomicAdd(&histogram[level], counts[level]);
}
