# `diloco` leaves H unset, and no entry names an optimizer. Every entry has the option `compress`.
strategies:
  - ddp
  - diloco
  - {name: fedavg, h: 5}
strategy.compress: bf16
grid:
  clip_norm: [0.5, 2]
