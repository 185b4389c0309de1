"""A platform plugin that lets vLLM's CUDA wheel run on a CPU, with torch in place of the compiled kernels."""


def platform():
    return "vllm_torch_cpu_platform.TorchCpuPlatform"
