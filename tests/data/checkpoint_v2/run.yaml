# The run whose first two steps wrote run/, in format 2. expected.json has what braid gave for it then.
preset: modern
hybrid-layer-pattern: G-*-/*-
hidden-size: 8
ffn-hidden-size: 8
num-attention-heads: 2
linear-num-key-heads: 1
linear-num-value-heads: 2
linear-key-head-dim: 4
linear-value-head-dim: 4
init-method-std: 0.3
seq-length: 32
global-batch-size: 2
train-iters: 5
lr: 0.02
eval-iters: 0
