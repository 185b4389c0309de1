"""The small files of a checkpoint: its tokenizer, chat template and limits. No weights are read."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.gateway.conversation import Json

FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
]


@dataclass(frozen=True)
class Checkpoint:
    tokenizer_file: Path
    tokenizer_config: Json
    template: str
    tools_template: str  # a few checkpoints keep a second template for requests with tools
    named_tokens: dict[str, str]  # bos_token, eos_token and the like, which templates refer to
    eos_ids: list[int]
    max_model_len: int | None


def read_checkpoint(model_path: str, template_file: str | None = None) -> Checkpoint:
    folder = _folder(model_path)
    if not (folder / "tokenizer.json").is_file():
        raise BadInput(f"{model_path} has no tokenizer.json. Give --model-path a checkpoint with a fast tokenizer.")
    config = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    model = _json(folder / "config.json")
    if isinstance(model.get("text_config"), dict):
        model |= model["text_config"]
    templates = _templates(folder, config, template_file)
    if not templates.get("default"):
        raise BadInput(f"{model_path} has no chat template. Use an instruction-tuned checkpoint, or --chat-template.")
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    eos = _json(folder / "generation_config.json").get("eos_token_id", model.get("eos_token_id"))
    length = model.get("max_position_embeddings")
    return Checkpoint(
        tokenizer_file=folder / "tokenizer.json",
        tokenizer_config=config,
        template=templates["default"],
        tools_template=templates.get("tool_use", templates["default"]),
        named_tokens={key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)},
        eos_ids=[token for token in (eos if isinstance(eos, list) else [eos]) if isinstance(token, int)],
        max_model_len=length if isinstance(length, int) else None,
    )


def _folder(model_path: str) -> Path:
    folder = user_path(model_path)
    if folder.is_dir():
        return folder
    if model_path.startswith(("/", ".", "~")) or model_path.count("/") > 1:
        raise BadInput(f"--model-path {model_path} is not a folder. Give a checkpoint's folder or a Hugging Face id.")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(model_path, allow_patterns=FILES))
    except Exception as error:  # the hub raises the errors of whichever HTTP client its version uses
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"--model-path {model_path} is not a folder, and cannot be downloaded from Hugging Face: {reason} "
            "Check the name, and HF_TOKEN for a private model."
        ) from error


def _templates(folder: Path, config: Json, template_file: str | None) -> dict[str, str]:
    if template_file:
        return {"default": _text(user_path(template_file))}
    if (folder / "chat_template.jinja").is_file():
        return {"default": _text(folder / "chat_template.jinja")}
    found = config.get("chat_template") or _json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        return {entry.get("name", ""): entry.get("template", "") for entry in found if isinstance(entry, dict)}
    return {"default": found} if isinstance(found, str) else {}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"Cannot read {path}: {error}") from error


def _json(path: Path) -> Json:
    try:
        value = json.loads(_text(path)) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON ({error}). Download the checkpoint again.") from error
    if not isinstance(value, dict):
        raise BadInput(f"{path} must hold a JSON object. Download the checkpoint again.")
    return value
