# Gottapu and Dagli, "System Architecting Approach for Designing Deep Learning Models" (2019).
data: {max_image_size: 64}
space: {kind: wired, depth: 12, dropout_unaugmented: 0.2}
search:
  strategy: genetic
  evaluator: scratch
  generations: 50
  population: 10
  parents: 4
  newcomers: 2
  epochs: 25
  plateau: 0.2
  batch_size: 64
  optimizer: sgd
  learning_rate: 0.1
  momentum: 0.9
  weight_decay: 0.0001
  schedule: constant
  clip: null
  label_smoothing: 0
  shift: 0.125
  cutout: 0
  init: he
finalists: {count: 0}
retrain:
  epochs: 300
  batch_size: 64
  optimizer: sgd
  learning_rate: 0.1
  momentum: 0.9
  weight_decay: 0.0001
  schedule: steps
  clip: null
  label_smoothing: 0
  shift: 0.125
  cutout: 0
  init: he
