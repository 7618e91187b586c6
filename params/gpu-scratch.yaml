# What `gpu` stands for without pretrained weights.
base: cpu-scratch
budget: {params: 960k, macs: 450M}
search: {generations: 14, epochs: 8, steps: 200, batch_size: 256, score_images: 2500}
retrain: {epochs: 200, steps: 15000, total_steps: none, batch_size: 256, shift: 0.125, cutout: 0.5, distort: true}
