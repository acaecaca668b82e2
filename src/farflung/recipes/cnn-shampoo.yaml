# A small convnet on CIFAR-10 with distributed Shampoo
model: cnn
data: cifar10
strategy: ddp
num_nodes: 4
batch_size: 128
epochs: 30
optimizer: shampoo
optimizer.precondition_frequency: 1
optimizer.max_preconditioner_dim: 1024
optimizer.beta2: 0.999
optimizer.grafting: sgd
optimizer.bias_correction: false
optimizer.merge_dims: false
optimizer.decoupled_weight_decay: false
lr: 1e-3
val_epochs: 1
