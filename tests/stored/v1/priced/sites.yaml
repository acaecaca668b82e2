format_version: 1
sites:
  paris: {nodes: 2, bandwidth: 10Gbit, latency: 0.2ms}
  oregon: {nodes: 1}
  flat: {nodes: 1, up: 20Mbit, down: 200Mbit, slowdown: 1.5}
between: {bandwidth: 500Mbit, latency: 30ms}
links:
  - {sites: [paris, oregon], bandwidth: 1Gbit, latency: 140ms}
slow_nodes: {1: 2}
