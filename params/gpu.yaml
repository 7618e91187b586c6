# Pretrained backbones on a GPU. `steps` caps each training on large data, and `epochs` on small data.
base: cpu
budget: {params: 960k, macs: 450M}
search: {generations: 16, score_images: 2000}
finalists: {count: 8, epochs: 20, steps: 600}
retrain: {epochs: 150, steps: 6000, total_steps: none}
