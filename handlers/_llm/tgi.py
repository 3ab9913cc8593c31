"""Puts generated texts in the toolkit's shapes, with the details and stream events of Text Generation Inference."""

from typing import Any

from tiffin.messages import Choice, Token

from .chat import continues, is_chat
from .handler import GenerationRequest


def records(state: GenerationRequest, choices: list[Choice]) -> list[Any]:
    found = [_record(state, choice) for choice in choices]
    return found if state.single else [found[at : at + state.draws] for at in range(0, len(found), state.draws)]


class Events:
    """Makes an event for each token. Their texts join to the last event's `generated_text`, without the prompt."""

    def __init__(self, state: GenerationRequest) -> None:
        self._state = state
        self._whole = Choice(0, 0)

    def __call__(self, piece: Choice) -> dict[str, Any]:
        parameters, whole = self._state.parameters, self._whole
        whole.text, whole.ids = whole.text + piece.text, whole.ids + piece.ids
        (token,) = piece.tokens
        event = {"index": len(whole.ids), "token": _token(token), "generated_text": None, "details": None}
        if parameters.top_n_tokens:
            event["top_tokens"] = list(map(_token, token.top))
        if piece.finish:
            prompt = self._state.inputs[0][1]
            echo = prompt if parameters.return_full_text and isinstance(prompt, str) else ""
            event["generated_text"] = echo + whole.text
            if parameters.details:
                event["details"] = {**_summary(piece, len(whole.ids)), "input_length": piece.prompt_tokens}
        return event


def _record(state: GenerationRequest, choice: Choice) -> dict[str, Any]:
    parameters, (_, prompt) = state.parameters, state.inputs[choice.index // state.draws]
    text: Any = choice.text
    if state.echoes and is_chat(prompt):
        last = prompt[-1]
        if not continues(prompt, parameters):
            text = [*prompt, {"role": "assistant", "content": text}]
        elif isinstance(start := last.get("content") or "", str):
            text = [*prompt[:-1], {**last, "content": start + text}]
        else:
            text = [*prompt[:-1], {**last, "content": [*start, {"type": "text", "text": text}]}]
    elif state.echoes:
        text = prompt + text
    if parameters.return_tensors:
        return {"generated_token_ids": choice.prompt_ids + choice.ids}
    if not parameters.details and not parameters.decoder_input_details:
        return {"generated_text": text}
    details = {
        **_summary(choice, len(choice.ids)),
        "prefill": [{"id": each.id, "text": each.text, "logprob": each.logprob} for each in choice.prompt],
        "tokens": list(map(_token, choice.tokens)),
    }
    if parameters.top_n_tokens:
        details["top_tokens"] = [list(map(_token, token.top)) for token in choice.tokens]
    return {"generated_text": text, "details": details}


def _summary(choice: Choice, count: int) -> dict[str, Any]:
    ended = "stop_sequence" if isinstance(choice.stopped_by, str) else "eos_token"
    return {
        "finish_reason": "length" if choice.finish == "length" else ended,
        "generated_tokens": count,
        "seed": choice.seed,
    }


def _token(token: Token) -> dict[str, Any]:
    # Clients drop special tokens, and an end token may carry text that was held back.
    special = token.special and token.text in ("", token.raw.decode(errors="replace"))
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": special}
