# The small GPT with DiLoCo (add --data TEXT_FILE)
model: gpt
data: text
data.context_length: 256
strategy: diloco
strategy.h: 100
strategy.outer_lr: 0.7
strategy.outer_momentum: 0.9
num_nodes: 4
batch_size: 16
max_steps: 5000
lr: 1e-3
schedule.floor: 0.1
optimizer: adamw
optimizer.weight_decay: 0.1
clip_norm: 1
