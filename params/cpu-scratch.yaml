# What `cpu` stands for without pretrained weights.
space: {kind: mobile}
budget: {macs: 15M}
search: {evaluator: bank, founder: true, generations: 8, population: 16, epochs: 8, steps: 100, warmup: 4, score_images: 500, optimizer: muon}
finalists: {count: 3, epochs: 20, steps: 400}
retrain: {epochs: 100, steps: 20000, min_steps: 500, total_steps: 20000, optimizer: muon, seeds: 2}
audit: {children: 12, epochs: 40, steps: 1000}
