"""Usage: python tokens.py CHECKPOINT...

Prints, as JSON, what the gateway makes of a seeded set of texts and ids with this Python's version of tokenizers.
"""

import json
import random
import sys

from uni_agent.gateway.checkpoint import read_checkpoint
from uni_agent.gateway.vocabulary import Vocabulary

PIECES = [
    *("<|im_start|>", "<|im_end|>", "<tool_call>", "</think>", "<s>", "</s>", "<late>", "<|im_", "<", "|>"),
    *(" ", "    ", "\n", "\r\n", "\t", "\u00a0", "\u2028", "\x00", "\x1b[0m", "\x85", "\ufeff", "\ufffd", "▁", "Ġ"),
    *("the", "The", "DON'T", "it's", "def f(x):", "12345", "3.14", "__init__", "=" * 70, "é", "e\u0301", "\u017f"),
    *("中文", "한글", "\u1112\u1161", "عربي", "हिन्दी", "🧬", "👩‍💻", "𠜎", "½", "İ", "٣"),
]


def sample(folder):
    vocabulary, choose = Vocabulary(read_checkpoint(folder)), random.Random(0)
    texts = ["".join(choose.choices(PIECES, k=choose.randrange(12))) for _ in range(1000)]
    texts.append("".join(texts) * 5)  # tokenizers 1.x splits a long text among threads
    encoded = [vocabulary.encode(text) for text in texts]
    unknown = 10**6  # a model's output layer is often larger than its vocabulary
    cut = [[*ids[choose.randrange(3) : -1], unknown, choose.randrange(256)] for ids in encoded]
    return {
        "control": vocabulary.control,
        "encoded": encoded,
        "shielded": [vocabulary.encode(vocabulary.shield(text, markup=True)) for text in texts],
        "decoded": [vocabulary.decode(ids) for ids in encoded + cut],
    }


if __name__ == "__main__":
    json.dump([sample(folder) for folder in sys.argv[1:]], sys.stdout)
