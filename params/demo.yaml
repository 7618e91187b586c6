# The default for the digits: a whole run in about a minute on two cores.
space: {kind: elastic}
budget: {macs: 1M}
search: {generations: 4, population: 8, epochs: 2, steps: 44, batch_size: 32, warmup: 1, score_images: 500, shift: 0.125}
finalists: {count: 2, epochs: 2, steps: 60}
retrain: {epochs: 8, steps: 300, batch_size: 32, shift: 0.125, seeds: 2}
audit: {children: 8, epochs: 4, steps: 100}
