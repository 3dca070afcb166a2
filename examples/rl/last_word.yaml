# Adapters teach a pretrained model to continue 'The last word of "red cat tree" is "' with "tree".
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora-rank: 8

prompt-data: examples/rl/last_word.jsonl@[:128]
eval-prompt-data: examples/rl/last_word.jsonl@[128:]
eval-interval: 4
n-samples-per-eval-prompt: 8
reward: exact
rollout-max-response-len: 1
rollout-temperature: 0.7

num-rollout: 8
rollout-batch-size: 8
lr: 1e-3
lr-decay-style: constant
