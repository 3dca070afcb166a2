"""Mixtures of experts against a float64 model: routers, auxiliary losses, the bias, hashing and replay."""

from functools import partial

import models
import numpy as np
import pytest
from expert_formulas import Router, auxiliary_terms, gelu, swiglu, z_loss
from files import read_tensors, read_values
from mixtures import BIASED, DOCUMENTS, EXPERTS, GATED, SIGMOID, TOKENS, WORDS, Mixture, mean_loss


def loads(runs):
    """The tokens that each router sent to each expert."""
    chosen = {name: np.concatenate([run.chosen[name] for run in runs]) for name in runs[0].chosen}
    return {name: np.bincount(pairs.ravel(), minlength=EXPERTS).tolist() for name, pairs in chosen.items()}


def logged_loads(step):
    return {name: entry["expert_load"] for name, entry in step["layers"].items() if "expert_load" in entry}


def random_routes(layers):
    generator = np.random.default_rng(2)
    return [[[generator.permutation(EXPERTS)[:2].tolist() for _ in range(layers)] for _ in ids] for ids in DOCUMENTS]


@pytest.fixture
def mixture(braid, tmp_path, device):
    return partial(Mixture, braid, tmp_path, device)


VARIANTS = {
    "Megatron's defaults: GELU, with biases everywhere": ("--moe-latent-size 10", Router(activation=gelu)),
    "a softmax over all, of which one is taken": (
        GATED + "--moe-router-pre-softmax --moe-router-topk 1",
        Router(k=1, normalise=False),
    ),
    "groups of a softmax are ranked by their logits": (
        GATED + "--moe-router-topk 3 --moe-router-num-groups 2 --moe-router-group-topk 1",
        Router(k=3, groups=(2, 1, 3)),
    ),
    "a single sigmoid is not normalised": (SIGMOID + "--moe-router-topk 1", Router(1, "sigmoid", normalise=False)),
    "normalising switched off": (SIGMOID + "--moe-router-norm-topk-prob=false", Router(2, "sigmoid", normalise=False)),
    "every expert is taken": (SIGMOID + "--moe-router-topk 8", Router(8, "sigmoid")),
    "a bias, and groups scored as Megatron does": (
        BIASED + "--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5",
        Router(2, "sigmoid", scale=2.5, groups=(4, 2, 1)),
    ),
    "groups scored by their best two, and a gated shared expert": (
        BIASED
        + """--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-group-score-topk 2
        --moe-shared-expert-intermediate-size 20 --moe-shared-expert-gate""",
        Router(2, "sigmoid", groups=(4, 2, 2)),
    ),
    "squared ReLU in a latent space, beside a shared expert": (
        "--squared-relu --disable-bias-linear --moe-latent-size 6 --moe-shared-expert-intermediate-size 9",
        Router(activation=lambda p: np.maximum(p, 0) ** 2),
    ),
    "sqrtsoftplus, clamped experts, and a hash layer before a biased one": (
        GATED
        + """--moe-router-score-function sqrtsoftplus --moe-router-enable-expert-bias --moe-n-hash-layers 1
        --activation-func-clamp-value 1.5 --moe-shared-expert-intermediate-size 9""",
        Router(2, "sqrtsoftplus", activation=partial(swiglu, clamp=1.5)),
    ),
    "a hashed softmax is not normalised": (GATED + "--moe-n-hash-layers 1", Router()),
}


@pytest.mark.parametrize(("flags", "router"), VARIANTS.values(), ids=VARIANTS)
def test_choices_scores_and_gradients(mixture, flags, router):
    model = mixture("EE", flags, router)
    model.use([DOCUMENTS[1], DOCUMENTS[0][:3]])
    gradients = model.assert_scores()
    assert set(gradients) == {name for name in model.tensors if not name.endswith(("expert_bias", "tid2eid"))}
    model.assert_slopes(gradients, lambda tensors: mean_loss(model.expect(tensors)), "layers.0")
    model.assert_slopes(gradients, lambda tensors: mean_loss(model.expect(tensors)), "layers.1.mlp.router")


@pytest.mark.parametrize("flags", [GATED, BIASED + "--moe-router-num-groups 4 --moe-router-group-topk 2"])
def test_ties_go_to_the_lower_index(mixture, flags):
    model = mixture("E", flags)
    model.change({name: np.zeros(values.shape) for name, values in model.tensors.items() if "router" in name})
    assert all(token == [[0, 1]] for line in model.score()[0] for token in line["routed_experts"])


COEFFICIENTS = {"load_balancing_loss": 3, "seq_load_balancing_loss": 5, "global_load_balancing_loss": 7, "z_loss": 0.2}
ALL_LOSSES = (
    *("--moe-router-load-balancing-type", "aux_loss", "seq_aux_loss", "global_aux_loss"),
    *("--moe-aux-loss-coeff", 3, 5, 7, "--moe-z-loss-coeff", 0.2),
)


@pytest.mark.parametrize(
    ("flags", "router", "micro_rows"),
    [
        (GATED, Router(), 2),
        (BIASED + "--moe-router-num-groups 4 --moe-router-group-topk 2", Router(2, "sigmoid", groups=(4, 2, 1)), 1),
        (GATED + "--moe-router-score-function sqrtsoftplus --moe-n-hash-layers 1", Router(2, "sqrtsoftplus"), 4),
    ],
    ids=["softmax", "the counts ignore bias and groups", "the counts ignore the hash"],
)
def test_auxiliary_losses_and_their_gradients(braid, mixture, flags, router, micro_rows):
    """Each row holds one document, and its padding is left out."""
    model = mixture("EE", flags, router)
    batch = ("--micro-batch-size", micro_rows)
    rows = braid.json_lines("peek", *model.training_flags(*batch), "--rows", 4, "--json")
    order = [DOCUMENTS.index(row["input_ids"][: row["cu_seqlens"][1]]) for row in rows]

    def terms(runs):
        return [auxiliary_terms(router, [runs[i].logits[name] for i in order], micro_rows) for name in runs[0].logits]

    def objective(tensors):
        runs = model.expect(tensors)
        return mean_loss(runs) + sum(a * layer[name] for layer in terms(runs) for name, a in COEFFICIENTS.items())

    step, _, gradients = model.train(*batch, *ALL_LOSSES, "--moe-per-layer-logging", "--log-layer-statistics")
    runs = model.expect()
    assert step["lm_loss"] == pytest.approx(mean_loss(runs), abs=2e-5)
    for name in COEFFICIENTS:
        by_layer = [layer[name] for layer in terms(runs)]
        assert step[name + "_per_layer"] == pytest.approx(by_layer, rel=2e-5)
        assert step[name] == pytest.approx(np.mean(by_layer), rel=2e-5)
    for name, entry in step["layers"].items():
        _, p = router.counts_and_shares(np.concatenate([run.logits[name] for run in runs]))
        assert entry["router_entropy"] == pytest.approx(-np.sum(p * np.log(p), -1).mean(), rel=2e-5)
    model.assert_slopes(gradients, objective, "router.weight")
    model.assert_slopes(gradients, objective, "embedding")


@pytest.mark.parametrize("kind", ["aux_loss", "seq_aux_loss", "global_aux_loss"])
def test_a_balance_loss_keeps_its_weight_under_accumulation(mixture, kind):
    """What the loss adds to the router's gradient, with one row, and with four copies of it in turn."""
    model = mixture("E")
    model.use([DOCUMENTS[2]] * 4)
    name = "decoder.layers.0.mlp.router.weight"
    plain = model.train()[2][name]
    loss = ("--moe-router-load-balancing-type", kind, "--moe-aux-loss-coeff", 10, "--micro-batch-size", 1)
    once, four_times = (model.train(*loss, "--global-batch-size", rows)[2][name] - plain for rows in (1, 4))
    assert np.linalg.norm(once) > 0.1
    assert four_times == pytest.approx(once, abs=1e-5)


def test_fp16_scales_the_auxiliary_losses_with_the_rest(mixture):
    model = mixture("E")
    model.use(DOCUMENTS, random_routes(1))
    exact = model.train(*ALL_LOSSES)[0]["grad_norm"]
    assert exact > 1.5 * model.train()[0]["grad_norm"]
    scaled = model.train(*ALL_LOSSES, "--loss-scale", 64, precision="--fp16")[0]["grad_norm"]
    assert scaled == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("repeated", [False, True], ids=["a block a depth", "a repeated block"])
def test_mtp_routers_have_the_slot_of_their_depth(mixture, repeated):
    """The routers of a block are its layers 0 and 1, as the decoder's are. A repeated one's terms are halved."""
    model = mixture("EE/EE/EE", GATED + "--mtp-use-repeated-layer" * repeated)

    def slots(runs):
        z = [z_loss(np.concatenate([run.logits[name] for run in runs])) for name in runs[0].logits]
        return [z[0], z[1], z[2] + z[3], sum(z[4:])]

    def objective(tensors):
        runs = model.expect(tensors)
        return mean_loss(runs) + 0.1 * (mean_loss(runs, 1) + mean_loss(runs, 2)) / 2 + 0.5 * sum(slots(runs))

    step, _, gradients = model.train("--moe-z-loss-coeff", 0.5, "--moe-per-layer-logging")
    assert step["z_loss_per_layer"] == pytest.approx(slots(model.expect()), rel=2e-5)
    assert step["z_loss"] == pytest.approx(sum(slots(model.expect())) / 6, rel=2e-5)
    model.assert_slopes(gradients, objective, "mtp.layers.0.transformer_layer.layers.1.mlp.router")


def test_mtp_routers_neither_hash_nor_replay(mixture):
    model = mixture("EE/EE", GATED + "--moe-n-hash-layers 1")
    assert [name for name in model.tensors if "tid2eid" in name] == ["decoder.layers.0.mlp.router.tid2eid"]
    model.use(DOCUMENTS, random_routes(2))
    model.assert_scores()
    assert logged_loads(model.train("--log-layer-statistics")[0]) == loads(model.expect())


def test_the_bias_follows_the_load_of_each_step(mixture):
    """Over all micro-batches, by the replayed choice where there is one, and not in validation. MTP's depths pool."""
    model = mixture("EE/E/E", BIASED + "--mtp-use-repeated-layer", Router(2, "sigmoid"))
    model.use(DOCUMENTS, random_routes(2)[:1])
    expected = dict(model.tensors)
    for _ in range(3):
        for layer, load in loads(model.expect(expected)).items():
            name = layer + ".mlp.router.expert_bias"
            expected[name] = expected[name] + 0.125 * np.sign(np.mean(load) - load)
    validation = ("--valid-data-path", model.data, "--eval-interval", 1, "--eval-iters", 1)
    steps = ("--train-iters", 3, "--micro-batch-size", 1, *validation)
    step, checkpoint, _ = model.train(*steps, "--moe-router-bias-update-rate", 0.125)
    assert "validation_loss" in step
    for name, values in read_values(checkpoint).items():
        assert values == pytest.approx(expected[name], abs=1e-6), name


def test_a_bias_stays_where_the_load_is_the_mean(mixture):
    model = mixture("E", BIASED)
    pairs = [[0, 1], [0, 2], [0, 3], [4, 5]]
    model.use([[1, 2, 3, 4]], [[[pair] for pair in pairs]])
    name = "decoder.layers.0.mlp.router.expert_bias"
    moved = read_values(model.train("--global-batch-size", 1)[1])[name] - model.tensors[name]
    assert moved == pytest.approx([-1e-3, 0, 0, 0, 0, 0, 1e-3, 1e-3], abs=1e-7)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_the_bias_keeps_every_bit(braid, mixture, precision):
    """Neither 16-bit type tells 8.001 from 8.002."""
    model = mixture("E", BIASED + "--moe-router-topk 1")
    name = "decoder.layers.0.mlp.router.expert_bias"
    model.change({name: [0, 0, 8.001, 8.002, 0, 0, 0, 0], "decoder.layers.0.mlp.router.weight": np.zeros((8, 16))})
    sample = ("--data-path", model.data, "--max-new-tokens", 3, "--json", "--return-routed-experts", precision)
    lines = model.score(precision=precision)[0] + braid.json_lines("generate", *model.flags, *sample)
    assert all(token == [[3]] for line in lines for token in line["routed_experts"])
    scale = ("--loss-scale", 1) * (precision == "--fp16")
    frozen = ("--moe-router-bias-update-rate", 0, "--lr", 0.01, "--log-layer-statistics", *scale)
    step, checkpoint, _ = model.train(*frozen, precision=precision)
    assert logged_loads(step) == {"decoder.layers.0": [0, 0, 0, TOKENS, 0, 0, 0, 0]}
    assert read_tensors(checkpoint)[name] == read_tensors(checkpoint.parent / "hf")[name] == model.stored[name]


def test_tokens_without_a_route_choose_freely(mixture):
    """A whole route, one without its last token, one with gaps, and none; a record without routes comes first."""
    model = mixture("EE", BIASED + "--moe-router-num-groups 4 --moe-router-group-topk 1", Router(2, "sigmoid"))
    model.router.groups = (4, 1, 2)
    routes = random_routes(2)
    routes[3][4][1] = routes[3][0][0] = [-1, -1]
    model.use(DOCUMENTS, [None, routes[1], routes[2][:-1], routes[3]])
    gradients = model.assert_scores()
    model.assert_slopes(gradients, lambda tensors: mean_loss(model.expect(tensors)), "router.weight")
    step, _, trained = model.train("--seq-length", 64, "--global-batch-size", 2, "--log-layer-statistics")
    assert logged_loads(step) == loads(model.expect())
    assert all(trained[name] == pytest.approx(values, abs=1e-5) for name, values in gradients.items())


MIXED_PATTERN = "G-E*EE/*E"
MIXED = (
    BIASED
    + """--num-attention-heads 2 --linear-num-key-heads 1 --linear-num-value-heads 1
    --linear-key-head-dim 16 --linear-value-head-dim 16 --moe-shared-expert-intermediate-size 8 """
)
RECOMPUTATIONS = {
    "each layer": "full --recompute-method uniform --recompute-num-layers 1",
    "runs of layers": "full --recompute-method uniform --recompute-num-layers 4",
    "moe": "selective --recompute-modules moe layernorm",
    "parts of it": "selective --recompute-modules moe_act shared_experts",
}


def test_a_replayed_route_reaches_its_token_and_layer(mixture):
    """In a mixed stack, with MTP and recomputation, layer m is given experts 2m and 2m + 1 alone."""
    model = mixture(MIXED_PATTERN, MIXED)
    recompute = ("--recompute-granularity", *RECOMPUTATIONS["each layer"].split())
    routes = random_routes(3)
    model.use(DOCUMENTS, routes)
    assert [line["routed_experts"] for line in model.score(*recompute, "--seq-length", 64)[0]] == routes

    model.use(DOCUMENTS, [[[[0, 1], [2, 3], [4, 5]]] * len(ids) for ids in DOCUMENTS])
    step, _, gradients = model.train(*recompute, "--log-layer-statistics")
    for m, layer in enumerate(["decoder.layers.2", "decoder.layers.4", "decoder.layers.5"]):
        used = [expert // 2 == m for expert in range(EXPERTS)]
        assert logged_loads(step)[layer] == [TOKENS * flag for flag in used]
        assert [gradients[f"{layer}.mlp.experts.linear_fc1.weight{e}"].any() for e in range(EXPERTS)] == used
        assert gradients[f"{layer}.mlp.router.weight"].any(1).tolist() == used
    assert np.count_nonzero(logged_loads(step)["mtp.layers.0.transformer_layer.layers.1"]) > 2


def test_an_expert_without_tokens_has_exactly_zero_gradient(braid, mixture):
    """One step uses all eight, and the next only two. Its padding reaches none."""
    model = mixture("E", "")
    model.use(DOCUMENTS[:2])
    steps = ("--global-batch-size", 1, "--train-iters", 2)
    [first] = braid.json_lines("peek", *model.training_flags(*steps), "--rows", 1, "--json")
    documents = DOCUMENTS[:2]
    spread = [first["cu_seqlens"][1] == len(ids) for ids in documents]
    routes = [
        [[[t % 8, (t + 1) % 8] if s else [2, 5]] for t in range(len(d))] for d, s in zip(documents, spread, strict=True)
    ]
    model.use(documents, routes)
    for count, used in [(1, range(EXPERTS)), (2, [2, 5])]:
        gradients = model.train(*steps, "--exit-interval", count)[2]
        experts = {name: values for name, values in gradients.items() if ".experts." in name}
        assert len(experts) == 4 * EXPERTS
        assert all(values.any() == (int(name[-1]) in used) for name, values in experts.items())


@pytest.mark.parametrize("latent", ["", "--moe-latent-size 8"], ids=["plain", "latent"])
@pytest.mark.parametrize("recompute", RECOMPUTATIONS.values(), ids=RECOMPUTATIONS)
def test_recomputation_has_no_side_effects(mixture, recompute, latent):
    """To the bit."""
    model = mixture(MIXED_PATTERN, MIXED + latent)
    run = (*ALL_LOSSES, "--train-iters", 2, "--micro-batch-size", 2, "--log-layer-statistics")
    kept, again = model.train(*run), model.train(*run, "--recompute-granularity", *recompute.split())
    assert all(again[0][key] == kept[0][key] for key in ("layers", "grad_norm", *COEFFICIENTS))
    assert [sum(load) for load in logged_loads(again[0]).values()] == [2 * TOKENS] * 4
    assert read_tensors(again[1]) == read_tensors(kept[1])
    assert all((again[2][name] == values).all() for name, values in kept[2].items())


def test_generation_returns_the_routes_that_scoring_takes(braid, mixture):
    model = mixture("EE", GATED + "--moe-n-hash-layers 1")
    sample = ("--max-new-tokens", 5, "--ignore-eos", "--max-batch-size", 3, "--json", "--return-routed-experts")
    answers = braid.json_lines("generate", *model.flags, "--fp32", "--data-path", model.data, *sample)
    model.use([answer["input_ids"] + answer["output_ids"] for answer in answers])
    assert [answer["routed_experts"] for answer in answers] == [run.routes()[:-1] for run in model.expect()]


def test_a_resumed_run_goes_on_bit_for_bit(braid, mixture, tmp_path):
    model = mixture("EE", BIASED + "--moe-n-hash-layers 1")
    run = model.training_flags(*ALL_LOSSES, "--train-iters", 4, "--lr", 0.01, "--bf16")
    braid("train", *run, "--save", tmp_path / "whole")
    braid("train", *run, "--save", tmp_path / "parts", "--exit-interval", 2)
    braid("train", *run, "--save", tmp_path / "parts")
    weights = read_tensors(tmp_path / "parts/hf")
    assert weights == read_tensors(tmp_path / "whole/hf")
    table = "decoder.layers.0.mlp.router.tid2eid"
    assert weights[table].dtype == "I32" and (weights[table].values() == model.tensors[table]).all()


def test_the_thread_count_changes_no_bit(braid, tmp_path):
    """Enough pairs and columns that an expert's work is cut into several pieces."""
    shape = models.flags("E", "--num-experts", 3, "--moe-ffn-hidden-size", 150, "--device", "cpu")
    ids = models.documents([700])
    one, three = (models.gradients(braid, tmp_path, shape, ids, "--threads", n, "--seq-length", 700) for n in (1, 3))
    assert one[0] == three[0] and all((one[1][name] == values).all() for name, values in three[1].items())


def test_hash_layers_count_every_symbol_and_start_cyclic(braid, tmp_path):
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("-E-E", "--moe-n-hash-layers", 3))
    tables = {name: values for name, values in read_values(start).items() if "tid2eid" in name}
    assert list(tables) == ["decoder.layers.1.mlp.router.tid2eid"]
    assert next(iter(tables.values())).tolist() == [[i % 8, (i + 1) % 8] for i in range(models.VOCABULARY)]


@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "local_experts"])
def test_megatrons_other_spellings_load(mixture, stacked):
    model = mixture("E", "")
    lines, _, gradients = model.score()

    def respell(tensors):
        others = {name: values for name, values in tensors.items() if ".experts." not in name}
        for name in (name[:-1] for name in tensors if ".experts." in name and name.endswith("0")):
            parts = [tensors[f"{name}{e}"] for e in range(EXPERTS)]
            spellings = (
                {"experts": np.stack(parts)} if stacked else {f"local_experts.{e}": p for e, p in enumerate(parts)}
            )
            others |= {name.replace(".experts.", f".experts.{word}."): values for word, values in spellings.items()}
        return others

    model.stored = {}
    model.change(respell(model.tensors))
    same_lines, _, respelt = model.score()
    assert same_lines == lines
    assert respelt.keys() == model.tensors.keys()
    assert all((respelt[name] == values).all() for name, values in respell(gradients).items())


def test_plan_counts_parameters_and_flops(braid, tmp_path):
    more = "--moe-n-hash-layers 1 --moe-latent-size 6 --moe-shared-expert-intermediate-size 9 --moe-shared-expert-gate"
    plan = Mixture(braid, tmp_path, "cpu", "EE", BIASED + more).plan
    expert, shared, latent = 3 * 6 * 12, 3 * 16 * 9, 2 * 16 * 6
    rest = WORDS * 16 + 16 + 2 * (16 + EXPERTS * 16 + shared + 16 + latent)
    assert (plan["parameters"], plan["active_parameters"]) == (rest + 2 * EXPERTS * expert, rest + 2 * 2 * expert)
    assert plan["flops_per_step"] == 3 * 32 * 2 * (2 * (2 * expert + shared + latent) + 16 * WORDS)
    last = {"name": "decoder.layers.1.mlp.experts.linear_fc1.weight7", "shape": [24, 6], "dtype": "float32"}
    assert last in plan["tensors"]
