# Qwen3-Next-80B-A3B: three blocks of Gated DeltaNet to each of gated attention, 10 of 512 experts, and one depth of
# multi-token prediction.
hybrid-layer-pattern: 'GEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*E/*E'
hidden-size: 2048
vocab-size: 151936
untie-embeddings-and-output-weights: true
normalization: RMSNorm
norm-epsilon: 1e-6
apply-layernorm-1p: true
swiglu: true
disable-bias-linear: true
hidden-dropout: 0
attention-dropout: 0

linear-num-key-heads: 16
linear-num-value-heads: 32
linear-key-head-dim: 128
linear-value-head-dim: 128
linear-plain-out-norm: true

num-attention-heads: 16
group-query-attention: true
num-query-groups: 2
kv-channels: 256
qk-layernorm: true
attention-output-gate: true
position-embedding-type: rope
rotary-base: 10000000
rotary-percent: 0.25
max-position-embeddings: 262144

num-experts: 512
moe-router-topk: 10
moe-ffn-hidden-size: 512
moe-shared-expert-intermediate-size: 512
moe-shared-expert-gate: true
moe-router-load-balancing-type: global_aux_loss
moe-aux-loss-coeff: 1e-3

seq-length: 4096
global-batch-size: 8
lr: 1e-4
lr-decay-style: constant
weight-decay: 0.1
