"""Runs in vLLM's environment: reads each case of a JSON file with vLLM's own parser, and prints the calls."""

import json
import sys

from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser.harmony import HarmonyParser
from vllm.tool_parsers import ToolParserManager


def functions(name, tokenizer, request, text):
    parser = ToolParserManager.get_tool_parser(name)
    if name != "openai":
        return [call.function for call in parser(tokenizer, request.tools).extract_tool_calls(text, request).tool_calls]
    harmony = type("Harmony", (HarmonyParser,), {"tool_parser_cls": parser})(tokenizer, request.tools)
    ids = get_encoding().encode(text + "<|call|>", allowed_special="all")
    return harmony.parse(text, request, True, ids)[2] or []


def read(cases, tools):
    request = ChatCompletionRequest(model="m", messages=[], tools=tools, tool_choice="auto")
    for name, (folder, texts) in cases.items():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        yield name, [[[each.name, each.arguments] for each in functions(name, tokenizer, request, t)] for t in texts]


if __name__ == "__main__":
    with open(sys.argv[1]) as given, open(sys.argv[2], "w") as found:
        json.dump(dict(read(**json.load(given))), found)
