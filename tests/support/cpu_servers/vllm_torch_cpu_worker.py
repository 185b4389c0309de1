"""The C++ kernels that vLLM's CPU runner needs for a dense decoder, written in torch. No speculative decoding."""

import torch
from scripted_tokens import scripted_reply
from vllm import _cpu_ops as ops
from vllm.model_executor.layers import utils as layers
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401

torch.ops._C.init_cpu_memory_env = lambda nodes: None
layers.check_cpu_sgl_kernel = lambda *_: False


def op(function):
    setattr(ops, function.__name__, function)


_scripts = {}  # by request slot: the prompt's length, and the scripted reply or None


def spans(mapping, starts):
    starts = starts.tolist()
    return [(row, state, starts[row], starts[row + 1]) for row, state in enumerate(mapping.tolist())]


@op
def gather_block_table_cpu(table, out, mapping, num_blocks, rows):
    for row, state in enumerate(mapping.tolist()):
        out[row, : num_blocks[state]] = table[state, : num_blocks[state]]


@op
def compute_slot_mapping_cpu(table, slots, mapping, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, state, a, b in spans(mapping, starts):
        slots[a:b] = table[state, positions[a:b] // size] * size + positions[a:b] % size


@op
def prepare_prefill_inputs_cpu(ids, following, mapping, starts, tokens, prefill, computed):
    for _, state, a, b in spans(mapping, starts):
        if (done := int(computed[state])) < prefill[state]:
            ids[a:b] = tokens[state, done : done + b - a]
            last_chunk = done + b - a >= prefill[state]
            reply = scripted_reply(tokens[state, : prefill[state]].tolist()) if last_chunk else None
            _scripts[state] = int(prefill[state]), reply


@op
def prepare_pos_seq_lens_cpu(mapping, starts, computed, positions, lengths):
    lengths.zero_()
    for row, state, a, b in spans(mapping, starts):
        done = int(computed[state])
        positions[a:b], lengths[row] = torch.arange(done, done + b - a), done + b - a


@op
def combine_sampled_and_draft_tokens_cpu(ids, mapping, last, starts, lengths, prefill, *_):
    for row, state, _, b in spans(mapping, starts):
        if lengths[row] > prefill[state]:
            ids[b - 1] = int(last[state])
    return starts[1 : len(mapping) + 1].long() - 1


@op
def post_update_cpu(mapping, computed, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for row, state, a, b in spans(mapping, starts):
        if state >= 0:
            for token in sampled[row, : num_sampled[row]].tolist():
                last[state] = tokens[state, int(total[state])] = token
                total[state] += 1
                if counts is not None:
                    counts[state, token] += 1
            computed[state] += b - a - int(rejected[row])


@op
def gumbel_sample_cpu(logits, mapping, temperature, seeds, positions, divide, *_):
    chosen = []
    for row, state in enumerate(mapping.tolist()):
        prompt_length, reply = _scripts.get(state, (0, None))
        if reply:
            at = int(positions[row]) + 1 - prompt_length
            chosen.append(torch.tensor(reply[min(at, len(reply) - 1)]))
            continue
        scores = logits[row].float()
        if scale := float(temperature[state]):
            random = torch.Generator().manual_seed(hash((int(seeds[state]), int(positions[row]))) % 2**63)
            scores = scores / (scale if divide else 1) - torch.empty_like(scores).exponential_(generator=random).log()
        chosen.append(scores.argmax())
    return torch.stack(chosen)


@op
def apply_logit_bias_cpu(
    logits, mapping, positions, num_allowed, allowed, num_bias, ids, bias, least, num_stop, _, stop, __
):
    for row, state in enumerate(mapping.tolist()):
        assert not num_allowed[state], "allowed_token_ids is not written"
        logits[row, ids[state, : num_bias[state]].long()] += bias[state, : num_bias[state]]
        if positions[row] + 1 < least[state]:
            logits[row, stop[state, : num_stop[state]].long()] = -torch.inf


@op
def cpu_attn_get_scheduler_metadata(**_):
    return None


@op
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    used = (slots >= 0).nonzero()[:, 0]
    block, at = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    keys[block, :, at], values[block, :, at] = key[used], value[used]


@op
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()[: len(starts) - 1]):
        a, b = starts[row : row + 2]
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        k, v = (each.transpose(0, 1)[:, blocks].flatten(1, 2)[None, :, :length] for each in (key_cache, value_cache))
        mask = torch.ones(b - a, length, dtype=torch.bool).tril(length - b + a) if 1 < b - a < length else None
        seen = torch.nn.functional.scaled_dot_product_attention(
            query[None, a:b].transpose(1, 2), k, v, mask, is_causal=b - a == length, scale=scale, enable_gqa=True
        )
        output[a:b] = seen[0].transpose(0, 1).reshape(output[a:b].shape)
