# A small model of today's design, with a sound value for every size.
normalization: RMSNorm
swiglu: true
position-embedding-type: rope
disable-bias-linear: true
hidden-dropout: 0
attention-dropout: 0

hidden-size: 256
num-attention-heads: 4
linear-num-key-heads: 4
linear-num-value-heads: 4
linear-key-head-dim: 64
linear-value-head-dim: 64
mamba-state-dim: 64
mamba-num-groups: 1
kv-lora-rank: 128
qk-head-dim: 64
qk-pos-emb-head-dim: 32
v-head-dim: 64
num-experts: 8
moe-ffn-hidden-size: 256
moe-aux-loss-coeff: 0.01

seq-length: 512
global-batch-size: 8
lr: 2e-3
lr-decay-style: cosine
lr-warmup-fraction: 0.05
weight-decay: 0.1
adam-beta2: 0.95
eval-interval: 200
eval-iters: 4
