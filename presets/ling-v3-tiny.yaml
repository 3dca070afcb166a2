# Ling-V3 Tiny: three blocks of KDA to each of gated MLA, 8 of 128 experts, and one depth of multi-token prediction.
hybrid-layer-pattern: K-KEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKEKE+E/+E
hidden-size: 1536
ffn-hidden-size: 4608
vocab-size: 157184
untie-embeddings-and-output-weights: true
normalization: RMSNorm
norm-epsilon: 1e-6
swiglu: true
disable-bias-linear: true
hidden-dropout: 0
attention-dropout: 0

linear-num-key-heads: 16
linear-num-value-heads: 16
linear-key-head-dim: 128
linear-value-head-dim: 128
kda-safe-gate: true
kda-lower-bound: -5

num-attention-heads: 16
q-lora-rank: 256
kv-lora-rank: 512
qk-head-dim: 128
qk-pos-emb-head-dim: 64
v-head-dim: 128
qk-layernorm: true
attention-output-gate: true
gated-attention-proj-granularity: headwise
position-embedding-type: rope
rope-type: rope
rotary-base: 6000000

num-experts: 128
moe-router-topk: 8
moe-ffn-hidden-size: 512
moe-shared-expert-intermediate-size: 512
moe-router-score-function: sigmoid
moe-router-topk-scaling-factor: 2.5
moe-router-num-groups: 8
moe-router-group-topk: 4
moe-router-enable-expert-bias: true
moe-router-bias-update-rate: 0
moe-router-load-balancing-type: none
moe-z-loss-coeff: 2.9e-6

seq-length: 4096
global-batch-size: 8
lr: 1e-4
lr-decay-style: constant
weight-decay: 0.1
