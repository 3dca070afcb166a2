/* Megatron's flags that would change the result in a way that braid does not follow. Those with TRAIT_MODEL are refused
 * in a checkpoint's saved arguments too. */
#include "options/table.h"

const FlagGroup refused_groups[] = {
    {"it makes a model that braid does not have", TRAIT_MODEL,
     .switches = "apply-residual-connection-post-layernorm qk-l2-norm quick-geglu enable-gpt-oss use-mup mtp-hsm "
                 "moe-apply-probs-on-input head-wise-attn-gate enable-mhc-connections csa-dense-mode",
     .values = "glu-linear-offset=0 no-rope-freq moe-mlp-glu-interleave-size moe-shared-expert-glu-interleave-size "
               "heterogeneous-layers-config-path heterogeneous-layers-config-encoded-json",
     .lists = "rotary-base-per-layer"},
    {"braid has no DeepSeek-V3.2 indexer, and does not train DeepSeek-V4's",
     .switches = "dsa-indexer-use-sparse-loss dsa-indexer-rope-interleaved no-dsa-indexer-rotate-activation "
                 "disable-dsa-indexer-rotate-activation no-dsa-indexer-scoring-relu "
                 "disable-dsa-indexer-scoring-relu dsa-indexer-k-norm-fp32",
     .values = "dsa-indexer-loss-coeff=0 dsa-indexer-topk-freq=1 dsa-indexer-skip-topk-offset=0 "
               "dsa-indexer-k-norm-epsilon"},
    {"braid takes each layer's compression from --hybrid-layer-pattern, as W, C or H", .values = "csa-compress-ratios"},
    {"braid computes in bf16, fp16 or fp32",
     .switches = "no-fp8-wgrad disable-fp8-wgrad fp8-output-proj fp8-param-gather fp4-param-gather "
                 "use-kitchen-attention",
     .values = "fp8-format fp8-recipe fp8-quantizer-factory fp8-margin fp8-interval fp8-amax-history-len "
               "fp8-amax-compute-algo fp4-format fp4-recipe fp4-quantizer-factory te-precision-config-file "
               "moe-dispatch-fwd-dtype=bf16 moe-combine-bwd-dtype=bf16"},
    {"braid sends every token to the experts that its router chose",
     .switches = "moe-router-force-load-balancing moe-token-dropping",
     .values = "moe-expert-capacity-factor moe-expert-rank-capacity-factor moe-input-jitter-eps "
               "moe-router-force-biased"},
    {"braid replays the routes that the data has as routed_experts", .switches = "moe-enable-routing-replay"},
    {"braid starts only from normal weights, the same on every rank, or from a model of the same shape",
     .switches = "init-method-xavier-uniform data-parallel-random-init moe-use-upcycling"},
    {"braid takes the rows of its data in order, as they are", .switches = "fim-data decrease-batch-size-if-needed",
     .values = "phase-transition-iterations override-ckpt-iteration", .lists = "iterations-to-skip"},
    {"braid packs documents with --sft, and splits whole rows among context ranks",
     .switches = "hybrid-context-parallel dynamic-context-parallel use-varlen-dataset varlen-sbhd-validation",
     .values = "sequence-packing-scheduler pad-packed-seq-alignment thd-tail-padding-policy "
               "thd-max-packed-sequences varlen-mock-dataset-config-json sft-mock-dataset-config-json"},
    {"braid lays out a chat by its tokenizer's template, or by --chat-template",
     .values = "sft-tokenizer-prompt-format"},
    {"braid validates on one set, at every --eval-interval; `braid score` evaluates any other",
     .switches = "full-validation multiple-validation-sets", .values = "start-eval-at-iter"},
    {"braid splits no text into sentences, but takes them as a JSON list of strings", .switches = "split-sentences"},
    {"braid prepare only writes data, and does not time trial runs", .switches = "find-optimal-num-workers"},
    {"braid tokenises only as the tokenizer's own files say",
     .switches = "tokenizer-sentencepiece-legacy no-tokenizer-sentencepiece-ignore-extra-whitespaces "
                 "disable-tokenizer-sentencepiece-ignore-extra-whitespaces",
     .values = "tokenizer-metadata vocab-extra-ids=0"},
    {"braid reads local files", .switches = "enable-msc", .values = "object-storage-cache-path s3-cache-path"},
    {"braid has no distillation", .switches = "logits-load-ignore-errors freeze-all-layers",
     .values = "logits-save-dir logits-save-top-k logits-save-top-p logits-save-top-p-min-k logits-save-dtype "
               "logits-load-dir logits-load-decode-threads logits-load-prefetch-factor "
               "logits-load-msc-prefetch-depth logits-load-kd-loss-alpha"},
    {"braid saves only whole checkpoints",
     .values = "save-params-interval save-activations-interval save-tokens-per-expert-interval save-wgrads-interval "
               "save-dgrads-interval"},
    {"braid takes its layout from the flags alone, and loads any checkpoint under it",
     .switches = "use-mp-args-from-checkpoint-args"},
    {"`braid convert` does that", .switches = "ckpt-convert-update-legacy-dist-opt-format",
     .values = "ckpt-convert-format ckpt-convert-save"},
    {"`braid rl` does that", .switches = "perform-rl-step"},
    {"`braid plan` does that", .switches = "fake-process-group"},
    {"braid reads a run file of its own flags: `braid train run.yaml`", .values = "yaml-cfg"},
    {"braid injects no faults",
     .values = "error-injection-rate=0 fault-injector-ranks fault-injector-num-ranks fault-injector-fault-types "
               "fault-injector-fault-probabilities fault-injector-fault-delay fault-injector-delay-start-iteration "
               "fault-injector-mtti-seconds fault-injector-offset-seconds fault-injector-seed"},
    {"SIGTERM, SIGINT and SIGUSR1 all end a run with a checkpoint, and no other signal does",
     .values = "exit-signal=SIGTERM"},
    {"it is now --apply-wd-to-qk-layernorm", .values = "no-weight-decay-cond-type"},
    {"Megatron has dropped it too, for --micro-batch-size", .values = "batch-size"},
    {"Megatron has dropped it too, for --lr-warmup-fraction", .values = "warmup"},
    {"Megatron has dropped it too, for --tensor-model-parallel-size", .values = "model-parallel-size"},
    {"Megatron has dropped it too, for the models of Megatron-Core", .switches = "use-legacy-models"},
    {0},
};
