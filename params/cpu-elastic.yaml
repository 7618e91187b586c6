# The `elastic` space from scratch on a CPU, with SGD. docs/evidence.md has its results.
data: {max_image_size: 64}
space: {kind: elastic}
budget: {macs: 15M}
search: {generations: 28, population: 16, founder: true, epochs: 8, steps: 400, warmup: 6, score_images: 1000, optimizer: sgd}
finalists: {count: 4, epochs: 40, steps: 1400}
retrain: {epochs: 200, steps: 9000, seeds: 2, optimizer: sgd}
audit: {children: 16, epochs: 60, steps: 2800}
