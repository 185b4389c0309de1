"""The processor time in which verl mode builds a trajectory's position ids, for a checkpoint with a vision processor.

The processor is the real Qwen3VLProcessor, which Qwen3.6 uses, with Qwen's vocabulary. It has no image or video
processor behind it, since those need torchvision and text never reaches them.
"""

import json
import time
import types
from unittest import mock

import torch
from transformers import AutoTokenizer, Qwen3VLConfig, Qwen3VLProcessor
from transformers.models.qwen3_vl import Qwen3VLModel

from tests.support import qwen
from uni_agent.framework.transfer import TextWorker

VerlWorker = TextWorker.__base__


def make_processor():
    """As verl's `hf_processor` sets it up."""
    with mock.patch.object(Qwen3VLProcessor, "check_argument_for_proper_class"):
        processor = Qwen3VLProcessor(None, AutoTokenizer.from_pretrained(qwen.checkpoint("qwen3_6")), None)
    processor.config = Qwen3VLConfig()
    processor.get_rope_index = types.MethodType(Qwen3VLModel.get_rope_index, processor)
    return processor


def trajectory(processor, turns):
    turn = (
        "<|im_start|>user\n" + "    result = compute(value, index + offset)  # keep the order\n" * 64 + "<|im_end|>\n"
    )
    return torch.tensor(processor.tokenizer.encode(turn) * turns)


def fields(worker_class, processor, ids):
    """The multimodal inputs and the position ids, by the two calls that verl makes before it writes a trajectory."""
    worker = object.__new__(worker_class)
    worker.processor, worker.tokenizer = processor, processor.tokenizer
    inputs = worker._compute_multi_modal_inputs(
        types.SimpleNamespace(multi_modal_data=None, mm_processor_kwargs={}), ids
    )
    return inputs, worker._compute_position_ids(ids[None], torch.ones_like(ids)[None], inputs)


if __name__ == "__main__":
    made = make_processor()
    long = trajectory(made, 136)
    figures = {"tokens": len(long)}
    for name, each in {"verl_seconds": VerlWorker, "our_seconds": TextWorker}.items():
        before = time.process_time()
        fields(each, made, long)
        figures[name] = round(time.process_time() - before, 3)
    print(json.dumps(figures))
