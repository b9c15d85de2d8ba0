"""Small chat templates, each with one trait that a family of real ones has."""

_CALLS = "{% for c in m.tool_calls or [] %}call {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"


def _chat(turn, prompt="[assistant]"):
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


PLAIN = _chat("[{{ m.role }}]{{ m.content }}" + _CALLS + "</s>")
FOUR_ROLES = _chat(
    "{% if m.role in ['system', 'user', 'assistant', 'tool'] %}[{{ m.role }}]{{ m.content }}"
    + _CALLS
    + "</s>{% endif %}"
)
NO_RESULTS = FOUR_ROLES.replace(", 'tool']", "]")
FIRST_CALL_ONLY = PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
TEXT_ARGUMENTS = PLAIN.replace("c.function.arguments | tojson", "'' + c.function.arguments")
NO_NULLS = PLAIN.replace(
    "{{ c.function.arguments | tojson }}",
    "{% for k, v in c.function.arguments.items() if v %}{{ k }}={{ v }}{% endfor %}",
)
WRAPPED_TOOLS = "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}" + PLAIN
# Reasoning is a message of its own, which is dropped once a reply follows. A result names its function.
CHANNELS = "{% set last = namespace(name='') %}" + _chat(
    "{% if m.role == 'assistant' %}"
    "{% if m.thinking and not messages[loop.index :] | selectattr('role', 'eq', 'assistant') "
    "| rejectattr('tool_calls') | list %}[assistant]<|to|>self<|say|>{{ m.thinking }}<|end|>{% endif %}[assistant]"
    "{% if m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}<|to|>tools.{{ last.name }}<|say|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|to|>user<|say|>{{ m.content }}</s>{% endif %}"
    "{% elif m.role == 'tool' %}{{ raise_exception('no call') if not last.name }}[{{ last.name }}]{{ m.content }}"
    "<|end|>{% else %}[{{ m.role }}]{{ m.content }}<|end|>{% endif %}"
)
# The prompt opens the reasoning in another way than a turn with none is written.
EMPTY_BLOCK = _chat(
    "[{{ m.role }}]{{ '<think></think>' if m.role == 'assistant' and '</think>' not in m.content }}{{ m.content }}</s>",
    "[assistant]<think>\n",
)
STRIPS_REASONING = _chat("[{{ m.role }}]{{ m.content.split('</think>')[-1] }}</s>", "[assistant]<think>\n")
# A turn ends with the token of the next role.
NEXT_ROLE = _chat("<|{{ m.role }}|>{{ m.content }}" + _CALLS, "<|assistant|>")
TWO_CLOSERS = _chat("[{{ m.role }}]{{ m.content }}{{ '<|done|>' if m.role == 'assistant' }}<|end|>")
SPECIAL = ["<|to|>", "<|say|>", "<|call|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|done|>"]
