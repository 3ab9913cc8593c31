"""How each family marks its reasoning, and what it writes on the way to an answer or a call."""

from dataclasses import dataclass, replace
from typing import Literal

from tiffin.engines.generation.answers.calls import OPENERS

# A prompt leaves the model free to reason, inside its reasoning, just after it, or inside an answer to continue.
Start = Literal["open", "reasoning", "after_reasoning", "answer"]


@dataclass(frozen=True)
class Markup:
    opener: str
    closer: str
    after_closer: str = ""
    before_answer: str = ""
    before_call: str = ""
    reasons: bool = True  # The chat template knows of reasoning, so the model may reason before a constrained answer.
    special_tokens: tuple[str, ...] = ()  # The parser needs these besides the opener and the closer.

    @property
    def has_channels(self) -> bool:
        return bool(self.before_answer)

    def start(self, prompt_end: str, continued: str | None) -> Start:
        """Says where the prompt leaves off. `continued` is the text of a message that the model goes on with."""
        if continued is not None:
            return "reasoning" if continued.rfind(self.opener) > continued.rfind(self.closer) else "answer"
        if prompt_end.rstrip().endswith(self.opener):
            return "reasoning"
        return "after_reasoning" if prompt_end.rstrip().endswith(self.closer) and not self.has_channels else "open"


_THINK_TAGS = Markup("<think>", "</think>", after_closer="\n\n")
_GPT_OSS = Markup(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after_closer="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    before_call="<|channel|>commentary<|message|>",
    special_tokens=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"),
)
_BY_SIGN = {
    "<|channel>": Markup("<|channel>thought", "<channel|>", special_tokens=("<|channel>",)),  # This is Gemma 4's.
    "[THINK]": Markup("[THINK]", "[/THINK]"),  # This is Mistral's.
    "think>": _THINK_TAGS,
}


def markup_of(template_source: str) -> Markup:
    """Finds the markup in a chat template. Many tuned models write <think> though their template does not name it."""
    if "<|channel|>" in template_source:
        return _GPT_OSS
    markup = next((each for sign, each in _BY_SIGN.items() if sign in template_source), None)
    opener = next((each for each in OPENERS if each in template_source and each != "<|python_tag|>"), "")
    return replace(markup or _THINK_TAGS, reasons=bool(markup), before_call=opener + "\n" * (opener == "<tool_call>"))
