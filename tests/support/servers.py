"""The real vLLM and SGLang servers, on the CPU, each in a network that has only loopback.

    from tests.support.qwen import call_text, smol
    from tests.support.servers import TOOL_PARSER, by_turn, serve, tiny_qwen

    with serve("vllm", tiny_qwen(), *TOOL_PARSER["vllm"], context=16384, scripted=True) as server:   # or "sglang"
        server.script = by_turn([call_text("qwen3_coder", "shell", command="touch done"), "Done."])
        with server.network.entered():   # this thread, and the processes that it starts, now reach the server
            ...                          # server.url, server.base_url, server.name; afterwards server.prompts

A start takes about 30 seconds, so share a server in a module-scoped fixture. Nothing can be downloaded inside the
network: fetch parts such as `cli_env(...)` before entering it. To try a server by hand:

    python -m tests.support.servers vllm|sglang [--smol] [--context N] [--replies FILE] -- COMMAND...

runs COMMAND in the server's network with BASE_URL set. FILE is a JSON list of replies, one for each turn.

The servers are their makers' wheels at the versions in cpu_servers/*.lock. The HTTP layer, chat templates, tool
parsers, limits, scheduler and prefix cache are the real ones. Only the compiled kernels are replaced, by torch.
`smol()` gives real tokens and logprobs. `tiny_qwen()` has Qwen's tokenizer and template, and writes what
`server.script(prompt_text)` returns, or samples from its random weights if that is None. Scripted tokens have no
meaningful logprobs.
"""

import argparse
import contextlib
import hashlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from tests.support.cluster import Network
from tests.support.engine import by_turn
from tests.support.parts import BIN, cached, fetch, program
from tests.support.qwen import IM_END, MAX_MODEL_LEN, checkpoint, load_tokenizer, smol
from uni_agent.gateway.logprobs import PROBE_PROMPT

SOURCES = Path(__file__).with_name("cpu_servers")
TOOL_PARSER = {
    "vllm": ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"],
    "sglang": ["--tool-call-parser", "qwen3_coder"],
}
START_TIMEOUT = 800


def server_python(kind):
    """The Python of an environment that holds the server's wheel without its GPU packages."""
    lock = SOURCES / f"{kind}.lock"

    def build(folder):
        python = folder / "env/bin/python"
        env = {"UV_FIND_LINKS": os.environ["PIP_FIND_LINKS"]} if os.environ.get("PIP_FIND_LINKS") else {}
        fetch(BIN / "uv", "venv", "-q", "--python", sys.executable, folder / "env")
        fetch(BIN / "uv", "pip", "install", "-q", "--python", python, "--no-deps", "-r", lock, env=env | os.environ)
        if kind == "vllm":  # vLLM finds a platform by its entry point; the module itself is on PYTHONPATH
            info = next(folder.glob("env/lib/*/site-packages")) / "vllm_torch_cpu-0.dist-info"
            info.mkdir()
            (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-torch-cpu\nVersion: 0\n")
            (info / "entry_points.txt").write_text("[vllm.platform_plugins]\ntorch_cpu = vllm_torch_cpu:platform\n")

    return cached(f"{kind}-{hashlib.sha256(lock.read_bytes()).hexdigest()[:10]}", build) / "env/bin/python"


def tiny_qwen(template="qwen3_coder"):
    """A checkpoint with Qwen's tokenizer, one of its templates, and one small layer of random weights (20 MB)."""
    words, width, layer = 151936, 32, "model.layers.0."

    def build(folder):
        import numpy
        from safetensors.numpy import save_file

        shutil.copytree(checkpoint(template), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".done"))
        config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "float32"}
        config |= {"eos_token_id": IM_END, "vocab_size": words, "max_position_embeddings": MAX_MODEL_LEN}
        config |= dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], width)
        config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
        config |= {"tie_word_embeddings": True, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6}
        (folder / "config.json").write_text(json.dumps(config))
        norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
        squares = [f"self_attn.{n}_proj" for n in "qkvo"] + [f"mlp.{n}_proj" for n in ("gate", "up", "down")]
        shapes = {"model.embed_tokens": (words, width)} | {layer + name: (width, width) for name in squares}
        random = numpy.random.default_rng(0)
        weights = {name: (random.standard_normal(shape) * 0.1).astype("f4") for name, shape in shapes.items()}
        weights |= {name: numpy.ones(width, "f4") for name in ["model.norm", *(layer + each for each in norms)]}
        weights = {f"{name}.weight": values for name, values in weights.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return cached(f"tiny-{checkpoint(template).name}", build)


class Server:
    """A running server. `prompts` holds the token ids of each prompt that reached the model, if it is scripted."""

    name = "served-model"

    def __init__(self, kind, model, network):
        self.kind, self.model, self.network = kind, model, network
        self.script = lambda prompt: None
        self.prompts = []
        with network.entered(), socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.base_url = f"{self.url}/v1"
        self.log = network.folder / f"{kind}-{self.port}.log"

    def reply_ids(self, prompt_ids):
        if tuple(prompt_ids) == PROBE_PROMPT:  # the gateway is measuring the kind of logprobs
            return None
        tokenizer = load_tokenizer(self.model)
        self.prompts.append(prompt_ids)
        text = self.script(tokenizer.decode(prompt_ids, skip_special_tokens=False))
        return None if text is None else tokenizer.encode(text + "<|im_end|>").ids


@contextlib.contextmanager
def serve(kind, model, *flags, context=8192, cache_tokens=None, scripted=False, env=None):
    """Start a server with these further flags and variables. `cache_tokens` is the size of SGLang's KV cache."""
    python = server_python(kind)
    with contextlib.ExitStack() as stack:
        server = Server(kind, model, stack.enter_context(contextlib.closing(Network())))
        env = os.environ | _environment(server) | (env or {})
        # In a PID namespace of its own, all of the server's processes end with the first, and that with this one.
        command = [program("setpriv"), "--pdeathsig", "KILL", program("unshare")]
        command += ["--pid", "--fork", "--kill-child", "--mount-proc", python]
        command += [*_arguments(server, context, cache_tokens or 2 * context), *flags]
        with server.network.entered(), open(server.log, "w") as log:
            if scripted:
                env["SCRIPT_URL"] = stack.enter_context(_script_server(server))
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(list(map(str, command)), env=env, cwd=server.network.folder, **streams)
            stack.callback(process.wait)
            stack.callback(process.kill)
            _wait_until_ready(server, process)
        yield server


def _environment(server):
    env = server.network.env | {"PYTHONPATH": str(SOURCES), "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    env |= {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if server.kind == "vllm":
        return env | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    return env | {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}


def _arguments(server, context, cache_tokens):
    both = ["--host", "127.0.0.1", "--port", server.port, "--served-model-name", server.name, "--dtype", "float32"]
    if server.kind == "vllm":
        start = ["-m", "vllm.entrypoints.cli.main", "serve", server.model, "--max-model-len", context]
        return [*start, *both, "--enforce-eager", "--kv-cache-memory-bytes", 400_000_000]
    start = [SOURCES / "sglang_cpu.py", "--model-path", server.model, "--context-length", context]
    cpu = ["--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"]
    cpu += ["--grammar-backend", "none", "--disable-overlap-schedule", "--skip-server-warmup"]
    return [*start, *both, *cpu, "--max-total-tokens", cache_tokens, "--max-running-requests", 8]


@contextlib.contextmanager
def _script_server(server):
    """Answers cpu_servers/scripted_tokens.py, so that a script is a function of the test's own."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            reply = None
            try:
                reply = server.reply_ids(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            finally:  # a script that raises is printed, and must not take the shared server down
                self.send_response_only(200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def _wait_until_ready(server, process):
    deadline = time.monotonic() + START_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{server.base_url}/models", timeout=10):
            return
        time.sleep(0.25)
    raise AssertionError(f"{server.kind} did not start:\n{server.log.read_text()[-6000:]}")


def _main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=list(TOOL_PARSER))
    parser.add_argument("--smol", action="store_true", help="SmolLM2 with no tool parser, in place of tiny Qwen")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--replies", type=Path)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    model, flags = (smol(), []) if args.smol else (tiny_qwen(), TOOL_PARSER[args.kind])
    with serve(args.kind, model, *flags, context=args.context, scripted=bool(args.replies)) as server:
        if args.replies:
            server.script = by_turn(json.loads(args.replies.read_text()))
        print(f"{args.kind} serves {model} at {server.url}, and logs to {server.log}", file=sys.stderr)
        with server.network.entered():
            return subprocess.call(args.command, env=os.environ | {"BASE_URL": server.base_url})


if __name__ == "__main__":
    sys.exit(_main())
