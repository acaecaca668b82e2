# ResNet-20 EvoNorm on skewed CIFAR-10 with D-PSGD on a ring
model: resnet20
model.norm: evonorm
data: cifar10
partition: dirichlet
partition.alpha: 0.1
augment: crop-flip
strategy: dpsgd
strategy.topology: ring
num_nodes: 16
batch_size: 32
epochs: 300
optimizer: sgd
optimizer.momentum: 0.9
optimizer.weight_decay: 5e-4
lr: 0.1
schedule: steps
schedule.fractions: [0.6, 0.8]
schedule.divisor: 10
warmup_steps: 0
val_epochs: 5
