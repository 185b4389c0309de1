"""How each family of models writes a reply, and stand-in checkpoints for them.

A stand-in has the family's real chat template from trl, and a made-up tokenizer: one token for each byte, and one for
each of the family's markers. The templates of Kimi, MiniMax and DeepSeek V3.2 and V4 are not in trl, so those are ours.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.support import qwen

BAR, LOW = "\uff5c", "\u2581"
M3 = "]<]minimax[>["
DEEPSEEK_STOP = f"<{BAR}end{LOW}of{LOW}sentence{BAR}>"
MARKER = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{BAR}[\w{LOW}]+{BAR}>|{BAR}DSML{BAR}|\[/?[A-Z_]{{4,}}\]|\]~!?b[\[\]]|\[e~\["
    rf"|{re.escape(M3)}|</?(?:think|mm:think|tool_call|tool_response|arg_key|arg_value|minimax:tool_call|assistant|s)>|<(?:start|end)_of_\w+>"
)
PROPERTIES = {
    "cmd": {"type": "string", "description": "A command."},
    "n": {"type": "integer", "description": "A count."},
    "on": {"type": "boolean", "description": "A switch."},
    "items": {"type": "array", "items": {"type": "string"}, "description": "Some items."},
    "more": {"type": "object", "description": "Anything."},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["cmd"]}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Run it.", "parameters": SCHEMA}}]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def plain(value):
    return value if isinstance(value, str) else dumps(value)


def each(form, arguments):
    return "".join(form.format(key, plain(value)) for key, value in arguments.items())


def deepseek(words):
    return f"<{BAR}{words.replace(' ', LOW)}{BAR}>"


def dsml(mark, block):
    def call(name, arguments, _):
        inner = "".join(
            f'<{mark}parameter name="{key}" string="{dumps(isinstance(value, str))}">{plain(value)}</{mark}parameter>\n'
            for key, value in arguments.items()
        )
        return f'<{mark}invoke name="{name}">\n{inner}</{mark}invoke>\n'

    return {"call": call, "block": (f"\n\n<{mark}{block}>\n", "", f"</{mark}{block}>"), "stops": (DEEPSEEK_STOP,)}


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def k3(name, inner="", attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{inner}<|close|>{name}<|sep|>"


def k3_call(name, arguments, number):
    types = {str: "string", int: "number", bool: "boolean", list: "array", dict: "object"}
    inner = "".join(k3("argument", plain(v), f' key="{k}" type="{types[type(v)]}"') for k, v in arguments.items())
    return k3("call", inner, f' tool="{name}" index="{number + 1}"')


def elements(value):
    if not isinstance(value, dict | list):
        return plain(value)
    pairs = value.items() if isinstance(value, dict) else [("item", inner) for inner in value]
    return "".join(f"{M3}<{key}>{elements(inner)}{M3}</{key}>" for key, inner in pairs)


def python(write):
    return lambda name, arguments, _: f"{name}({', '.join(f'{k}={write(v)}' for k, v in arguments.items())})"


@dataclass(frozen=True)
class Family:
    title: str
    templates: str  # a pattern of their names
    call: Callable[[str, dict, int], str]
    block: tuple[str, str, str] = ("", "", "")  # what comes before, between and after the calls of a reply
    stops: tuple[str, ...] = ("<|im_end|>",)  # after an answer, after a call if that differs, and any others
    think: tuple[str, str] = ("<think>", "</think>")
    several: bool = True  # calls in one reply
    answer: str = ""  # what comes before an answer
    wrapping: tuple[str, str, str] = ("", "", "")  # in a whole reply: after an answer, before calls, and after them
    tag: str = r'<(?!\|")[^<>]+>|\[[A-Z_]+\]'  # a pattern of its tags

    def calls(self, *calls):
        before, between, after = self.block
        return before + between.join(self.call(*call, number) for number, call in enumerate(calls)) + after

    def reasoning(self, prompt, thought):
        """As the prompt leaves it: open, closed, or to the model."""
        end = prompt.rstrip()
        if end.endswith(self.think[1]):
            return ""
        return ("" if end.endswith(self.think[0].strip()) else self.think[0]) + thought + self.think[1]


def glm(space):
    pair = f"<arg_key>{{}}</arg_key>{space}<arg_value>{{}}</arg_value>{space}"
    return lambda name, arguments, _: f"<tool_call>{name}{space}{each(pair, arguments)}</tool_call>"


GLM_STOPS = ("<|user|>", "<|observation|>", "<|endoftext|>")
FAMILIES = {
    "qwen3_coder": Family(
        "Qwen3-Coder, Qwen3.5 and later, Nemotron 3",
        r"qwen3_(coder|\d).*|nemotron.*",
        lambda name, arguments, _: qwen.call_text("qwen3_coder", name, **arguments),
        ("", "\n", ""),
    ),
    "hermes": Family(
        "Qwen2.5, Qwen3",
        "qwen.*",
        lambda name, arguments, _: qwen.call_text("qwen3", name, **arguments),
        ("", "\n", ""),
    ),
    "glm45": Family("GLM 4.5", "glm4moe", glm("\n"), ("\n", "\n", ""), GLM_STOPS),
    "glm47": Family("GLM 4.7, GLM 5", "glm.*", glm(""), stops=GLM_STOPS),
    "poolside_v1": Family("Laguna", "laguna.*", glm(""), stops=("</assistant>",)),
    "openai": Family(
        "gpt-oss",
        "gptoss",
        lambda name, arguments, _: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}"
        ),
        stops=("<|return|>", "<|call|>", "<|endoftext|>"),
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        several=False,
        answer="<|channel|>final<|message|>",
    ),
    "deepseek_v41": Family("DeepSeek V4.1", "deepseekv4_1.*", **dsml(f"{BAR}DSML{BAR} ", "calls")),
    "deepseek_v4": Family("DeepSeek V4", "our_deepseek_v4", **dsml(f"{BAR}DSML{BAR}", "tool_calls")),
    "deepseek_v32": Family("DeepSeek V3.2", "our_deepseek_v32", **dsml(f"{BAR}DSML{BAR}", "function_calls")),
    "deepseek_v31": Family(
        "DeepSeek V3.1",
        "deepseekv3_v[56]",
        lambda name, arguments, _: (
            f"{deepseek('tool call begin')}{name}{deepseek('tool sep')}{dumps(arguments)}{deepseek('tool call end')}"
        ),
        (deepseek("tool calls begin"), "", deepseek("tool calls end")),
        (DEEPSEEK_STOP,),
    ),
    "deepseek_v3": Family(
        "DeepSeek V3, R1",
        "deepseek.*",
        lambda name, arguments, _: (
            f"{deepseek('tool call begin')}function{deepseek('tool sep')}{name}\n"
            f"```json\n{dumps(arguments)}\n```{deepseek('tool call end')}"
        ),
        (deepseek("tool calls begin"), "\n", deepseek("tool calls end")),
        (DEEPSEEK_STOP,),
    ),
    "gemma4": Family(
        "Gemma 4",
        "gemma4.*|diffusion_gemma",
        lambda name, arguments, _: f"<|tool_call>call:{name}{gemma(arguments)}<tool_call|>",
        stops=("<turn|>", "<|tool_response>"),
        think=("<|channel>thought\n", "<channel|>"),
    ),
    "llama3_json": Family(
        "Llama 3.1, 3.2",
        "llama.*",
        lambda name, arguments, _: dumps({"name": name, "parameters": arguments}),
        ("", "; ", ""),
        ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ),
    "mistral": Family(
        "Mistral",
        "mistral.*",
        lambda name, arguments, _: f"[TOOL_CALLS]{name}[ARGS]{dumps(arguments)}",
        stops=("</s>",),
        think=("[THINK]", "[/THINK]"),
    ),
    "kimi_k2": Family(
        "Kimi K2",
        "our_kimi_k2",
        lambda name, arguments, number: (
            f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{dumps(arguments)}<|tool_call_end|>"
        ),
        ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
    "kimi_k3": Family(
        "Kimi K3",
        "our_kimi_k3",
        k3_call,
        ("<|open|>tools<|sep|>", "", "<|close|>tools<|sep|>"),
        ("<|end_of_msg|>",),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer="<|open|>response<|sep|>",
        wrapping=("<|close|>response<|sep|><|close|>message<|sep|>", k3("response"), "<|close|>message<|sep|>"),
        tag=r"<\|(?:open|close)\|>[^<>]+<\|sep\|>",
    ),
    "minimax_m2": Family(
        "MiniMax M2",
        "our_minimax_m2",
        lambda name, arguments, _: '<invoke name="{}">\n{}</invoke>\n'.format(
            name, each('<parameter name="{}">{}</parameter>\n', arguments)
        ),
        ("<minimax:tool_call>\n", "", "</minimax:tool_call>"),
        ("[e~[",),
    ),
    "minimax_m3": Family(
        "MiniMax M3",
        "our_minimax_m3",
        lambda name, arguments, _: f'{M3}<invoke name="{name}">{elements(arguments)}{M3}</invoke>\n',
        (f"{M3}<tool_call>\n", "", f"{M3}</tool_call>"),
        ("[e~[",),
        ("<mm:think>", "</mm:think>"),
        tag=rf"{re.escape(M3)}<[^<>]+>",
    ),
    "olmo3": Family("OLMo 3", "olmo.*", python(dumps), ("<function_calls>", "\n", "</function_calls>")),
    "lfm2": Family("LFM2", "lfm.*", python(repr), ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")),
    "llama4_pythonic": Family("Llama 4", "our_llama4", python(repr), ("[", ", ", "]"), ("<|eot|>",)),
}


def _our_template(parser, opening, call, result="{{ m.content }}"):
    """A small template in a family's format. `opening` has a place for the role, and `call` shows the call `c`."""
    family = FAMILIES[parser]
    before, between, after = (f"{{{{ {dumps(part)} }}}}" for part in family.block)
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        + opening.replace("ROLE", "{{ m.role }}")
        + f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        + f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% if not loop.first %}}{between}{{% endif %}}"
        + f"{call}{{% endfor %}}{after}{{% endif %}}{family.stops[0]}{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}{opening.replace('ROLE', 'assistant')}{{% endif %}}"
    )


def _invoke(mark, attribute=""):
    return (
        f'<{mark}invoke name="{{{{ c.function.name }}}}">{{% for k, v in c.function.arguments.items() %}}'
        f'<{mark}parameter name="{{{{ k }}}}"{attribute}>{{{{ v }}}}</{mark}parameter>{{% endfor %}}</{mark}invoke>'
    )


_DSML = _invoke(f"{BAR}DSML{BAR}", ' string="{{ (v is string) | tojson }}"')
_K3_ARGUMENT = k3("argument", "{{ v }}", """ key="{{ k }}" type="{{ 'string' if v is string else 'number' }}\"""")
_K3_CALL = k3(
    "call",
    "{% for k, v in c.function.arguments.items() %}" + _K3_ARGUMENT + "{% endfor %}",
    ' tool="{{ c.function.name }}" index="{{ loop.index }}"',
)
_K3_REPLY = (
    k3("think", "{{ m.reasoning_content or '' }}")
    + k3("response", "{{ m.content }}")
    + "{% if m.tool_calls %}"
    + k3("tools", "{% for c in m.tool_calls %}" + _K3_CALL + "{% endfor %}")
    + "{% endif %}"
)
_K3_MESSAGE = "{% if m.role == 'assistant' %}" + _K3_REPLY + "{% else %}{{ m.content }}{% endif %}"
OUR_TEMPLATES = {
    "our_deepseek_v32": _our_template("deepseek_v32", "<|role|>ROLE:", _DSML),
    "our_deepseek_v4": _our_template("deepseek_v4", "<|role|>ROLE:", _DSML),
    "our_kimi_k2": _our_template(
        "kimi_k2",
        "<|im_start|>ROLE<|im_middle|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>",
        "## Return of {{ m.tool_call_id }}: {{ m.content }}",
    ),
    "our_kimi_k3": "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    + k3("message", _K3_MESSAGE, ' role="{{ m.role }}"')
    + "<|end_of_msg|>{% endfor %}{% if add_generation_prompt %}"
    + '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>{% endif %}',
    "our_llama4": _our_template(
        "llama4_pythonic",
        "<|header_start|>ROLE<|header_end|>",
        "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }},{% endfor %})",
    ),
    "our_minimax_m2": _our_template("minimax_m2", "]~b]ROLE:", _invoke("")),
    "our_minimax_m3": _our_template(
        "minimax_m3",
        "]~b]ROLE:",
        M3 + '<invoke name="{{ c.function.name }}">{% for k, v in c.function.arguments.items() %}'
        f"{M3}<{{{{ k }}}}>{{{{ v }}}}{M3}</{{{{ k }}}}>{{% endfor %}}{M3}</invoke>",
    ),
}
OTHER_STOPS = {"inkling": ("<|content_model_end_sampling|>",), "muse": ("<|eot|>",)}


def template_names():
    files = qwen.template_file("qwen3").parent.glob("*.jinja")
    return sorted(file.stem for file in files if "_training" not in file.stem) + list(OUR_TEMPLATES)


def parser_of(name):
    return next((parser for parser, family in FAMILIES.items() if re.fullmatch(family.templates, name)), None)


def source_of(name):
    return OUR_TEMPLATES.get(name) or qwen.template_file(name).read_text()


def stand_in(folder, name):
    """Write a checkpoint with this template into `folder`."""
    family, source = FAMILIES.get(parser_of(name)), source_of(name)
    stops = family.stops if family else OTHER_STOPS.get(name.partition("_")[0], ("</s>",))
    written = family.calls(("run", {"cmd": "ls"})) + "".join(family.think) if family else ""
    markers = sorted({"<s>", "<|python_tag|>", *stops, *MARKER.findall(source + written)})
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": marker, "special": not re.fullmatch(r"</?[\w:]{2,}>|\]<.+", marker), **flags}
        for number, marker in enumerate(markers, 256)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    model = {"type": "BPE", "vocab": {letter: byte for byte, letter in qwen.byte_letters().items()}, "merges": []}
    files = {
        "tokenizer": {"version": "1.0", "added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level},
        "tokenizer_config": {"bos_token": "<s>", "eos_token": stops[0]},
        "generation_config": {"eos_token_id": [256 + markers.index(stop) for stop in stops]},
        "config": {"model_type": "stand_in", "text_config": {"max_position_embeddings": 65536}},
    }
    files["tokenizer"]["model"] = model
    folder.mkdir(exist_ok=True)
    for stem, value in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(value))
    (folder / "chat_template.jinja").write_text(source)
    return folder
