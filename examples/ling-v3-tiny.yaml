# Ling-V3 Tiny's layers at a laptop's size, on bytes: braid train examples/ling-v3-tiny.yaml --data-path texts/
preset: ling-v3-tiny
hybrid-layer-pattern: K-KEKE+E/+E
vocab-size: 256
hidden-size: 128
ffn-hidden-size: 384
linear-num-key-heads: 2
linear-num-value-heads: 2
linear-key-head-dim: 64
linear-value-head-dim: 64
num-attention-heads: 2
q-lora-rank: 32
kv-lora-rank: 64
qk-head-dim: 64
qk-pos-emb-head-dim: 32
v-head-dim: 64
num-experts: 16
moe-router-topk: 4
moe-router-num-groups: 4
moe-router-group-topk: 2
moe-ffn-hidden-size: 64
moe-shared-expert-intermediate-size: 64
moe-router-bias-update-rate: 1e-3 # fresh routers need balancing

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
