# Nemotron-3-Nano's layers at a laptop's size, on bytes: braid train examples/nemotron-3-nano.yaml --data-path texts/
preset: nemotron-3-nano
hybrid-layer-pattern: 'MEMEM*E'
vocab-size: 256
hidden-size: 128
mamba-num-heads: 4
mamba-state-dim: 64
mamba-num-groups: 2
num-attention-heads: 2
num-query-groups: 1
kv-channels: 64
num-experts: 16
moe-router-topk: 3
moe-ffn-hidden-size: 96
moe-shared-expert-intermediate-size: 192

seq-length: 256
micro-batch-size: 4
global-batch-size: 4
train-iters: 1000
lr: 3e-3
lr-decay-style: cosine
lr-warmup-fraction: 0.05
adam-beta2: 0.95
eval-interval: 250
eval-iters: 4
log-interval: 50
