# Gottapu and Dagli, "Efficient Architecture Search for Deep Neural Networks" (2020), on CIFAR-10.
data: {max_image_size: 64, validation_from: test}
space: {kind: ops, depth: 12, growth: 18, transition: paper, dropout_unaugmented: 0.2}
search:
  strategy: regularized
  evaluator: bank-in-turn
  generations: 1000
  population: 100
  sample: 10
  epochs: 2
  plateau: 0.2
  target: 0.9549  # DenseNet-BC-100's published accuracy, the state of the art that the paper stops at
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
  init: uniform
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
  init: uniform
