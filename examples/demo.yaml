# What scripts/demo trains: a hybrid of Gated DeltaNet and attention, on bytes, in about two minutes on two cores.
preset: modern
hybrid-layer-pattern: G-G-*-
hidden-size: 128
ffn-hidden-size: 256
num-attention-heads: 2
linear-num-key-heads: 2
linear-num-value-heads: 2
linear-key-head-dim: 32
linear-value-head-dim: 64

seq-length: 128
micro-batch-size: 8
global-batch-size: 8
train-iters: 2000
lr: 6e-3
eval-interval: 500
log-interval: 250
