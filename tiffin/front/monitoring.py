"""The routes that tell an operator whether the server is up, what it runs, and whether it batches."""

from collections import defaultdict
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from tiffin import __version__, metrics
from tiffin.front.context import RequestContext, json_route
from tiffin.front.gateway import Gateway
from tiffin.front.siblings import FROZEN, REFUSING


async def health(http: HttpRequest) -> Response:
    """200 once requests are answered, and otherwise 503."""
    state = http.app.state.gateway.pinned_state
    return PlainTextResponse("Ok") if state == "ready" else PlainTextResponse(state, 503, {"Retry-After": "1"})


@json_route()
async def info(context: RequestContext) -> dict[str, Any]:
    """The model, its task and engine, and an example request. `?model=NAME` waits until that one is loaded."""
    gateway = context.gateway
    status = await gateway.poller.known_status()
    name, loaded = status.model_id, status.loaded or {}
    if (asked := context.http.query_params.get("model")) or context.pin:
        client = await gateway.client_for(asked) if asked else context.client
        name, loaded = client.name, await client.description()
    states = {each: state for each, state in status.listed.items() if each == name or not context.pin}
    return {
        "status": gateway.pinned_state,
        "version": __version__,
        "model_id": name,
        "max_batch_size": status.max_batch_size,
        **{key: value for key, value in loaded.items() if key != "parameter_schema"},  # /docs.json has the schema.
        "workers": status.workers,
        "max_wait_ms": status.max_wait_ms,
        **({"models": states} if status.listed else {}),
    }


def toolkit_gauges(gateway: Gateway) -> str:
    """Writes the toolkit's gauges. They are read at each scrape, because a freeze ends by the clock."""
    gateway.publish_guards()
    admission, status, siblings = gateway.admission, gateway.poller.status, gateway.siblings
    queued = admission.queued
    computing = min(queued, status.computing if status else 0)
    accepting = admission.accepting and not siblings.total(REFUSING)
    gauges = (
        ("inf_accepting", "Whether new requests are taken", accepting),
        ("inf_auto_frozen", "Whether the latency guard sees an overload", bool(siblings.total(FROZEN))),
        ("inf_queue_size", "Accepted requests that are not in a running pass", queued - computing),
        ("inf_batch_current_size", "Requests in the running passes", computing),
    )
    return "".join(f"# HELP {name} {text}\n# TYPE {name} gauge\n{name} {value:d}\n" for name, text, value in gauges)


@json_route()
async def stats(context: RequestContext) -> dict[str, Any]:
    """Batch sizes and waits since the start, of all models or of the one in the path."""
    gateway, client = context.gateway, context.client
    model = client.name if context.pin else ""
    # Served apart, each service has only its own metrics.
    totals = defaultdict(float, {**metrics.totals(model), **await gateway.model.call("totals", model=model)})
    if client is not gateway.default:  # Only the default model's requests pass the dispatcher.
        totals["bentoml_service_adaptive_batch_size_sum"] = 0

    def mean(histogram: str, scale: float = 1) -> float:
        return round(scale * totals[f"{histogram}_sum"] / (totals[f"{histogram}_count"] or 1), 2)

    padding = totals["tiffin_padding_tokens_total"]
    numbers = {
        "requests": int(totals["tiffin_queue_seconds_count"]),
        "items": int(totals["tiffin_batch_items_sum"]),
        "forward_passes": int(totals["tiffin_batch_items_count"]),
        "mean_items_per_pass": mean("tiffin_batch_items"),
        "mean_requests_per_pass": mean("tiffin_batch_requests"),
        "mean_calls_per_dispatch": mean("bentoml_service_adaptive_batch_size"),
        "mean_queue_ms": mean("tiffin_queue_seconds", 1000),
        "queue_seconds": round(totals["tiffin_queue_seconds_sum"], 6),
        "mean_compute_ms": mean("tiffin_compute_seconds", 1000),
        "padding_percent": round(100 * padding / (padding + totals["tiffin_input_tokens_total"] or 1), 1),
    }
    if drafted := totals["tiffin_draft_tokens_total"]:
        numbers["draft_tokens"] = int(drafted)
        numbers["accepted_draft_percent"] = round(100 * totals["tiffin_accepted_draft_tokens_total"] / drafted, 1)
    status = await gateway.poller.known_status()
    described = client.described or {}
    return {"summary": _summary(numbers, {"max_batch_size": status.max_batch_size, **described}), **numbers}


def _summary(numbers: dict[str, float], model: dict[str, Any]) -> str:
    if not numbers["forward_passes"]:
        return "No request has reached the model yet."
    if model["max_batch_size"] == 1:
        return "Nothing is batched, because TIFFIN_MAX_BATCH_SIZE is 1."
    if model.get("batch_sharing") == "none":
        return "Nothing is batched, because this model cannot give the same answers in a batch."
    items, requests = numbers["mean_items_per_pass"], numbers["mean_requests_per_pass"]
    if items < 1.2:
        return (
            f"Requests have mostly run alone ({items:.1f} items per forward pass); batches form when "
            "requests of similar length overlap, or when TIFFIN_MAX_WAIT_MS holds them for each other."
        )
    return (
        f"Batching works: a forward pass holds {items:.1f} items from {requests:.1f} requests on average, "
        f"and {numbers['padding_percent']:.0f}% of its tokens are padding."
    )
