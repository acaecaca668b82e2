# LeNet-5 on Fashion-MNIST with Muon inside, and 1,000 times fewer bytes than DDP
model: lenet5
data: fashion-mnist
num_nodes: 8
batch_size: 32
max_steps: 2000
warmup_steps: 100
val_split: 0.1
val_nodes: 0
strategy: diloco
strategy.h: 130
strategy.compress: int4
strategy.outer_lr: 0.793
strategy.outer_momentum: 0.629
optimizer: muon
optimizer.convolutions: false
lr: 0.00318
