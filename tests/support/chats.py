"""Random chats, and a check of their trained text against a template's own rendering. It uses no code of Oarlock's."""

import itertools
import json
import re
from importlib.util import find_spec
from pathlib import Path

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
# The tokens that end a reply and a turn of calls, by the start of a template's name. The first that matches counts.
ENDS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),  # noqa: RUF001
    ("gemma4", "diffusion_gemma"): ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    ("idefics", "smolvlm"): ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("</assistant>",),
    "llama3": ("<|eot_id|>",),
    ("llava", "mistral"): ("</s>",),
    "muse": ("<|eot|>",),
    "olmo3": ("</s>", "<|im_end|>"),
    ("phi3", "phi4_mini"): ("<|end|>",),
    "": ("<|im_end|>",),
}
_CONTROL = re.compile(r"<[|｜][^<>'\" ]+>|<[a-z_]+\|>|<(?:start|end)_of_[a-z]+>|</assistant>")  # noqa: RUF001
_THINKING = re.compile(r"</?think>|<\|channel>thought|<channel\|>|\[/?THINK\]")
_WORD = re.compile(r"[a-z]+\d+z")
_OPTIONS = list(itertools.product(("field", "given", "inline"), *[(False, True)] * 5))
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {"owner": {"type": "string", "description": "Whose."}}},
        },
    }
    for name in ("tide", "moon")
]


def ends_of(path):
    return next(ends for start, ends in ENDS.items() if path.name.startswith(start))


def control_tokens(source):
    return sorted(set(_CONTROL.findall(source)))


def draw_chat(random, exchanges, plain=False):
    """Returns messages as users store them. Every text is a word of its own, such as `said3z`."""
    numbers = itertools.count()

    def word(kind):
        return f"{kind}{next(numbers)}z"

    def reply(content, **more):
        how = None if plain else random.choice([None, None, "inline", "reasoning_content", "thinking", "reasoning"])
        if how == "inline":
            content = f"<think>\n{word('thought')}\n</think>\n\n{content or ''}"
        elif how:
            more[how] = word("thought")
        return {"role": "assistant", "content": content, **more}

    def call():
        arguments = {word("key"): word("value")} | random.choice([{}, {"owner": None}, {word("key"): [word("value")]}])
        as_given = random.choice([arguments, json.dumps(arguments)])
        return {"type": "function", "function": {"name": random.choice(["tide", "moon"]), "arguments": as_given}}

    first = None if plain else random.choice([None, "system", "developer"])
    chat = [{"role": first, "content": word("rule")}] if first else []
    uses_tools = not plain and random.random() < 0.6
    for _ in range(exchanges):
        chat.append({"role": "user", "content": word("asked")})
        for _ in range(random.choice([0, 1, 1, 2]) if uses_tools else 0):
            calls = [call() for _ in range(random.choice([1, 1, 2]))]
            chat.append(reply(random.choice([None, "", "", word("said")]), tool_calls=calls))
            chat += [{"role": "tool", "content": word("result")} for _ in calls]
        chat.append(reply(word("said"), **random.choice([{}, {"tool_calls": None}])))
    return chat, TOOLS if uses_tools else None


def words_in(value):
    return _WORD.findall(json.dumps(value).replace("\\n", " "))


def _spellings(chat):
    """Yields the chat in each of the ways in which some template wants it."""
    for option in list(_OPTIONS):
        reasoning, as_system, as_text, null, ids, parts = option
        spelled, unanswered, numbers = [], [], itertools.count(1)
        for message in chat:
            new = {"role": message["role"], "content": message["content"] or ""}
            if as_system and new["role"] == "developer":
                new["role"] = "system"
            thought = next((each for each in words_in(message) if each.startswith("thought")), None)
            is_inline = "</think>" in new["content"]
            if thought and not (is_inline and reasoning == "given"):
                new["content"] = new["content"].rpartition("</think>\n\n")[2]
                if reasoning == "inline":
                    new["content"] = f"<think>\n{thought}\n</think>\n\n{new['content']}"
                else:
                    new |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought)
            for given in message.get("tool_calls") or ():
                arguments = given["function"]["arguments"]
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                function = given["function"] | {"arguments": json.dumps(arguments) if as_text else arguments}
                call = {"type": "function", "function": function} | ({"id": f"call{next(numbers):05d}"} if ids else {})
                new.setdefault("tool_calls", []).append(call)
                unanswered.append(call)
            if new["role"] == "tool":
                call = unanswered.pop(0)
                new |= {"name": call["function"]["name"]} | ({"tool_call_id": call["id"]} if ids else {})
            if null and "tool_calls" in new and not new["content"]:
                new["content"] = None
            elif parts:
                new["content"] = [{"type": "text", "text": new["content"]}]
            spelled.append(new)
        try:
            yield spelled
        except GeneratorExit:  # It matched, so it is the first to be tried next time.
            _OPTIONS.insert(0, _OPTIONS.pop(_OPTIONS.index(option)))
            raise


def _bare(text):
    return re.sub(r"\s|thought\d+z", "", _THINKING.sub("", text))


def assert_trained_rightly(render, ends, chat, tools, texts, omitted):
    """`texts` are (text, spans), and `render` is the template's own, which returns "" where it raises."""
    turns = [(text[:start], text[start:end]) for text, spans in texts for start, end in spans]
    indices = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    assert len(turns) == len(indices)
    for index, (prompt, said) in zip(indices, turns, strict=True):
        context = (index, prompt, said)
        [end] = [each for each in ends if said.endswith(each)]
        assert not any(each in said.removesuffix(end) for each in ends), context
        for word in words_in(chat[index]):
            assert word in said or (word.startswith("thought") and "reasoning" in omitted), (word, *context)
        assert said.count("owner") == json.dumps(chat[index]).count("owner"), context
        assert not {*_WORD.findall(said)} - {*words_in(chat[index])}, context
        for earlier in chat[:index]:
            is_dispensable = ("thought", "said") if earlier.get("tool_calls") else ("thought",)
            assert all(word in prompt for word in words_in(earlier) if not word.startswith(is_dispensable)), context

        called = [call["function"]["name"] for each in chat[:index] for call in each.get("tool_calls") or ()]
        for name, before in zip(called, re.findall(r"\dz((?:(?!\dz).)*)result\d", prompt, re.DOTALL), strict=True):
            assert set(re.findall("tide|moon", before)) <= {name}, context  # If a result names a function, its own.

        # Reasoning is opened at most once and then closed, and only reasoning is inside.
        last_told = max(prompt.rfind(word) + len(word) for word in words_in(chat[index - 1]))
        parts = _THINKING.split(prompt[last_told:] + said)
        tags = ["/" in tag or tag == "<channel|>" for tag in _THINKING.findall(prompt[last_told:] + said)]
        assert tags in ([], [True], [False, True]), context
        assert not tags or all(word.startswith("thought") for word in _WORD.findall(parts[-2])), context

        def is_the_templates(spelled, index=index, prompt=prompt, said=said, end=end):
            if not (given := render(spelled[:index], True, tools)).startswith(prompt):
                return False
            written = render(spelled[: index + 1], False, tools)
            # A prompt that turns reasoning off is not the one for a turn that reasons.
            is_prompted = prompt == given or ("thought" in said and _bare(given) == _bare(prompt))
            # What follows the message before it is the template's own text, but for reasoning that it takes out.
            own = written[max(written.rfind(word) + len(word) for word in words_in(chat[index - 1])) :]
            bridge = _bare(prompt[last_told:])  # noqa: B023
            turn = _bare(own) + end
            ours = _bare(said.removesuffix(end)) + end
            # The template may leave out the end of its own prompt.
            return is_prompted and any(turn.startswith(bridge[:n] + ours) for n in range(len(bridge), -1, -1))

        assert any(map(is_the_templates, _spellings(chat))), context
