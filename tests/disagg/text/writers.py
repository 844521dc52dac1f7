"""Writes tool calls in each format, as its model would."""

import json

from disagg.text.formats import PARSERS
from disagg.text.formats.deepseek import DeepseekV3Calls, DeepseekV31Calls
from disagg.text.formats.dsml import DsmlCalls
from disagg.text.formats.gemma4 import Gemma4Calls
from disagg.text.formats.glm import GlmCalls
from disagg.text.formats.hermes import HermesCalls
from disagg.text.formats.kimi import KimiCalls
from disagg.text.formats.lfm2 import Lfm2Calls
from disagg.text.formats.llama import LlamaCalls
from disagg.text.formats.minimax import MinimaxCalls
from disagg.text.formats.mistral import MistralCalls
from disagg.text.formats.qwen_xml import XmlCalls

SPECIAL_TAGS = (
    "<think>",
    "</think>",
    *dict.fromkeys(tag for parser in PARSERS.values() for tag in parser.tags),
)


def function(name="f", /, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>\n"


def xml(name="f", /, **values):
    return f"<tool_call>\n{function(name, **values)}</tool_call>"


def hermes(name="f", /, **values):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': values})}\n</tool_call>"


def llama(name="f", /, **values):
    return "<|python_tag|>" + json.dumps({"name": name, "parameters": values})


def kimi(name="f", /, **values):
    call = f"functions.{name}:0<|tool_call_argument_begin|>{json.dumps(values)}"
    return f"<|tool_calls_section_begin|><|tool_call_begin|>{call}<|tool_call_end|><|tool_calls_section_end|>"


def lfm2(name="f", /, **values):
    arguments = (f"{key}={json.dumps(value)}" for key, value in values.items())
    return f"<|tool_call_start|>[{name}({', '.join(arguments)})]<|tool_call_end|>"


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def harmony(name="f", /, **values):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(values)}"


def _in_gemma(value):
    if isinstance(value, dict):
        keys = {key: key if key.isalnum() else json.dumps(key) for key in value}
        return "{" + ",".join(f"{keys[key]}:{_in_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) and '<|"|>' not in value else json.dumps(value)


def gemma4(name="f", /, **values):
    return f"<|tool_call>call:{name}{_in_gemma(values)}<tool_call|>"


def glm(name="f", /, **values):
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{_bare(each)}</arg_value>" for key, each in values.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def minimax(name="f", /, **values):
    lines = "".join(f'<parameter name="{key}">{_bare(each)}</parameter>\n' for key, each in values.items())
    return f'<minimax:tool_call>\n<invoke name="{name}">\n{lines}</invoke>\n</minimax:tool_call>'


def dsml(name="f", /, **values):
    lines = "\n".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(each, str))}">'
        f"{_bare(each)}</｜DSML｜parameter>"
        for key, each in values.items()
    )
    call = f'<｜DSML｜invoke name="{name}">\n{lines}\n</｜DSML｜invoke>'
    return f"<｜DSML｜function_calls>\n{call}\n</｜DSML｜function_calls>"


def _section(call):
    return f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def deepseek_v3(name="f", /, **values):
    return _section(f"function<｜tool▁sep｜>{name}\n```json\n{json.dumps(values)}\n```")


def deepseek_v31(name="f", /, **values):
    return _section(f"{name}<｜tool▁sep｜>{json.dumps(values)}")


def mistral(name="f", /, **values):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(values)}"


# Harmony is left out, since its calls are messages of their own, and never part of a text.
WRITERS = {
    XmlCalls: xml,
    HermesCalls: hermes,
    LlamaCalls: llama,
    KimiCalls: kimi,
    Lfm2Calls: lfm2,
    Gemma4Calls: gemma4,
    GlmCalls: glm,
    MinimaxCalls: minimax,
    DsmlCalls: dsml,
    DeepseekV3Calls: deepseek_v3,
    DeepseekV31Calls: deepseek_v31,
    MistralCalls: mistral,
}
# What lies between two calls that are written alone, and between two of one turn.
_JOINTS = {
    "<|tool_calls_section_end|>\n<|tool_calls_section_begin|>": "",
    "]<|tool_call_end|>\n<|tool_call_start|>[": ", ",
    "<tool_call|>\n<|tool_call>": "<tool_call|><|tool_call>",
    "</minimax:tool_call>\n<minimax:tool_call>\n": "",
    "</｜DSML｜function_calls>\n<｜DSML｜function_calls>\n": "",
    "<｜tool▁calls▁end｜>\n<｜tool▁calls▁begin｜>": "",
    "}\n[TOOL_CALLS]": "}[TOOL_CALLS]",
}


def together(calls):
    """Several calls as one turn holds them."""
    text = "\n".join(calls)
    for alone, joined in _JOINTS.items():
        text = text.replace(alone, joined)
    return text
