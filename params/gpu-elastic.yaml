# The default with a GPU: the `elastic` space from scratch, with SGD. docs/gpu.md has its results.
data: {max_image_size: 64}
space: {kind: elastic}
budget: {params: 960k, macs: 450M}
search: {generations: 20, population: 16, batch_size: 256, learning_rate: 0.2, epochs: 8, steps: 350, warmup: 4, score_images: 2500}
finalists: {count: 3, epochs: 40, steps: 1400}
retrain: {epochs: 300, steps: 35000, batch_size: 256, learning_rate: 0.25, weight_decay: 0.0003, shift: 0.125, cutout: 0.5, distort: true, seeds: 2}
audit: {children: 16, epochs: 60, steps: 1750}
