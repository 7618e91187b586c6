# The 2020 paper's search on CIFAR-100.
base: paper-2020
space: {growth: 36}
search:
  target: 0.795  # the best accuracy in the paper's table
