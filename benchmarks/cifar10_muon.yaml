# For `cifar10.py --params`: a search from a depthwise founder of 346M MACs, and a long training with Muon.
base: gpu-elastic
gpu_kernels: true
data: {validation_share: 0.04}
space: {depth: 6, growth: [32, 40, 48, 64, 80], ratios: [1, 2, 3], operations: [0, 6, 7, 8]}
search: {generations: 14, founder: true, steps: 200, score_images: 2000, optimizer: muon, learning_rate: 0.02}
finalists: {steps: 600}
retrain: {epochs: 400, steps: 40000, batch_size: 512, optimizer: muon, learning_rate: 0.01}
