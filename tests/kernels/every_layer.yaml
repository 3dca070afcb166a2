# What scripts/sanitise-gpu trains: the layers that have tuned kernels, at those kernels' sizes, on ragged documents.
preset: modern
hybrid-layer-pattern: G-KEM*+/*E
hidden-size: 256
ffn-hidden-size: 256
num-attention-heads: 2
linear-num-key-heads: 2
linear-num-value-heads: 2
linear-key-head-dim: 128
linear-value-head-dim: 128
mamba-head-dim: 64
mamba-state-dim: 128
qk-head-dim: 128
qk-pos-emb-head-dim: 64
v-head-dim: 128
num-experts: 4
moe-ffn-hidden-size: 128

device: cuda
data-path: examples/chats.jsonl
chat-template: examples/chat_template.jinja
seq-length: 600
micro-batch-size: 1
global-batch-size: 2
train-iters: 2
eval-iters: 0
