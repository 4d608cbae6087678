"""From a user's text to tokens, and what a resumed run must find unchanged."""

import hashlib
import json
import os
import tracemalloc

import pytest
import tokenizers
import torch

from quantizer import QuantizeError
from quantizer.calibration.tokens import CONTEXT, calibration_sample
from quantizer.checkpoint import Folder
from quantizer.layerwise import Tokenizer, text_chunks
from tests.support.checkpoints import cli, decoder, edit_json, refused, succeeds, write
from tests.support.models import with_tokenizer

WORDS = "".join(f'Line {n} says "é",\u2028and <|end|>\r ends.\n' for n in range(40))
TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
  {% if 'tool_calls' in m %}CALL{% endif %}
{{ m.role }}: {{ m.content }}{{ eos_token }}
{% endfor %}"""
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f'"é" {n}\n?'},
            {"role": "assistant", "content": "Yes.", "tool_calls": None},
        ]
    }
    | ({"tools": [{"name": "é"}]} if n % 2 else {})
    for n in range(40)
]


@pytest.fixture
def source(tmp_path):
    folder = with_tokenizer(write(tmp_path / "source", *decoder(layers=1, vocabulary=260)))
    tokenizer = library(folder)
    tokenizer.add_special_tokens(["<|begin|>", "<|end|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("b $A", special_tokens=[("b", 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def sample(folder, path, data=None):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    found = calibration_sample(Folder(folder), path)
    return found.sequences[: found.natural]


def chunks(ids):
    cut = torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    cut[:, 0] = 256
    return cut


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_that_fits_is_tokenized_whole(source, tmp_path, encoding):
    text, theirs = WORDS * 30, library(source)
    theirs.encode_special_tokens = True
    found = sample(source, tmp_path / "text", text.replace("\n", "\r\n").encode(encoding))
    assert torch.equal(found, chunks(theirs.encode(text[:-1]).ids))


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_text_records_give_their_text(source, tmp_path, name):
    texts = [WORDS, "", WORDS.upper()]
    data = "\ufeff\n" + jsonl({"id": 1, "text": text, "messages": None} for text in texts).replace("\n", "\r\n\n")
    expected = chunks(library(source).encode(f"{texts[0]}\n\n{texts[2]}").ids)
    assert torch.equal(sample(source, tmp_path / name, data), expected)
    assert torch.equal(text_chunks(Folder(source), tmp_path / name, CONTEXT, None), expected)


@pytest.mark.parametrize("place", ["file", "settings", "list", "processor"])
def test_chats_get_the_tokens_that_transformers_gives_them(source, tmp_path, place):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(source)
    ids = [
        token
        for chat in CHATS
        for token in theirs.apply_chat_template(chat["messages"], chat.get("tools"), chat_template=TEMPLATE).input_ids
    ]
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    settings = {"settings": TEMPLATE, "list": named, "file": "overridden"}.get(place)
    edit_json(source / "tokenizer_config.json", lambda config: config.update(chat_template=settings))
    if place == "file":
        (source / "chat_template.jinja").write_text(TEMPLATE)
    if place == "processor":
        (source / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert 257 in ids and torch.equal(sample(source, tmp_path / "chats.jsonl", jsonl(CHATS)), chunks(ids))


def test_a_template_sees_a_fixed_date(source):
    (source / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}")
    assert Tokenizer(Folder(source)).template.render(CHATS[0]["messages"], None) == "01 Jan 2025"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "has no chat template"),
        ("{% if", "is unusable"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: .*roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_explained(source, tmp_path, template, words):
    if template:
        (source / "chat_template.jinja").write_text(template)
    with pytest.raises(QuantizeError, match=words):
        sample(source, tmp_path / "chats.jsonl", jsonl(CHATS))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b"a\n" + "text".encode("utf-16-le"), r"NUL characters \(line 2\)"),
        ("a.txt", "text".encode("utf-32"), "NUL characters"),
        ("a.txt", "a\né".encode("latin-1"), r"not UTF-8 text \(line 2\)"),
        ("a.txt", "text".encode("utf-16")[:-1], "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: no JSON record"),
        ("a.jsonl", b'{"instruction": "a"}', r"line 1: .*\(instruction\)"),
        ("a.jsonl", b'{"text": 1}', "no string as `text`"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogates"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "`role` and `content`"),
        ("a.jsonl", b'{"a":' * 5000, "line 1"),
        ("a.json", b'[\n{"text": "a"}\n]', "jq -c"),
        ("a.jsonl", b"", "needs at least"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_text_is_explained(source, tmp_path, name, data, words):
    with pytest.raises(QuantizeError, match=words):
        sample(source, tmp_path / name, data)
    with pytest.raises(QuantizeError, match=words):
        text_chunks(Folder(source), tmp_path / name, 4, None)


def test_a_pipe_is_read(source, tmp_path):
    read, written = os.pipe()
    os.write(written, WORDS.encode()), os.close(written)
    assert torch.equal(sample(source, f"/dev/fd/{read}"), sample(source, tmp_path / "text", WORDS))
    os.close(read)


def test_the_text_of_the_benchmark_is_refused_however_long(source, tmp_path, monkeypatch):
    text = WORDS * 1000
    monkeypatch.setattr("quantizer.calibration.tokens.WIKITEXT_SHA256", hashlib.sha256(text.encode()).hexdigest())
    with pytest.raises(QuantizeError, match="calibrate on another"):
        sample(source, tmp_path / "text", text.replace("\n", "\r\n"))


def test_memory_follows_the_tokens_used(source, tmp_path, monkeypatch):
    (path := tmp_path / "long").write_text("".join((letter * 999 + "\n") * 5000 for letter in "abcd"))
    a, lengths, ids = library(source).token_to_id("a"), [], Tokenizer.ids
    monkeypatch.setattr(Tokenizer, "ids", lambda self, text, *how: lengths.append(len(text)) or ids(self, text, *how))
    tracemalloc.start()
    found, leading = sample(source, path), text_chunks(Folder(source), path, CONTEXT, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # tracemalloc does not see the tokenizer's memory, which follows the length of what it is given.
    assert peak < path.stat().st_size * 0.6 and max(lengths) <= 1 << 16
    shares = (found.median(1).values - a).bincount()
    assert len(found) == 128 and len(shares) == 4 and (shares - 32).abs().max() <= 1
    assert torch.equal(leading, chunks(library(source).encode(path.read_text()[:1600]).ids))


def swap_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]


def test_a_resumed_run_refuses_whatever_would_change_its_bytes(source, tmp_path, out, monkeypatch):
    (chats := tmp_path / "chats.jsonl").write_text(jsonl(CHATS[:20]))
    (family := tmp_path / "family.toml").write_text('extends = "llama"')
    (template := source / "chat_template.jinja").write_text(TEMPLATE)
    flags = "--model", source, "--scheme", "rfa", "--calibrate-text", chats, "--family", family, "--output", out

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("quantizer.calibration.stage.Stage.fit", interrupt)
        assert cli(*flags).exit_code == 130
    for path, change, words in [
        (source / "tokenizer.json", lambda path: edit_json(path, swap_tokens), "tokenizer of the source changed"),
        (template, lambda path: path.write_text(TEMPLATE + "."), "tokenizer of the source changed"),
        (chats, lambda path: path.write_text(jsonl(CHATS[1:21])), "calibration text"),
        (family, lambda path: path.write_text('extends = "llama"\nnorm_offset = 1'), "family's description changed"),
    ]:
        before = path.read_bytes()
        change(path)
        assert words in refused(*flags)
        path.write_bytes(before)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 77)
        assert "OMP_NUM_THREADS changed" in refused(*flags, "--device", "cpu")
    succeeds(*flags, "--save-statistics", tmp_path / "resumed")
    succeeds(*flags, "--save-statistics", tmp_path / "unbroken", "--overwrite")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()
