"""One request for text never stalls another, and frees its cache when its caller leaves."""

from contextlib import contextmanager

import pytest

from tests.helpers.completions import completion, prompts
from tests.helpers.language import tiny_language_model
from tests.support import GPT2, Loaded
from tiffin.config.settings import Settings
from tiffin.engines.torch.paged import TorchDecoder
from tiffin.errors import StartupError
from tiffin.messages import Request
from tiffin.runner.load import load_handler


def test_a_beam_search_stalls_nobody_and_ends_when_its_caller_leaves(loaded, gpt2_reference):
    model, exchanges = loaded(GPT2), []
    work, replies = model.work()
    work.submit(0, completion("The sea", 500, num_beams=2, min_new_tokens=500, do_sample=False))

    def exchange():
        exchanges.append(len(replies))
        if len(exchanges) == 2:
            work.submit(1, completion("I like", 3, do_sample=False))
        if replies:
            work.cancel(0)

    work._exchange_messages = exchange
    work.step()
    assert replies[1][0].result[0].text == gpt2_reference.text("I like", 3)
    assert exchanges == [0, 0, 0, 0, 1] and work.delay() is None


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_crash_in_any_prefill_chunk_would_be_blamed_on_its_request(overlaps, tmp_path, monkeypatch):
    folder = tiny_language_model(tmp_path, "LlamaForCausalLM", max_position_embeddings=1024)
    model, shown, blamed = Loaded(folder, tiffin_engine="torch"), [()], []
    work, replies = model.work()

    @contextmanager
    def focus(numbers):
        shown.append(numbers)
        yield
        shown.pop()

    def watched(network, step):
        if step.counts.max() > 1:  # This step holds a prefill chunk.
            blamed.append(0 in shown[-1])
        return forward(network, step)

    forward, work._generation._focus = TorchDecoder.forward, focus
    monkeypatch.setattr(TorchDecoder, "forward", watched)
    model.handler.path.batcher._overlaps = overlaps
    work.submit(0, completion(prompts(300)[0], 1))
    if not overlaps:  # Overlapped steps decode only on a GPU.
        work.submit(1, completion([30], 3, ignore_eos=True))
    while work.delay() is not None:
        work.step()
    assert blamed == [True] * 5
    assert replies[0][0].compute_seconds == pytest.approx(sum(each.seconds for each in model.passes))


def test_a_misspelt_task_is_refused_before_room_is_made():
    with pytest.raises(StartupError, match="is not supported"):
        load_handler(Settings(hf_model_id=GPT2, hf_task="juggling"), before_loading=pytest.fail)


def test_a_caller_who_leaves_frees_everything_at_once(loaded):
    work, _ = (model := loaded(GPT2)).work()
    work.submit(0, Request(["a"] * 5000, {"max_new_tokens": 50}))
    work.step()
    assert model.handler.engine.report().running == 64
    work.cancel(0)
    report = model.handler.engine.report()
    assert (report.running, report.waiting, report.cache_used, work.delay()) == (0, 0, 0, None)
