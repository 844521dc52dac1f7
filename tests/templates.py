"""Chat templates that behave as the published ones of each format do."""

from pathlib import Path

HERMES = (Path(__file__).parents[1] / "launch/tools.jinja").read_text()

# As Qwen3.5's: it trims, takes one system message, opens a think block, and drops those of earlier exchanges.
XML = """
{%- set last = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ "<|im_start|>tools\\n" ~ tools | tojson ~ "<|im_end|>\\n" }}{% endif %}
{%- for message in messages %}
    {%- if message.role == "system" and not loop.first %}{{ raise_exception("too late") }}{% endif %}
    {{- "<|im_start|>" ~ message.role ~ "\\n" }}
    {%- if message.role == "assistant" and loop.index0 > last.question %}
        {{- "<think>\\n" ~ message.reasoning_content ~ "\\n</think>\\n\\n" }}
    {%- endif %}
    {{- message.content | trim }}
    {%- for call in message.tool_calls %}
        {{- "<tool_call>\\n<function=" ~ call.function.name ~ ">\\n" }}
        {%- for key, value in call.function.arguments | items %}
            {{- "<parameter=" ~ key ~ ">\\n" ~ value ~ "\\n</parameter>\\n" }}
        {%- endfor %}
        {{- "</function>\\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n<think>\\n" ~ ("\\n</think>\\n\\n" if enable_thinking is false else "") }}
{%- endif %}"""

# As Kimi K2 Thinking's: it copies the ids of calls and of their results from the history.
KIMI = """
{%- if tools %}{{ "<|im_system|>tool_declare<|im_middle|>" ~ tools | tojson ~ "<|im_end|>" }}{% endif %}
{%- for message in messages %}
    {{- "<|im_system|>" ~ message.role ~ "<|im_middle|>" }}
    {%- if message.role == "assistant" %}{{ "<think>" ~ message.reasoning_content ~ "</think>" }}{% endif %}
    {%- if message.role == "tool" %}{{ "## Return of " ~ message.tool_call_id ~ "\\n" }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- "<|tool_calls_section_begin|>" if loop.first }}
        {{- "<|tool_call_begin|>" ~ call.id ~ "<|tool_call_argument_begin|>" }}
        {{- call.function.arguments | tojson ~ "<|tool_call_end|>" }}
        {{- "<|tool_calls_section_end|>" if loop.last }}
    {%- endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{{- "<|im_system|>assistant<|im_middle|>" if add_generation_prompt }}"""

# As LFM2's first: it lists the tools, and shows only the content of each message.
LFM2 = """
{%- if tools %}{{ "<|im_start|>system\\nList of tools: " ~ tools | tojson ~ "<|im_end|>\\n" }}{% endif %}
{%- for message in messages %}
    {{- "<|im_start|>" ~ message.role ~ "\\n" ~ message.content ~ "<|im_end|>\\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt }}"""

# As LFM2.5's: it writes the calls itself, and reads reasoning only from the field `thinking`.
LFM2_5 = """
{%- if tools %}{{ "<|im_start|>system\\nList of tools: " ~ tools | tojson ~ "<|im_end|>\\n" }}{% endif %}
{%- for message in messages %}
    {{- "<|im_start|>" ~ message.role ~ "\\n" }}
    {{- "<think>" ~ message.thinking ~ "</think>" if message.thinking is defined }}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- ("<|tool_call_start|>[" if loop.first else ", ") ~ call.function.name ~ "(" }}
        {%- for key, value in call.function.arguments | items %}
            {{- key ~ "=" ~ ("'" ~ value ~ "'" if value is string else value) ~ ("" if loop.last else ", ") }}
        {%- endfor %}
        {{- ")" ~ ("]<|tool_call_end|>" if loop.last else "") }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt }}"""

# As gpt-oss's: it shows one call of a message, names a result after the latest call, and needs descriptions.
HARMONY = """
{%- set last = namespace(call=none) %}
{{- "<|start|>system<|message|>Reasoning: " + reasoning_effort | default("medium") }}
{%- for tool in tools or [] %}{{ "\\n" + tool.function.description + tool.function.name }}{% endfor %}
{{- "<|end|>" }}
{%- for message in messages %}
    {%- if message.tool_calls is defined %}
        {%- if message.content and message.thinking %}{{ raise_exception("only one") }}{% endif %}
        {%- if message.content or message.thinking %}
            {{- "<|start|>assistant<|channel|>analysis<|message|>" }}
            {{- (message.content or message.thinking) + "<|end|>" }}
        {%- endif %}
        {%- set last.call = message.tool_calls[0].function %}
        {{- "<|start|>assistant to=functions." + last.call.name + "<|channel|>commentary json<|message|>" }}
        {{- last.call.arguments | tojson + "<|im_end|>" }}
    {%- elif message.role == "tool" %}
        {{- "<|start|>functions." + last.call.name + "<|message|>" + message.content + "<|end|>" }}
    {%- else %}
        {{- "<|start|>" + message.role + ("<|channel|>final" if message.role == "assistant" else "") }}
        {{- "<|message|>" + message.content + "<|end|>" }}
    {%- endif %}
{%- endfor %}
{{- "<|start|>assistant" if add_generation_prompt }}"""


def _chat_ml(before, call, after=""):
    """A template whose assistant's turn is `before`, then `call` for each call, and then `after`."""
    return (
        '{{ tools | tojson }}{% for message in messages %}{{ "<|im_start|>" ~ message.role ~ "\\n" }}'
        f'{{% if message.role == "assistant" %}}{before}'
        f"{{% for call in message.tool_calls %}}{call}{{% endfor %}}{after}"
        "{% else %}{{ message.content }}{% endif %}<|im_end|>{% endfor %}"
        '{{ "<|im_start|>assistant\\n" if add_generation_prompt }}'
    )


# As Gemma 4's: it reasons in a channel, and writes a message's content after its calls.
GEMMA4 = _chat_ml(
    "<|channel>thought\n{{ message.reasoning }}\n<channel|>",
    "<|tool_call>call:{{ call.function.name }}{{ '{' }}"
    "{% for key, value in call.function.arguments | dictsort %}"
    """{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{{ "," if not loop.last }}"""
    "{% endfor %}}<tool_call|>",
    "{{ message.content }}",
)

GLM = _chat_ml(
    "<think>{{ message.reasoning_content }}</think>{{ message.content }}",
    "<tool_call>{{ call.function.name }}{% for key, value in call.function.arguments | items %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
)

# As DeepSeek-V3.1's: it takes arguments only as text.
DEEPSEEK = _chat_ml(
    "{{ message.content }}<｜tool▁calls▁begin｜>",
    "{{ '<｜tool▁call▁begin｜>' + call.function.name + '<｜tool▁sep｜>' + call.function['arguments'] + '' }}"
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)

# As Mistral's of version 11: it shows the ids of calls, and reads reasoning only from the content.
MISTRAL = _chat_ml(
    "{# [THINK] #}{{ message.content }}",
    "{{ raise_exception('a bad id') if call.id | length != 9 }}"
    "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}",
)
