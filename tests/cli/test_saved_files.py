"""Files as people save them give the clean file's result. Broken ones, and those past a limit, get a clear message."""

import gzip
import json
import shutil

import pytest
from files import DATA, Stored, read_json, read_tensors, write_documents, write_lines, write_tensors

MODEL = DATA / "checkpoint_v1/run/iter_0000002"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 17880\n"
RECORDS = [{"text": "A café, 中文 🙂"}, {"prompt": "Q", "completion": "a"}, {"input_ids": [5, 6], "loss_mask": [0, 1]}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXT = "The old café.\n\nIt’s open.\n"

# Each keeps every character.
ENCODINGS = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell's UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
}
# These change only the layout of JSON or YAML.
FORMS = ENCODINGS | {
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "spaces at line ends": lambda text: text.replace("\n", "  \n").encode(),
}


def each(table):
    return pytest.mark.parametrize("form", table.values(), ids=table)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "mes données (1)"
    path.mkdir()
    return path


def put(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def score(braid, data, model=MODEL, **settings):
    return braid("score", "--model", model, "--data-path", data, "--device", "cpu", "--threads", 1, **settings)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return put(tmp_path_factory.mktemp("clean") / "data.jsonl", LINES)


@pytest.fixture(scope="module")
def expected(braid, records):
    lines = score(braid, records).stdout
    assert lines.count("logprobs") == len(RECORDS)
    return lines


@each(
    FORMS
    | {
        "extra keys": lambda text: text.replace("}\n", ', "id": 7, "source": {"a": null}}\n').encode(),
        "escapes": lambda text: "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
        "whole numbers with a point": lambda text: text.replace("[5, 6]", "[5.0, 6.0]").encode(),
        "one array": lambda text: json.dumps(RECORDS, indent=2).encode(),
    }
)
def test_json_lines(braid, folder, expected, form):
    assert score(braid, put(folder / "Données 1.JSONL", form(LINES))).stdout == expected


@each(ENCODINGS)
def test_text_files(braid, folder, form):
    as_ids = write_documents(folder / "ids.jsonl", [TEXT.encode()])
    assert score(braid, put(folder / "à lire.TXT", form(TEXT))).stdout == score(braid, as_ids).stdout


@each(FORMS | {"1e-4": lambda text: text.replace("0.0001", "1e-4").encode()})
def test_run_files(braid, folder, form):
    data, metrics = put(folder / "à lire.txt", TEXT * 9), folder / "é.jsonl"
    run = f"# café\nmodel: {MODEL}\ndata-path: {data}\nmetrics-file: {metrics}\nlr: 0.0001\nlr-warmup-iters: 0\n"
    run += "lr-decay-style: constant\nseq-length: 8\nglobal-batch-size: 2\ntrain-iters: 1\neval-iters: 0\n"
    braid("train", "--threads", 1, "--device", "cpu", put(folder / "Run 1.YAML", form(run)))
    step = read_json(metrics)
    assert (step["learning_rate"], step["tokens_seen"]) == (1e-4, 16)


@each(FORMS)
def test_all_of_a_models_text_files(braid, folder, records, expected, form):
    model = shutil.copytree(MODEL.parent, folder / "run")
    for path in [*model.glob("*/*.json"), *model.glob("*.txt")]:
        put(path, form(path.read_text("utf-8")))
    assert score(braid, records, model).stdout == expected


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "qwen3_5_moe"])
def test_a_config_with_points_extra_keys_and_capitals(braid, folder, records, family):
    clean = DATA / "models" / family / "config.json"
    config = {"note": [None]} | json.loads(clean.read_text(), parse_int=float)
    saved = put(folder / "CONFIG.JSON", json.dumps(config, sort_keys=True))
    assert score(braid, records, saved).stdout == score(braid, records, clean).stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": "cut sho', "this is not valid JSON"),
        ('{"text": "a",}', "this is not valid JSON"),
        ('{"text": "café"}'.encode("cp1252"), "the byte 0xE9 is not UTF-8"),
        ('{"text": null}', 'this record has no "text"'),
        ('{"input_ids": ["5"]}', 'input_ids[0] is the text "5", not a number'),
        ('{"input_ids": [1, 256]}', "input_ids[1] is 256, but the vocabulary has the 256 ids"),
        ('{"input_ids": [-1]}', "input_ids[0] is -1"),
        ('{"input_ids": [4294967297]}', "input_ids[0] is 4294967297"),
        ('{"input_ids": [1, 2], "loss_mask": [1]}', '"loss_mask" has 1 entries, but "input_ids" has 2'),
        ('{"input_ids": [1], "loss_mask": [NaN]}', "loss_mask[0] is NaN"),
        ('{"text": "a", "b": ' + "[" * 64 + "]" * 64 + "}", "this JSON is nested deeper than the limit of 64"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_broken_record(braid, folder, line, words):
    path = put(folder / "data.jsonl", LINES.encode() + b"\r\n" + (line.encode() if isinstance(line, str) else line))
    assert f"{path}:5: {words}" in score(braid, path, status=2).stderr


def test_an_expert_out_of_range(braid, folder):
    config = DATA / "models/qwen3_moe/config.json"
    layers, k = read_json(config)["num_hidden_layers"], read_json(config)["num_experts_per_tok"]
    choice = [*range(k - 1), 1000]
    path = write_lines(folder / "data.jsonl", [{"input_ids": [1, 2], "routed_experts": [[choice] * layers]}])
    message = score(braid, path, config, status=2).stderr
    assert f"{path}:1: routed_experts[0]" in message


def test_a_routing_table_with_an_expert_out_of_range(braid, folder, records):
    model = shutil.copytree(DATA / "models/deepseek_v4", folder / "model")
    tensors = read_tensors(model)
    name = next(name for name in tensors if name.endswith("tid2eid"))
    table = tensors[name].values().copy()
    table.flat[-1] = 1000
    write_tensors(model / "model.safetensors", tensors | {name: Stored(*tensors[name][:2], table.tobytes())})
    message = score(braid, records, model, status=2).stderr
    assert name in message and "1000" in message


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "data.txt", "data.bin"])
def test_a_git_lfs_pointer(braid, folder, name):
    model = shutil.copytree(MODEL, folder / "model")
    shutil.copy(DATA / "megatron/data/small_text_document.idx", model / "data.idx")
    put(model / "data.txt", TEXT)
    path = put(model / name, POINTER)
    data = path if name.startswith("data") else model / "data.txt"
    assert f"{path}: this is a Git LFS pointer" in score(braid, data, model, status=2).stderr


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        ("2.safetensors", "lists the shard 2.safetensors, which is missing"),
        ("../outside.safetensors", "must be a file in the same directory"),
        (str(MODEL / "model.safetensors"), "must be a file in the same directory"),
        ("..", "is not a regular file"),
    ],
    ids=["missing", "above", "absolute", "the parent"],
)
def test_a_shard_that_is_not_in_the_directory(braid, folder, records, shard, words):
    model = shutil.copytree(MODEL, folder / "model")
    put(model / "model.safetensors.index.json", json.dumps({"weight_map": dict.fromkeys(read_tensors(model), shard)}))
    (model / "model.safetensors").rename(folder / "outside.safetensors")
    assert words in score(braid, records, model, status=2).stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\n# café\n".encode("cp1252"), "run.yaml:2: this is not a YAML text"),
        ("seed: " + "[" * 1000000, "run.yaml:1: this is nested deeper than the limit of 16"),
        ("- " * 1000000, "run.yaml:1: this is nested deeper than the limit of 16"),
        ("".join(f"- &a{i} 1\n" for i in range(200000)), "run.yaml:257: the limit is 256 anchors"),
        ("#" * (5 << 20), "run.yaml is larger than 4 MiB"),
        (gzip.compress(b"#" * (5 << 20), 1), "run.yaml is larger than 4 MiB"),
    ],
    ids=["Windows-1252", "brackets", "dashes", "anchors", "size", "size once unpacked"],
)
def test_a_run_file_that_is_refused(braid, folder, text, words):
    assert words in braid.refused("plan", put(folder / "run.yaml", text), timeout=20)


@pytest.mark.parametrize(
    ("name", "words"), [("config.json", "larger than 256 MiB"), ("data.jsonl", "limit of 512 MiB")]
)
def test_a_terabyte_is_refused_without_reading_it(braid, folder, name, words):
    model = shutil.copytree(MODEL, folder / "model")
    data = put(model / "data.jsonl", LINES)
    with (model / name).open("ab") as file:
        file.truncate(1 << 40)  # a hole, which takes no room
    message = score(braid, data, model, status=2, timeout=60).stderr
    (model / name).unlink()
    assert name in message and words in message
