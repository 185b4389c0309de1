"""Make a task, and a two-layer model that solves it half the time: python tiny_policy.py FOLDER

It writes rows.jsonl, task.json and model/. The model calls the shell with `touch good` or `touch bad`, and then says
"Done." Only the first is rewarded, so a trainer has one thing to learn, and can learn it on a CPU in a few steps.
"""

import asyncio
import json
import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Regex
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from transformers.utils.logging import disable_progress_bar

import uni_agent
from uni_agent.scripted import ScriptedModel, Turn

OPEN, CLOSE = "<|im_start|>", "<|im_end|>"
# ChatML, with calls as the `hermes` tool parser reads them.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
AGENT = {"name": "react", "tools": ["stateful_shell"], "max_steps": 2, "model": {"max_tokens_per_turn": 48}}
TASK_CONFIG = {"name": "command", "sandbox": {"provider": "local"}, "agent": AGENT}


def make_row(number):
    metadata = {"instance_id": f"touch-{number}", "verify": "test -f good", "solution": "touch good"}
    task = {"name": "command", "metadata": metadata}
    prompt = [{"role": "user", "content": "Make the file."}]
    return {"data_source": "touch", "prompt": prompt, "extra_info": {"tools_kwargs": {"task": task}}}


async def solved_episode():
    """The text of a solved episode as the model will see it, from a real rollout with scripted replies."""
    with ScriptedModel(lambda request: Turn(content="Done.") if request.turn else Turn(shell="touch good")) as model:
        async with uni_agent.Service(TASK_CONFIG, base_url=model.base_url, model="scripted", log_dir="") as service:
            rollout = await service.rollout(make_row(0))
    if rollout.outcome != "resolved":
        sys.exit(f"The scripted rollout failed: {rollout.record['error']}")
    call = rollout.messages[-3]["tool_calls"][0]["function"]
    call["arguments"] = json.loads(call["arguments"])
    return make_tokenizer([]).apply_chat_template(rollout.messages, tools=rollout.tools, tokenize=False)


def make_tokenizer(texts):
    """Text is split only at line ends, tags and words, so that a call takes few tokens and sampling is quick."""
    core = ByteLevelBPETokenizer()
    pieces = Split(Regex(r"\n| [a-z]+|[<>]"), "isolated")
    core.pre_tokenizer = Sequence([pieces, ByteLevel(add_prefix_space=False, use_regex=False)])
    core.train_from_iterator(texts, vocab_size=2000, min_frequency=1, special_tokens=[OPEN, CLOSE], show_progress=False)
    core.add_tokens(["<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=CLOSE, pad_token=CLOSE, chat_template=TEMPLATE)


def teach(tokenizer, episodes):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 2048}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "tie_word_embeddings": True}
    shape["initializer_range"] = 0.3  # with small weights, a few steps of a trainer would undo what is taught here
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape))
    ids = tokenizer(episodes, return_tensors="pt").input_ids
    labels = ids.clone()
    labels[:, : len(tokenizer.encode(episodes[0].partition(f"{OPEN}assistant")[0]))] = -100
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=200)
    for _ in range(schedule.total_steps):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def make(folder):
    torch.set_num_threads(1)  # more only slow a model of this size down
    disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "task.json").write_text(json.dumps(TASK_CONFIG))
    (folder / "rows.jsonl").write_text("".join(json.dumps(make_row(number)) + "\n" for number in range(4)))
    good = asyncio.run(solved_episode())
    episodes = [good, good.replace("touch good", "touch bad")]
    tokenizer = make_tokenizer(episodes)
    tokenizer.save_pretrained(folder / "model")
    teach(tokenizer, episodes).save_pretrained(folder / "model")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
