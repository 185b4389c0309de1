"""Whether the cluster has room. Ray would wait in silence for what does not fit."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence

from uni_agent.errors import BadInput
from uni_agent.framework.options import VerlOptions

CPUS_PER_GPU = 2  # in the placement groups of a replica
QUEUE_CPUS = 2  # TransferQueue's controller and one storage unit
Free = Sequence[Mapping[str, float]]  # of each node


def free_resources() -> Free:
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def queue_exists() -> bool:
    import ray

    try:
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        return False
    return True


def check_queue(options: VerlOptions) -> None:
    """A cluster has one TransferQueue at most, and a trainer would take our trajectories for its own."""
    if queue_exists() and not options.join_transfer_queue:
        raise BadInput(
            "a TransferQueue is running on this Ray cluster, perhaps a trainer's. Wait for its job to end, or give "
            "--join-transfer-queue to write to its partition 'val'."
        )
    if options.join_transfer_queue and not queue_exists():
        raise BadInput("--join-transfer-queue: none is running on this Ray cluster. Start it, or leave the flag out.")


def check_room(options: VerlOptions, nodes: Free) -> None:
    problems = []
    if options.on_gpus:
        problems += _gpu_problems(options, nodes)
        if not importlib.util.find_spec(options.engine):
            problems.append(f"--engine {options.engine} needs that package: pip install 'verl[{options.engine}]'.")
    needed = _engine_cpus(options) + (1 if options.join_transfer_queue else QUEUE_CPUS)
    if not problems and _cpus(nodes) < needed:
        problems.append(
            f"the engine and TransferQueue need {needed} of Ray's CPUs, and the cluster has {_cpus(nodes)} free. They "
            "are only bookkeeping: declare more with `ray start --num-cpus`."
        )
    if problems:
        raise BadInput("\n".join(problems))


def storage_units(options: VerlOptions, nodes: Free) -> int:
    """Two for each node of GPUs, as TransferQueue advises, if there are CPUs for them."""
    wanted = 2 * options.nnodes if options.on_gpus else 1
    return max(1, min(wanted, _cpus(nodes) - _engine_cpus(options) - QUEUE_CPUS))


def _gpu_problems(options: VerlOptions, nodes: Free) -> list[str]:
    together = min(options.tensor_parallel_size, options.n_gpus_per_node)  # a replica's GPUs on one node
    gpus = [int(node.get("GPU") or node.get("NPU") or 0) for node in nodes]
    if sum(count // together for count in gpus) * together < options.gpus:
        return [
            f"--nnodes {options.nnodes} with --n-gpus-per-node {options.n_gpus_per_node} needs {options.gpus} GPUs, "
            f"{together} to a node at least, and the Ray cluster has {sum(gpus)} free on {len(nodes)} node(s). "
            "Ask for fewer, add nodes, or try the path with --engine cpu."
        ]
    # One more CPU on each node, without which Ray does not place the replica's server.
    by_cpus = [max(int(node.get("CPU", 0)) - 1, 0) // CPUS_PER_GPU for node in nodes]
    if sum(min(pair) // together for pair in zip(gpus, by_cpus, strict=True)) * together < options.gpus:
        return [
            f"on each node verl needs {CPUS_PER_GPU} of Ray's CPUs for each GPU, and one more. The cluster has "
            f"{_cpus(nodes)} free. They are only bookkeeping: declare more with `ray start --num-cpus`."
        ]
    return []


def _engine_cpus(options: VerlOptions) -> int:
    return CPUS_PER_GPU * options.gpus if options.on_gpus else 0


def _cpus(nodes: Free) -> int:
    return sum(int(node.get("CPU", 0)) for node in nodes)
