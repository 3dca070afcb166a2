"""What a completion depends on, and where it stops."""

import pytest
from files import DATA, write_documents
from models import assert_decoding_matches_scoring, documents, flags

LLAMA = ("--model", DATA / "models/llama")
SAMPLING = ("--json", "--ignore-eos", "--temperature", 0.9, "--top-p", 0.95, "--threads", 1)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(
            flags("M*EG-K+E/*E", "--mamba-head-dim", 24, hidden=72), id="recurrent states, keys, latents and experts"
        ),
        pytest.param(("--model", DATA / "models/deepseek_v4"), id="compressed attention and hyper-connections"),
    ],
)
def test_a_completion_has_the_same_bits_whatever_shares_its_batch(braid, tmp_path, model):
    prompts = [[token % 100 for token in ids] for ids in documents([70, 1, 13, 130, 5, 64, 9])]

    def sample(chosen, *more):
        data = write_documents(tmp_path / "prompts.jsonl", chosen)
        run = ("--data-path", data, "--num-samples", 3, "--max-new-tokens", 12, "--return-routed-experts")
        stops = ("--stop-token-ids", *range(0, 100, 8))  # so that slots are freed at different times
        return braid.json_lines("generate", *model, "--device", "cpu", *SAMPLING, *run, *stops, *more)

    alone = sample(prompts, "--max-batch-size", 1)  # each sample has a prefill of its own
    assert len({len(answer["output_ids"]) for answer in alone}) > 2
    assert len({tuple(answer["output_ids"]) for answer in alone[:3]}) == 3
    assert sample(prompts, "--max-batch-size", 64, "--threads", 2) == alone
    assert sample(prompts, "--max-batch-size", 2) == alone  # a group is larger than the batch
    assert sample([prompts[4], prompts[0]], "--max-batch-size", 5) == alone[12:15] + alone[:3]


def test_samples_that_share_a_prefill_score_as_they_were_sampled(braid, tmp_path, device):
    model = (*flags("M*EG-K+"), "--device", device, "--fp32")
    prompts, sampling = documents([9, 80]), (*SAMPLING, "--num-samples", 5)
    assert len(assert_decoding_matches_scoring(braid, tmp_path, model, prompts, 8, *sampling, tolerance=1e-4)) == 10


def test_a_stop_string_ends_the_text_and_is_left_out_of_it(braid):
    run = ("generate", *LLAMA, "--prompt", "Once", "--max-new-tokens", 300, "--ignore-eos", "--top-k", 20)
    [free] = braid.json_lines(*run, "--json")
    text = free["text"]
    start = next(i for i in range(40, len(text)) if text[i : i + 3].isascii() and text[i : i + 3].isprintable())
    stop, decoy = text[start : start + 3], text[5:7] + "\U0001f600"
    expected = text[: text.index(stop)]

    stops = ("--stop=" + stop, decoy)
    [stopped] = braid.json_lines(*run, *stops, "--json")
    assert (stopped["text"], stopped["finish_reason"], free["finish_reason"]) == (expected, "stop", "length")
    assert stopped["output_ids"] == free["output_ids"][: len(stopped["output_ids"])]
    assert bytes(stopped["output_ids"]).endswith(stop.encode())
    assert braid(*run, *stops).stdout.splitlines() == (expected + "\n").splitlines()


@pytest.mark.parametrize(
    ("more", "words"),
    [(("--stop", ""), "empty string"), (("--stop-token-ids", "256"), "0 to 255"), (("--stop-token-ids", "x"), "'x'")],
)
def test_bad_stops_are_refused(braid, more, words):
    assert words in braid.refused("generate", *LLAMA, "--prompt", "a", *more)
