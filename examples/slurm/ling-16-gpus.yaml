# `braid plan examples/slurm/ling-16-gpus.yaml --gpus 16` gives this layout's memory. Without the last two lines it ranks
# the other layouts too.
preset: ling-v3-tiny
global-batch-size: 256
train-iters: 20000
save-interval: 500
keep-last: 2

expert-model-parallel-size: 8
use-distributed-optimizer: true
