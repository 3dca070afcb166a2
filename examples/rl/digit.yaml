# From fresh weights and rewards alone, a hybrid of Mamba-2, attention, experts and MTP learns to name the digit among
# some letters: "kq7zb=" is answered by "7". Each digit is right for a tenth of the prompts.
preset: modern
hybrid-layer-pattern: "ME*E/*E"
hidden-size: 64
mamba-head-dim: 32
mamba-state-dim: 16
num-experts: 4
moe-ffn-hidden-size: 32
moe-aux-loss-coeff: 0

prompt-data: examples/rl/digit.jsonl@[:1000]
eval-prompt-data: examples/rl/digit.jsonl@[1000:]
eval-interval: 20
reward: exact
rollout-shuffle: true
rollout-max-response-len: 1

num-rollout: 200
rollout-batch-size: 32
n-samples-per-prompt: 16
entropy-coef: 0.02
use-rollout-routing-replay: true
enable-mtp-training: true
lr: 4e-3
log-interval: 20
