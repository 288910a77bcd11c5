"""An SGLang plug-in under which NGRAM, STANDALONE and EAGLE run on a CPU.

The workers, the scheduler and the sampling stages stay SGLang's. Its kernels for trees and slots
are written in plain torch here, and `torch_native` learns to attend to drafts.
"""

import importlib
import sys
from types import SimpleNamespace

import torch


def speculate_on_a_cpu():
    from smg_grpc_servicer.sglang.cpu_platform import PlainCpuPlatform

    PlainCpuPlatform.supports_speculative_algorithm = lambda platform, algorithm: True
    # It cannot be imported without the compiled kernels.
    sys.modules["sglang.kernels.ops.speculative.reconstruct_tree"] = SimpleNamespace(**KERNELS)
    homes = ["mem_cache.allocation", "managers.overlap_utils"]
    homes += [
        f"speculative.{name}"
        for name in ("eagle_utils", "eagle_worker_common", "ngram_worker", "spec_utils")
    ]
    homes = [f"srt.{name}" for name in homes] + ["kernels.ops.speculative.cache_locs"]
    for home in (importlib.import_module(f"sglang.{name}") for name in homes):
        for name, kernel in KERNELS.items():
            if hasattr(home, name):
                setattr(home, name, kernel)
    importlib.import_module("sglang.srt.mem_cache.memory_pool").copy_all_layer_kv_cache_func = (
        lambda *warm_up_of_a_kernel_that_nothing_here_uses: None
    )
    hooks = importlib.import_module("sglang.srt.arg_groups.speculative_hook")
    hooks._disable_overlap_schedule_for_cpu = lambda server_args: None
    _attend_to_drafts()


def assign_req_to_token_pool_func(rows, table, starts, ends, slots, batch_size):
    for row, start, part in zip(rows, starts, slots.split((ends - starts).tolist()), strict=True):
        table[row, start : start + len(part)] = part


def _slots(rows, table, starts, ends):
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    return torch.cat([table[row, start:end] for row, start, end in spans]).long()


def assign_extend_cache_locs_func(req_pool_indices, req_to_token, start_offset, end_offset, **_):
    return _slots(req_pool_indices, req_to_token, start_offset, end_offset)


def assign_extend_cache_locs_uniform_func(start_offset, draft_token_num, **rest):
    ends = start_offset + draft_token_num
    return assign_extend_cache_locs_func(start_offset=start_offset, end_offset=ends, **rest)


def assign_draft_cache_locs_contiguous_func(rows, table, lengths, slots, topk, columns, **_):
    slots[:] = _slots(rows, table, lengths, lengths + topk * columns)


def fill_bonus_tokens_func(accepted, lengths, bonus, stride, batch_size):
    bonus[:] = accepted.view(-1, stride)[torch.arange(batch_size), lengths.long() - 1]


def move_accept_tokens_to_target_kvcache(batch, accept_index, correct_drafts, allocator):
    cache, windows = allocator.get_kvcache(), batch.out_cache_loc.view(len(accept_index), -1)
    targets = windows[torch.arange(windows.shape[1]) <= correct_drafts[:, None]]
    sources = batch.out_cache_loc[accept_index[accept_index >= 0].long()]
    for layer in range(cache.layer_num):
        for buffer in (cache.get_key_buffer(layer), cache.get_value_buffer(layer)):
            buffer[targets] = buffer[sources]


def _link(all_parents, lengths, positions, index, first_children, next_siblings):
    """A parent comes before its children, and the root has none."""
    width = len(all_parents[0])
    index.view(-1)[:] = torch.arange(index.numel())
    for request, parents in enumerate(all_parents):
        depths, children, siblings = [0] * width, [-1] * width, [-1] * width
        for node in range(1, width):
            depths[node] = depths[parents[node]] + 1
        for node in range(width - 1, 0, -1):
            siblings[node], children[parents[node]] = children[parents[node]], node
        positions.view(-1, width)[request] = lengths[request] + torch.tensor(depths)
        first_children[request], next_siblings[request] = map(torch.tensor, (children, siblings))


def reconstruct_indices_from_tree_mask_func(mask, lengths, *outputs):
    *outputs, batch_size, width = outputs
    ancestors = mask.view(batch_size, width, width).tril(-1)
    _link((ancestors * torch.arange(width)).amax(-1).tolist(), lengths, *outputs)


def build_tree_kernel_efficient_func(parent_list, chosen, lengths, mask, *outputs):
    *outputs, topk, _steps, _width, _mode = outputs
    all_parents = [
        [0, *(0 if each < topk else nodes.index(parents[each // topk]) + 1 for each in nodes)]
        for parents, nodes in zip(parent_list.tolist(), chosen.tolist(), strict=True)
    ]
    _link(all_parents, lengths, *outputs)


def verify_tree_greedy_func(
    predicts,
    accept_index,
    accept_token_num,
    candidates,
    retrieve_index,
    retrieve_next_token,
    retrieve_next_sibling,
    target_predict,
    **_,
):
    tensors = (candidates, retrieve_index, retrieve_next_token, retrieve_next_sibling)
    trees = zip(*(each.tolist() for each in (*tensors, target_predict)), strict=True)
    for request, (drafts, rows, children, siblings, wanted) in enumerate(trees):
        path, node = [0], children[0]
        while node != -1 and len(path) < accept_index.shape[1]:
            if drafts[node] == wanted[path[-1]]:
                path, node = [*path, node], children[node]
            else:
                node = siblings[node]
        for depth, node in enumerate(path):
            accept_index[request, depth], predicts[rows[node]] = rows[node], wanted[node]
        accept_token_num[request] = len(path) - 1
    return predicts, accept_index, accept_token_num


def tree_speculative_sampling_target_only(target_probs, **tree):
    """A draw from each row, then the greedy walk. As on a GPU, NaN is an error."""
    draws = torch.multinomial(target_probs.flatten(0, 1), 1).view(target_probs.shape[:2])
    tree = {name.replace("retrive", "retrieve"): each for name, each in tree.items()}
    verify_tree_greedy_func(**tree, target_predict=draws)


def top_k_renorm_prob(probs, top_ks):
    kept = probs.clone()
    for row, count in enumerate(top_ks.clamp(max=probs.shape[-1]).tolist()):
        if count < probs.shape[-1]:
            kept[row] *= probs[row] >= probs[row].topk(count).values[-1]
    return kept / kept.sum(-1, keepdim=True)


def top_p_renorm_prob(probs, top_ps):
    ordered = probs.sort(-1, descending=True).values
    counts = (ordered.cumsum(-1) - ordered < top_ps[:, None]).sum(-1)
    return top_k_renorm_prob(probs, counts.clamp(min=1))


def gather_spec_extras(rows, *buffers):
    return tuple(None if buffer is None else buffer[rows] for buffer in buffers)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(assign_req_to_token_pool_func, assign_extend_cache_locs_func, fill_bonus_tokens_func),
        *(assign_draft_cache_locs_contiguous_func, move_accept_tokens_to_target_kvcache),
        *(reconstruct_indices_from_tree_mask_func, build_tree_kernel_efficient_func),
        *(assign_extend_cache_locs_uniform_func, top_k_renorm_prob, gather_spec_extras),
        *(verify_tree_greedy_func, tree_speculative_sampling_target_only, top_p_renorm_prob),
    )
}


def _ancestors(children, siblings):
    """For each node, which nodes it sees: itself, and those above it."""
    sees = torch.eye(len(children), dtype=torch.bool)
    for parent, child in enumerate(children):
        while child != -1:
            sees[child] |= sees[parent]
            child = siblings[child]
    return sees


def _attend_to_drafts():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    extend, run_extend = (
        TorchNativeAttnBackend.forward_extend,
        TorchNativeAttnBackend._run_sdpa_forward_extend,
    )

    def attend(query, output, keys, values, slots, mask, options):
        query, keys, values = (each.transpose(0, 1) for each in (query, keys[slots], values[slots]))
        output[:] = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, mask, scale=options["scaling"], enable_gqa=options["enable_gqa"]
        ).transpose(0, 1)

    def extend_and_remember(backend, q, k, v, layer, forward_batch, *args, **kwargs):
        is_verify = forward_batch.forward_mode.is_target_verify()
        backend.tree = forward_batch.spec_info if is_verify else None
        return extend(backend, q, k, v, layer, forward_batch, *args, **kwargs)

    def run_on_a_tree(backend, query, output, keys, values, table, rows, lengths, *rest, **options):
        if (tree := backend.tree) is None:
            run_extend(backend, query, output, keys, values, table, rows, lengths, *rest, **options)
            return
        width = tree.draft_token_num
        links = (tree.retrieve_next_token.tolist(), tree.retrieve_next_sibling.tolist())
        for request, (length, *own) in enumerate(zip(lengths.tolist(), *links, strict=True)):
            mask = torch.cat([torch.ones(width, length, dtype=torch.bool), _ancestors(*own)], 1)
            part = slice(request * width, (request + 1) * width)
            slots = table[rows[request], : length + width]
            attend(query[part], output[part], keys, values, slots, mask, options)

    class DraftStep(TorchNativeAttnBackend):
        """Each branch sees the prefix, and its own drafts up to this step."""

        def _run_sdpa_forward_decode(
            self, query, output, keys, values, table, rows, lengths, *_, **options
        ):
            for branch in range(len(query)):
                request, number = divmod(branch, self.topk)
                length = int(lengths[request])
                start = length + number * self.steps
                own = table[rows[request], start : start + self.step + 1]
                slots, part = (
                    torch.cat([table[rows[request], :length], own]),
                    slice(branch, branch + 1),
                )
                attend(query[part], output[part], keys, values, slots, None, options)

    class DraftSteps:
        def __init__(self, factory):
            steps = factory.speculative_num_steps
            self.attn_backends = [DraftStep(factory.draft_model_runner) for _ in range(steps - 1)]
            for step, backend in enumerate(self.attn_backends):
                backend.step, backend.steps, backend.topk = step, steps, factory.topk

        def init_forward_metadata(self, forward_batch):
            pass

    TorchNativeAttnBackend.forward_extend = extend_and_remember
    TorchNativeAttnBackend._run_sdpa_forward_extend = run_on_a_tree
    DraftBackendFactory.create_decode_backend = lambda factory: DraftSteps(factory)
    DraftBackendFactory.create_draft_extend_backend = lambda factory: TorchNativeAttnBackend(
        factory.draft_model_runner
    )
