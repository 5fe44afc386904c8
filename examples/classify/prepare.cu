constexpr int SIDE = 224;
__constant__ float MEAN[3] = {0.485f, 0.456f, 0.406f}, DEVIATION[3] = {0.229f, 0.224f, 0.225f};

// Shrinks the middle of an RGB photo to ImageNet's size and scale, with one plane for each colour.
__global__ void prepare(const unsigned char* photo, float* image, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= SIDE || y >= SIDE || !width || !height) return;

    // Each new pixel is the mean of the box that it covers, which holds at least one old one.
    int crop = min(width, height) * 7 / 8, left = (width - crop) / 2, top = (height - crop) / 2;
    int x0 = left + x * crop / SIDE, x1 = max(left + (x + 1) * crop / SIDE, x0 + 1);
    int y0 = top + y * crop / SIDE, y1 = max(top + (y + 1) * crop / SIDE, y0 + 1);
    for (int colour = 0; colour < 3; ++colour) {
        float sum = 0;
        for (int row = y0; row < y1; ++row)
            for (int column = x0; column < x1; ++column)
                sum += photo[(size_t(row) * width + column) * 3 + colour];
        float level = sum / (255.0f * (x1 - x0) * (y1 - y0));
        image[(colour * SIDE + y) * SIDE + x] = (level - MEAN[colour]) / DEVIATION[colour];
    }
}
