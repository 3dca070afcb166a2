/* Megatron's flags that pick an implementation and leave the mathematics alone. */
#include "options/table.h"

static const Option explained[] = {
    {"calculate-per-token-loss", OPTION_SWITCH, NULL,
     "In rl, average over the step's tokens, not over its responses. Elsewhere the loss always does",
     .traits = TRAIT_NONE},
    {"moe-router-dtype", OPTION_TEXT, NULL, "Has no effect: routers always compute in float32", .choices = "fp32 fp64"},
};

const OptionTopic ignored_topics[] = {
    {"Always so in braid", explained, COUNT(explained), COMMANDS_WITH_MODEL, TRAIT_IGNORED},
    {0},
};

const FlagGroup ignored_groups[] = {
    {"kernels and their fusion",
     .switches = "use-mcore-models use-flash-attn is-hybrid-model enable-experimental deterministic-mode "
                 "no-masked-softmax-fusion no-bias-gelu-fusion no-bias-swiglu-fusion no-bias-dropout-fusion "
                 "no-rope-fusion no-persist-layer-norm no-gradient-accumulation-fusion cross-entropy-loss-fusion "
                 "use-fused-weighted-squared-relu disable-mamba-mem-eff-path enable-cuda-graph te-rng-tracker "
                 "use-cpu-initialization init-model-with-meta-device muon-use-syrk fused-residual-rmsnorm "
                 "use-transformer-engine-op-fuser use-grouped-gemm-for-dense-mlp dense-grouped-gemm "
                 "external-cuda-graph no-clone-scatter-output-in-embedding "
                 "disable-clone-scatter-output-in-embedding batch-invariant-mode use-te-activation-func "
                 "gdp-cutedsl-kernel optimizer-cuda-graph disable-jit-fuser mla-down-proj-fusion openai-gelu "
                 "no-dsa-kernel-fusion gdn-pre-gated-delta-rule-fusion use-fused-mhc fallback-to-eager-attn "
                 "no-initialization yarn-correction-range-round-to-int export-force-local-attention",
     .values = "transformer-impl attention-backend cross-entropy-fusion-impl flash-attention-version "
               "batch-invariant-backend gdp-num-chunk-states-to-recompute mlp-chunks-for-training onnx-safe "
               "dsa-kernel-backend gdn-conv-pad-alignment",
     .lists = "spec cuda-graph-*"},
    {"the precision of sums and of the optimiser's state, which braid keeps in float32",
     .switches = "attention-softmax-in-fp32 accumulate-allreduce-grads-in-fp32 apply-query-key-layer-scaling "
                 "no-query-key-layer-scaling grad-reduce-in-bf16 use-precision-aware-optimizer "
                 "disable-bf16-reduced-precision-matmul fp16-lm-cross-entropy "
                 "ddp-reduce-scatter-with-fp32-accumulation load-main-params-from-ckpt",
     .values = "main-grads-dtype main-params-dtype exp-avg-dtype exp-avg-sq-dtype output-logit-dtype "
               "mamba-training-ssm-states-dtype",
     .lists = "ddp-param-name-patterns-for-fp32-local-accumulation"},
    {"how tokens reach their experts",
     .switches = "moe-grouped-gemm moe-permute-fusion moe-router-fusion moe-enable-deepep moe-shared-expert-overlap "
                 "moe-use-legacy-grouped-gemm use-grouped-gemm-for-shared-expert "
                 "moe-router-padding-for-quantization moe-router-padding-for-fp8 moe-use-grouped-tensor "
                 "moe-single-grouped-weight moe-single-grouped-bias moe-permute-fusion-into-hybridep "
                 "moe-layer-recompute high-priority-a2a-comm-stream overlap-moe-expert-parallel-comm "
                 "overlap-dispatch-backward-with-experts-wgrad ep-overlap-early-attn-memory-release",
     .values = "moe-token-dispatcher-type moe-flex-dispatcher-backend moe-flex-dispatcher-num-sms "
               "moe-deepep-num-sms",
     .lists = "moe-hybridep-* moe-ncclep-* moe-paged-stash*"},
    {"how ranks exchange data",
     .switches = "overlap-grad-reduce overlap-param-gather no-overlap-p2p-communication overlap-p2p-communication "
                 "delay-wgrad-compute use-nccl-ub disable-gloo-process-groups ddp-average-in-collective "
                 "ddp-pad-buckets-for-high-nccl-busbw use-ring-exchange-p2p defer-embedding-wgrad-compute "
                 "overlap-p2p-communication-warmup-flush mtp-standalone no-align-grad-reduce "
                 "disable-align-grad-reduce lazy-mpu-init use-sharp overlap-param-gather-with-optimizer-step "
                 "no-align-param-gather no-use-layer-wise-param-layout use-layer-wise-param-layout "
                 "disable-symmetric-registration create-all-gather-group no-gradient-reduce-div-fusion "
                 "enable-full-sharding-in-hsdp torch-fsdp2-no-reshard-after-forward "
                 "no-async-tensor-model-parallel-allreduce no-scatter-gather-tensors-in-pipeline "
                 "no-contiguous-buffers-in-local-ddp",
     .values = "distributed-backend ddp-bucket-size ddp-num-buckets "
               "pipeline-model-parallel-comm-backend cp-partition-mode wgrad-deferral-limit symmetric-ar-type "
               "local-rank nccl-communicator-config-path sharp-enabled-group distributed-timeout-seconds-after-init "
               "outer-dp-sharding-strategy suggested-communication-unit-size tensor-parallel-num-weight-shards "
               "expert-tensor-parallel-num-weight-shards train-sync-interval DDP-impl",
     .lists = "cp-comm-type tp-comm-* no-tp-comm-* disable-tp-comm-* hierarchical-context-parallel-sizes "
              "high-priority-stream-groups megatron-fsdp-* fsdp-* gtp-*"},
    {"where memory lies; braid plans all of it on the device, and refuses a run that does not fit",
     .switches = "manual-gc no-manual-gc-eval disable-manual-gc-eval distribute-saved-activations "
                 "fine-grained-activation-offloading delay-offload-until-cuda-graph optimizer-cpu-offload "
                 "use-torch-optimizer-for-cpu-offload overlap-cpu-optimizer-d2h-h2d no-pin-cpu-grads "
                 "no-pin-cpu-params chunked-optimizer-state-offload offload-optimizer-states "
                 "disable-grad-buffers-cpu-backup disable-param-buffers-cpu-backup",
     .values = "manual-gc-interval empty-unused-memory-level fine-grained-offloading-max-inflight-offloads "
               "min-offloaded-tensor-size delta-offload-bytes-across-pp-ranks activation-offload-fraction "
               "mhc-recompute-layer-num optimizer-offload-fraction eval-micro-batch-size",
     .lists = "cpu-offloading-* offload-modules optimizer-state-offload-*"},
    {"how data is read",
     .switches = "no-mmap-bin-files no-create-attention-mask-in-dataloader trust-remote-code "
                 "tokenizer-hf-no-use-fast use-gigatoken legacy-tokenizer dataloader-fast-cache-load "
                 "dataloader-defer-npy-index-mmap exit-signal-handler-for-dataloader no-data-sharding disable-msc",
     .values = "num-workers num-dataset-builder-threads per-dataset-sequences-path data-impl"},
    {"how checkpoints are stored; braid always saves in the background and with checksums, tells a format by its "
     "files, and has no random state to save",
     .switches = "auto-detect-ckpt-format no-ckpt-fully-parallel-save ckpt-assume-constant-structure async-save "
                 "use-persistent-ckpt-worker use-dist-ckpt no-ckpt-load-validate-sharding-integrity "
                 "disable-ckpt-load-validate-sharding-integrity no-strict-fsdp-dtensor-load "
                 "disable-strict-fsdp-dtensor-load distrib-optim-fully-reshardable-mem-efficient "
                 "no-save-tokenizer-assets disable-save-tokenizer-assets verify-integrity "
                 "ckpt-drop-redundant-extra-state no-save-rng no-load-rng",
     .values = "ckpt-format async-strategy",
     .lists = "ckpt-fully-parallel-* dist-ckpt-* async-ckpt-* ckpt-pg-tensors-cache-*"},
    {"diagnostics that braid does not have",
     .switches = "no-one-logger enable-one-logger log-progress "
                 "log-device-memory-used log-energy log-moe-overload-factor log-straggler "
                 "disable-straggler-on-startup no-barrier-with-level-1-timing log-batch-size-to-tensorboard "
                 "log-learning-rate-to-tensorboard use-pytorch-profiler record-memory-history record-shapes "
                 "nvtx-ranges check-for-large-grads check-for-spiky-loss "
                 "run-workload-inspector-server test-mode",
     .values = "rerun-mode timing-log-level timing-log-option logging-level tensorboard-queue-size "
               "log-memory-interval profile-step-start profile-step-end memory-snapshot-path config-logger-dir "
               "check-weight-hash-across-dp-replicas-interval gpu-sniff-test-interval "
               "result-rejected-tracker-filename dump-param-to-param-group-map",
     .lists = "one-logger-* app-tag-run-* straggler-* moe-routing-trace-* otel-* flight-recorder-* "
              "no-flight-recorder-* disable-flight-recorder-* profile-ranks pytorch-profiler-*"},
    {"restarts, which are left to the scheduler: the same command resumes",
     .switches = "adlr-autoresume enable-ft-package calc-ft-timeouts replication",
     .values = "adlr-autoresume-interval ft-num-warmup-iters replication-jump replication-factor",
     .lists = "inprocess-* non-persistent-*"},
    {"Weights & Biases, to which `wandb sync` uploads --tensorboard-dir",
     .values = "wandb-project wandb-entity wandb-exp-name wandb-save-dir"},
    {"settings of Megatron's inference, RL and other models, which pretraining does not read",
     .switches = "flash-decode nccl-all-reduce-for-prefill moe-pad-experts-for-cuda-graph-inference "
                 "cache-mla-latents use-legacy-static-engine decode-only-cuda-graphs enable-chunked-prefill "
                 "use-same-sampling-seed-across-dp-ranks output-bert-embeddings use-one-sent-docs",
     .values = "refit-method langrl-env-config mlp-chunks-for-prefill max-tokens-to-oom num-speculative-tokens "
               "mask-prob short-seq-prob sample-rate decoder-num-layers decoder-seq-length titles-data-path "
               "query-in-block-prob evidence-data-path block-data-path embedding-path num-classes img-h img-w "
               "num-channels patch-dim classes-fraction data-per-class-fraction head-lr-mult swin-backbone-type "
               "mask-type mask-factor iter-per-epoch",
     .lists = "inference-* no-inference-* mamba-inference-* rl-* no-rl-* grpo-* bert-* relative-attention-* ict-* "
              "biencoder-* retriever-* indexer-* vision-* dino-*"},
    {"settings of something that braid refuses",
     .switches = "first-last-layers-bf16 keep-fp8-transpose-cache reuse-grad-buf-for-mxfp8-param-ag "
                 "moe-pad-expert-input-to-capacity mrope-interleaved keep-newlines",
     .values = "fim-rate fim-spm-rate fim-split-sample fim-fragment-rate fim-no-prefix fim-prefix-token "
               "fim-middle-token fim-suffix-token fim-pad-token fim-eod-token num-layers-at-start-in-bf16 "
               "num-layers-at-end-in-bf16 kitchen-attention-backend sgd-momentum lion-beta1 lion-beta2 "
               "moe-token-drop-policy moe-router-quantile-balancing-ema moe-upcycling-granularity "
               "mhc-num-residual-streams mhc-init-gating-factor gdp-num-householder max-seqlen-per-dp-cp-rank "
               "min-dynamic-context-parallel-size error-injection-type lang max-documents",
     .lists = "mup-* mrope-section validation-set-names workers-to-check"},
    {0},
};
