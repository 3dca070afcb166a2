"""For each family, the flags of a small model that fits it and no earlier one; and ways to vary golden models."""

from files import DATA, read_json, read_tensors, write_lines, write_tensors
from models import documents, flags, score, train

GROUPED = "--num-attention-heads 4 --group-query-attention --num-query-groups 2"
EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 12"
QWEN_HYBRID = f"{GROUPED} --qk-layernorm --attention-output-gate --rotary-percent 0.5 --linear-num-value-heads 4"
QWEN_SHARED = f"{EXPERTS} --moe-shared-expert-intermediate-size 20 --moe-shared-expert-gate"
LATENT = (
    f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.02 "
    "--moe-shared-expert-intermediate-size 24 --qk-layernorm --kv-lora-rank 20 --qk-head-dim 12 "
    "--qk-pos-emb-head-dim 8 --v-head-dim 10 --mla-norm-epsilon 1e-6"
)
UNTIED = "--untie-embeddings-and-output-weights"
GROUPS = "--moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.5"
YARN = "--rotary-scaling-factor 4 --original-max-position-embeddings 16"
LING = "--attention-output-gate --gated-attention-proj-granularity headwise --kda-safe-gate --kda-lower-bound -4"

# name: (model_type, pattern, flags)
FAMILY_MODELS = {
    "llama": ("llama", "*-*-", f"{GROUPED} --use-rope-scaling --original-max-position-embeddings 16"),
    "llama with biases and zero-centred gains": ("llama", "*-", "--disable-bias-linear=false --apply-layernorm-1p"),
    "qwen2": ("qwen2", "*-*-", f"{GROUPED} --add-qkv-bias"),
    "qwen2 with windows": (
        "qwen2",
        "*-*-",
        "--add-qkv-bias --window-size 9,0 --window-attn-by-block --window-attn-skip-freq [0,1]",
    ),
    "mimo": ("mimo", "*-*-/*-/*-", f"{GROUPED} --add-qkv-bias {UNTIED}"),
    "qwen3": ("qwen3", "*-*-", f"{GROUPED} --qk-layernorm --position-embedding-type yarn {YARN}"),
    "qwen3_moe": ("qwen3_moe", "*-*E*E*-", f"{GROUPED} --qk-layernorm {EXPERTS}"),
    "qwen3_moe, pre-softmax": ("qwen3_moe", "*-*E*-*E", f"--qk-layernorm {EXPERTS} --moe-router-pre-softmax"),
    "qwen3_5": ("qwen3_5_text", "G-*-G-/*-", QWEN_HYBRID),
    "qwen3_next": ("qwen3_next", "GEG-*E/*E", f"{QWEN_HYBRID} {QWEN_SHARED} --apply-layernorm-1p {UNTIED}"),
    "deepseek_v3": ("deepseek_v3", "+-+E/+E/+E", f"{LATENT} {GROUPS} --q-lora-rank 14 {YARN} --mscale-all-dim 0.7"),
    "deepseek_v3, plain": ("deepseek_v3", "+E+E/+E", f"{LATENT} --rope-type rope --mla-rotary-halves {UNTIED}"),
    "glm4_moe_lite": ("glm4_moe_lite", "+E+-+E/+E", f"{LATENT} --q-lora-rank 14 {UNTIED}"),
    "kimi_linear": ("kimi_linear", "K-+EKE", f"{LATENT} {GROUPS} --kda-low-rank-gates --rope-type none {UNTIED}"),
    "bailing_hybrid": ("bailing_hybrid", "K-KE+E+E/+E", f"{LATENT} {GROUPS} {LING} {UNTIED}"),
}

# A large rate, so that no gain or bias stays at its first value.
SHORT_RUN = ("--mock-data", "--seq-length", 32, "--global-batch-size", 2, "--train-iters", 2, "--eval-iters", 0)
SHORT_RUN += ("--lr", 0.03, "--lr-decay-style", "constant", "--lr-warmup-fraction", 0, "--device", "cpu")


def train_family_model(braid, folder, name):
    """Returns the checkpoint, which has Megatron's names, and the export."""
    _, pattern, more = FAMILY_MODELS[name]
    train(braid, folder, *flags(pattern, *more.split()), *SHORT_RUN)
    return folder / "iter_0000002", folder / "hf"


def copy_model(name, folder, tensors=None, **changes):
    """A golden model with other tensors, or other keys in its config. A key set to ... is taken out."""
    source = DATA / "models" / name
    config = {key: value for key, value in (read_json(source / "config.json") | changes).items() if value is not ...}
    folder.mkdir()
    write_lines(folder / "config.json", [config])
    write_tensors(folder / "model.safetensors", golden_tensors(name) if tensors is None else tensors)
    return folder


def golden_tensors(name):
    return read_tensors(DATA / "models" / name)


def export(braid, model, output, *more):
    braid("convert", "--model", model, "--output", output, "--to", "hf", *more)
    return output


def scores(braid, folder, model, *more):
    """All log-probabilities of some documents, and then the MTP losses."""
    logprobs, summary = score(braid, folder, ("--model", model, "--device", "cpu", *more), documents([70, 5]))
    return [*logprobs[0], *logprobs[1], *summary.get("mtp_loss", [])]
