# Qwen3-Next's layers at a laptop's size, on bytes: braid train examples/qwen3-next.yaml --data-path texts/
preset: qwen3-next
hybrid-layer-pattern: 'GEGEGE*E/*E'
vocab-size: 256
hidden-size: 128
linear-num-key-heads: 1
linear-num-value-heads: 2
linear-key-head-dim: 64
linear-value-head-dim: 64
num-attention-heads: 2
num-query-groups: 1
kv-channels: 64
num-experts: 16
moe-router-topk: 4
moe-ffn-hidden-size: 64
moe-shared-expert-intermediate-size: 64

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
