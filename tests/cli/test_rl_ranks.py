"""braid rl and generate on many processes give what one gives."""

import pytest
from conftest import ROOT
from files import DATA, read_json, read_lines, write_lines
from layouts import layout
from rl_task import HYBRID, Task, assert_metrics_match

MODEL = (*HYBRID, "--mamba-num-groups", 2, "--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias")
RUN = (
    *("--num-rollout", 3, "--rollout-batch-size", 3, "--num-steps-per-rollout", 2, "--use-rollout-routing-replay"),
    *("--enable-mtp-training", "--use-kl-loss", "--kl-loss-coef", 0.1, "--ref-update-interval", 2, "--lr", 1e-3),
    *("--normalize-advantages", "--calculate-per-token-loss", "--moe-aux-loss-coeff", 0.01, "--max-batch-size", 6),
)


def run(task, name, *more, **settings):
    return task.run(name, *RUN, "--eval-prompt-data", task.prompts, *more, model=MODEL, **settings)


@pytest.fixture(scope="module")
def alone(braid, tmp_path_factory):
    task = Task(braid, tmp_path_factory.mktemp("alone"))
    return run(task, "run"), task.asked()


@pytest.mark.parametrize("name", ["data", "optimiser", "fsdp", "tensor", "expert", "sequence+expert"])
def test_a_layout_changes_no_sample_and_no_update(braid, tmp_path, alone, name):
    task, ranks = Task(braid, tmp_path), layout(name)
    lines = run(task, "run", *ranks.flags, ranks=ranks.ranks)
    assert task.asked() == alone[1]
    assert_metrics_match(lines, alone[0])


def test_a_run_resumes_on_other_ranks(braid, tmp_path, alone):
    task = Task(braid, tmp_path)
    run(task, "run", "--exit-interval", 2, "--expert-model-parallel-size", 2, ranks=2)
    assert_metrics_match(run(task, "run", ranks=4), alone[0])  # more ranks than groups


def test_a_reward_that_fails_stops_every_rank(braid, tmp_path):
    task = Task(braid, tmp_path)
    assert "status 7" in braid.refused("rl", *MODEL, *task.flags, "--reward-command", "exit 7", ranks=2, timeout=60)


# The arguments of miles' recipe for Nemotron-3-Nano 30B-A3B, with the sizes of a small model of that family.
NANO = """--disable-bias-linear --group-query-attention --num-attention-heads {num_attention_heads}
--num-query-groups {num_key_value_heads} --kv-channels {head_dim} --num-layers {layers} --hidden-size {hidden_size}
--ffn-hidden-size {intermediate_size} --normalization RMSNorm --position-embedding-type none --vocab-size {vocab_size}
--make-vocab-size-divisible-by 128 --untie-embeddings-and-output-weights --num-experts {n_routed_experts}
--moe-router-topk {num_experts_per_tok} --moe-ffn-hidden-size {moe_intermediate_size}
--moe-shared-expert-intermediate-size {moe_shared_expert_intermediate_size} --moe-router-score-function sigmoid
--moe-router-enable-expert-bias --moe-grouped-gemm --moe-router-dtype fp32 --moe-router-num-groups {n_group}
--moe-router-group-topk {topk_group} --moe-router-topk-scaling-factor {routed_scaling_factor} --moe-router-pre-softmax
--moe-router-load-balancing-type seq_aux_loss --moe-router-bias-update-rate 0 --moe-aux-loss-coeff 0
--hf-checkpoint {model} --ref-load {model} --save {folder}/run --save-interval 20 --megatron-to-hf-mode bridge
--prompt-data {folder}/p.jsonl --input-key prompt --label-key label --apply-chat-template --rollout-shuffle
--rm-type deepscaler --num-rollout 2 --rollout-batch-size 4 --n-samples-per-prompt 4 --rollout-max-response-len 12
--rollout-temperature 1 --global-batch-size 16 --balance-data --optimizer adam --lr 1e-6 --lr-decay-style constant
--weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98 --advantage-estimator grpo --use-kl-loss --kl-loss-coef 0.00
--kl-loss-type low_var_kl --entropy-coef 0.00 --eps-clip 0.2 --eps-clip-high 0.28 --tensor-model-parallel-size 2
--sequence-parallel --pipeline-model-parallel-size 2 --context-parallel-size 1 --expert-model-parallel-size 2
--expert-tensor-parallel-size 1 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
--use-dynamic-batch-size --max-tokens-per-gpu 128 --log-probs-chunk-size 128 --rollout-num-gpus-per-engine 1
--sglang-mem-fraction-static 0.7 --use-rollout-routing-replay --attention-dropout 0.0 --hidden-dropout 0.0
--accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend auto --colocate
--actor-num-nodes 1 --actor-num-gpus-per-node 4 --num-gpus-per-node 4 --rollout-num-gpus 4"""


def test_the_recipe_for_nemotron_trains_in_the_layout_that_its_refusal_names(braid, tmp_path):
    model = DATA / "models/nemotron_h_moe"
    config = read_json(model / "config.json")
    layers = len(config["layers_block_type"])
    recipe = [word.format(**config, layers=layers, model=model, folder=tmp_path) for word in NANO.split()]
    recipe += ["--chat-template", ROOT / "examples/chat_template.jinja", "--device", "cpu"]
    write_lines(
        tmp_path / "p.jsonl",
        [{"prompt": [{"role": "user", "content": f"{n}+1?"}], "label": f"{n + 1}"} for n in range(5)],
    )

    mend = braid.refused("rl", *recipe, ranks=4).split("can run with ")[1].splitlines()[0].rstrip(".").split()
    braid("rl", *recipe, *mend, ranks=4)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(lines) == 2 and all(line["logprob_gap_max"] < 1e-4 and line["kl"] < 1e-6 for line in lines)
    assert (tmp_path / "run/hf/config.json").exists()


def test_generate_on_tensor_and_expert_ranks(braid):
    run = ("generate", *MODEL, "--prompt", "abc", "--num-samples", 3, "--max-new-tokens", 9)
    run += ("--return-routed-experts", "--json", "--device", "cpu")
    ranks = layout("sequence+expert")
    answers = braid.json_lines(*run, *ranks.flags, ranks=ranks.ranks)
    for found, expected in zip(answers, braid.json_lines(*run), strict=True):
        assert found == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-4)}
    message = braid.refused(*run, "--context-parallel-size", 2, ranks=2)
    assert "sampling runs on data, tensor and expert ranks only" in message
