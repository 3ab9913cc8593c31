"""Says in words what the rounds show, and which setting to change."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from tiffin.bench.load import BROKEN_STREAM, NO_ANSWER, Outcome

_BATCHED = 1.2  # A batch that is this many times a lone client's holds other requests' items too.
_NEARLY = 0.9
_FELL = 0.75  # A fall to this share of the best rate is more than a busy machine's noise.
_FEW_ANSWERS = 5
_REMEDIES = {
    503: "Send fewer at a time, or raise TIFFIN_MAX_QUEUE, which also makes answers later.",
    504: "Send fewer at a time, or raise TIFFIN_REQUEST_TIMEOUT.",
}


def findings(model: dict[str, Any], outcomes: dict[int, Outcome], repeats: bool) -> Iterator[str]:
    """Yields the findings. `outcomes` is keyed by rising client count; `repeats` says if inputs were sent twice."""
    yield from _troubles(outcomes)
    if tokens := sum(each.tokens for each in outcomes.values()):
        length = tokens / sum(len(each.first_token_seconds) for each in outcomes.values())
        yield f"An answer had {length:.1f} tokens on average. Longer answers spend less of their time in prefill."
    # A round that was partly turned away says little about batching.
    judged = {clients: each for clients, each in outcomes.items() if each.batch_sizes and not _overloaded(each)}
    if 1 in judged and (len(judged) > 1 or len(outcomes) == 1):
        yield _batching(model, judged)
        yield from _tuning(model, judged)
    elif any(each.latencies and not each.batch_sizes for each in outcomes.values()):
        yield "The answers did not say how they were batched. A proxy may drop X-Batch-Size, or hide /stats."
    if repeats and model.get("generation_path") in ("native", "paged"):
        yield "Prompts were sent again and found in the cache, which flatters the rates. Use a longer file."


def _overloaded(outcome: Outcome) -> bool:
    return bool(outcome.failures.keys() & _REMEDIES.keys())


def _batching(model: dict[str, Any], outcomes: dict[int, Outcome]) -> str:
    most, limit = max(outcomes), model["max_batch_size"]
    lone, crowd = outcomes[1], outcomes[most]
    alone, together = fmean(lone.batch_sizes), fmean(crowd.batch_sizes)
    if limit == 1:
        return "Batching is off, because TIFFIN_MAX_BATCH_SIZE is 1. Unset it."
    if model.get("batch_sharing") == "none" and model["custom_code"]:
        return (
            "Nothing is batched: the model's own code takes one request at a time. Give it a tiffin_batch method or "
            "array hooks, or raise WORKERS."
        )
    if model.get("batch_sharing") == "none":
        return "Nothing is batched, because this model cannot give the same answers in a batch. Try more WORKERS."
    if most == 1:
        return "Only a lone client was timed, so this does not show whether requests are batched."
    if together >= _BATCHED * alone:
        held = f"with {most} clients a request's pass held {together:.1f} items, against {alone:.1f} alone"
        return _gain(model, outcomes, held)
    if alone >= _NEARLY * limit:
        return f"Each request fills a pass of {limit} by itself. To batch several, raise TIFFIN_MAX_BATCH_SIZE."
    if most <= 2 * model["workers"] or median(crowd.queue_ms) < median(crowd.compute_ms):
        return (
            "Requests ran alone, because few ever waited together. Try more --clients; to hold sparse requests for "
            "each other, set TIFFIN_MAX_WAIT_MS."
        )
    if model.get("batch_sharing") == "equal":
        return "Requests waited but ran alone: this model batches only inputs of equal size, with equal parameters."
    return (
        "Requests waited but ran alone: one fills a pass by itself, as a long text or a list does, or their "
        "parameters rule out batching, as a seed does. No setting changes that."
    )


def _gain(model: dict[str, Any], outcomes: dict[int, Outcome], held: str) -> str:
    gain = max(each.throughput for each in outcomes.values()) / outcomes[1].throughput
    if gain < _BATCHED:
        return (
            f"Requests are batched: {held}. But that gains little here, because one request nearly fills the machine, "
            "or something else is using it."
        )
    slowed = ", which TIFFIN_MAX_WAIT_MS holds back" if model["max_wait_ms"] else ""
    return f"Batching works: {held}. The best rate was {gain:.1f} times a lone client's{slowed}."


def _tuning(model: dict[str, Any], outcomes: dict[int, Outcome]) -> Iterator[str]:
    most, limit = max(outcomes), model["max_batch_size"]
    best, answers = max(each.throughput for each in outcomes.values()), max(each.rate for each in outcomes.values())
    enough = min(clients for clients, each in outcomes.items() if each.throughput >= _NEARLY * best)
    alone, together = fmean(outcomes[1].batch_sizes), fmean(outcomes[most].batch_sizes)
    if outcomes[most].throughput < _FELL * best and together >= _BATCHED * (
        at_best := fmean(outcomes[enough].batch_sizes)
    ):
        yield f"The rate fell as passes grew. Try a lower TIFFIN_MAX_BATCH_SIZE, near {round(at_best)}."
    elif 1 < limit < most and alone < _NEARLY * limit <= together:
        yield f"Passes are full at {limit} items. Try a higher TIFFIN_MAX_BATCH_SIZE."
    if enough == most > 1:
        yield f"The rate was still rising at {most} clients."
    elif enough < most and answers >= _FEW_ANSWERS:
        yield (
            f"Past {enough} at a time, more clients only wait longer. To refuse a request that would wait over a "
            f"second, set TIFFIN_MAX_QUEUE={max(enough, round(answers))}."
        )
    wait = model["max_wait_ms"]
    if wait and median(outcomes[1].queue_ms) >= wait >= median(outcomes[1].latencies) * 1000 / 4:
        yield f"A lone request spends {wait:g} ms waiting for others. Lower TIFFIN_MAX_WAIT_MS if that matters."
    if model["device"] == "cpu" and "TIFFIN_ENGINE" in (model.get("engine_reason") or ""):
        yield "TIFFIN_ENGINE has chosen the engine. Unset it to get the fastest that passes its check."
    if model["engine"] == "numba" and model["precision"] == "auto":
        yield "For a higher rate, try TIFFIN_PRECISION=int8, which moves the answers a little."


def _troubles(outcomes: dict[int, Outcome]) -> Iterator[str]:
    for status in sorted({status for each in outcomes.values() for status in each.failures}):
        count = sum(each.failures[status] for each in outcomes.values())
        reason = next(each.reasons[status] for each in outcomes.values() if status in each.reasons)
        what = {NO_ANSWER: "no answer", BROKEN_STREAM: "an error in the stream"}.get(status, status)
        remedy = _REMEDIES.get(status, "")
        yield f"{count} of the requests got {what}. The first: {reason.rstrip('.')}. {remedy}".rstrip()
    clients, last = list(outcomes.items())[-1]
    if last.abandoned:
        yield (
            f"{last.abandoned} of the requests were still waiting when the round of {clients} ended, so its "
            "figures are rough, and no more clients were tried. Give it more --seconds."
        )
    elif any(0 < len(each.latencies) < _FEW_ANSWERS for each in outcomes.values()):
        yield "Some rounds had only a few answers. Give them more --seconds."
