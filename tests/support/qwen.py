"""Checkpoint folders, without weights, that hold Qwen's real vocabulary and chat templates."""

import base64
import functools
import json
import os
import shutil

from tests.support.parts import cached, fetch, reference_env

# Each template, and the parser of the calls that it teaches.
PARSERS = {"qwen3_coder": "qwen3_coder", "qwen3_6": "qwen3_coder", "qwen3": "hermes"}
IM_START, IM_END, TOOL_CALL = 151644, 151645, 151657
MAX_MODEL_LEN = 262144
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SPECIAL = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
_ADDED = [
    *("<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
    *("<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>", "<think>", "</think>"),
]
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def _packages():
    python = reference_env("trl==1.20.0", "dashscope==2.0.2", no_deps=True)
    return next(python.parents[1].glob("lib/python*/site-packages"))


def template_file(name):
    """Any chat template that trl ships, such as "qwen3" or "llama3_1"."""
    return _packages() / f"trl/chat_templates/{name}.jinja"


def byte_letters():
    """The letter with which a byte-level tokenizer spells each byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: chr(byte) for byte in visible}
    return letters | {byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(visible)))}


def _build_tokenizer(folder):
    """Written as plain JSON in the format of published checkpoints, which tokenizers 1.x reads but does not save."""
    lines = (_packages() / "dashscope/resources/qwen.tiktoken").read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    letters = byte_letters()
    spelled = {token: token.decode("latin-1").translate(letters) for token in ranks}
    merges = sorted(
        (rank, ranks[token[:at]], ranks[token[at:]], spelled[token[:at]], spelled[token[at:]])
        for token, rank in ranks.items()
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    )
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": token in _SPECIAL, **flags}
        for number, token in enumerate(_SPECIAL + _ADDED, len(ranks))
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _SPLIT}, "behavior": "Isolated", "invert": False}
    vocab = {spelled[token]: rank for token, rank in ranks.items()}
    made = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": [" ".join(merge[3:]) for merge in merges]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(made))
    assert [load_tokenizer(folder).token_to_id(each) for each in ("<|im_end|>", "<tool_call>")] == [IM_END, TOOL_CALL]


def checkpoint(template="qwen3_coder"):
    """The folder to give as --model-path. `template` is a key of PARSERS."""

    def build(folder):
        os.link(cached("qwen-tokenizer-2", _build_tokenizer) / "tokenizer.json", folder / "tokenizer.json")
        shutil.copy(template_file(template), folder / "chat_template.jinja")
        files = {
            "tokenizer_config": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": "<|im_end|>",
                "pad_token": "<|endoftext|>",
            },
            "generation_config": {"eos_token_id": [IM_END, 151643]},
            "config": {
                "model_type": "qwen3",
                "architectures": ["Qwen3ForCausalLM"],
                "max_position_embeddings": MAX_MODEL_LEN,
            },
        }
        for name, value in files.items():
            (folder / f"{name}.json").write_text(json.dumps(value))

    return cached(f"checkpoint-{template}-2", build)


@functools.cache
def load_tokenizer(folder=None):
    """The folder's tokenizer, or Qwen's, ready to encode under tokenizers 0.2x and 1.x."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder or checkpoint()}/tokenizer.json")
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def spell(tokenizer, piece):
    """Ids for `piece`, a part of a token as `id_to_token` spells it: each time the longest token that fits."""
    while piece:
        end = next(end for end in range(len(piece), 0, -1) if tokenizer.token_to_id(piece[:end]) is not None)
        yield tokenizer.token_to_id(piece[:end])
        piece = piece[end:]


def smol():
    """A folder with SmolLM2-135M-Instruct, weights included."""
    import sys

    script = (
        "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], "
        "allow_patterns=['*.json', '*.safetensors'], ignore_patterns=['*/*'])"
    )
    return cached("smollm2-135m", lambda folder: fetch(sys.executable, "-c", script, SMOL, folder))


def call_text(template, name, /, **arguments):
    """A tool call as a model of this template writes it."""
    if PARSERS[template] == "hermes":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else json.dumps(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def think_text(template, thought):
    """Reasoning as a model of this template writes it. Qwen3.6's prompt has opened it; Qwen3-Coder has none."""
    return {"qwen3_coder": "", "qwen3_6": f"{thought}\n</think>\n\n"}.get(template, f"<think>\n{thought}\n</think>\n\n")
