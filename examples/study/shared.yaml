# What the four models of the study share. They read bytes, so nearly all their parameters are in the layers.
preset: modern
hidden-size: 512
num-attention-heads: 8
linear-num-key-heads: 4
linear-num-value-heads: 4
linear-key-head-dim: 128
linear-value-head-dim: 128
mamba-head-dim: 64
mamba-state-dim: 128

# One pass over the text.
seq-length: 2048
micro-batch-size: 8
global-batch-size: 8
train-iters: 1800
lr: 2e-3
eval-interval: 100
eval-iters: 32
log-interval: 300
