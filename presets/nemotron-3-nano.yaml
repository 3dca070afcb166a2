# Nemotron-3-Nano-30B-A3B: Mamba-2, a little attention without positions, and 6 of 128 experts with squared ReLU.
hybrid-layer-pattern: 'MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME'
hidden-size: 2688
ffn-hidden-size: 1856
vocab-size: 131072
untie-embeddings-and-output-weights: true
normalization: RMSNorm
squared-relu: true
disable-bias-linear: true
hidden-dropout: 0
attention-dropout: 0

mamba-num-heads: 64
mamba-head-dim: 64
mamba-state-dim: 128
mamba-num-groups: 8

num-attention-heads: 32
group-query-attention: true
num-query-groups: 2
kv-channels: 128
position-embedding-type: none
max-position-embeddings: 262144

num-experts: 128
moe-router-topk: 6
moe-ffn-hidden-size: 1856
moe-shared-expert-intermediate-size: 3712
moe-router-score-function: sigmoid
moe-router-topk-scaling-factor: 2.5
moe-router-enable-expert-bias: true
moe-router-load-balancing-type: seq_aux_loss
moe-aux-loss-coeff: 1e-4

seq-length: 4096
global-batch-size: 8
lr: 1e-4
lr-decay-style: constant
weight-decay: 0.1
