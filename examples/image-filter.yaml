name: image-filter
description: Blurs a grey image and finds its edges, while a parallel branch counts its levels.
source: {file: image-filter.cu}
defines: {TILE: 16}

inputs:
  image: uint8[height, width]
outputs:
  edges: float32[height, width]
  histogram: uint32[256]
buffers:
  blurred: float32[height, width]
constants:
  binomial: {type: "float32[5]", data: [0.0625, 0.25, 0.375, 0.25, 0.0625]}
symbols: {taps: binomial}

steps:
  - {name: blur, kernel: blur, threads: [width, height], block: [16, 16],
     args: [image, blurred, width, height]}
  - {name: sobel, kernel: sobel, threads: [width, height], args: [blurred, edges, width, height]}
  # This step shares only the image, which nothing writes, so it waits for neither of the others.
  - {name: histogram, kernel: count_levels, grid: "min(cdiv(width * height, 4096), 256)",
     args: [image, histogram, width * height]}
