# The default without a GPU. `steps` caps each training on large data, and `epochs` on small data.
space: {kind: mobile}
budget: {macs: 15M}
search:
  evaluator: probe
  founder: true
  generations: 14
  population: 16
  score_images: 1000
  plateau: 0.3
  # For the evaluators that train
  epochs: 8
  steps: 150
  optimizer: adamw
  learning_rate: 0.01
  fine_tune_factor: 0.2
finalists: {count: 6, epochs: 10, steps: 240}
retrain:
  epochs: 60
  steps: 15000
  min_steps: 300
  total_steps: 30000
  optimizer: adamw
  learning_rate: 0.01
  fine_tune_factor: 0.35
  crop: 0.3
  shift: 0
  distort: always
  start_resolution: 0.6
  seeds: 2
audit: {children: 24, epochs: 20, steps: 300}
