format_version: 3
coordinator: {bandwidth: 80kbit}
sites:
  near: {nodes: 2, bandwidth: 100kbit, latency: 0.5s}
  far: {nodes: 1}
between: {bandwidth: 50kbit, latency: 1s, relayed: true}
