"""`tiffin.LLM` follows vLLM's offline interface."""

import asyncio
import gc
import json
import os
import subprocess
import sys

import psutil
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM

from benchmarks.servers import ROOT
from tests.helpers.completions import user
from tests.helpers.language import tiny_language_model
from tests.support import MINILM, SMOL, TEXTS, close_to
from tiffin import LLM, SamplingParams
from tiffin.llm.translation import model_sampling

PROMPTS = ["The capital of France is", "One, two,", "Water boils at"]


@pytest.fixture(scope="module")
def llm():
    return LLM(model=SMOL, dtype="bfloat16", max_num_batched_tokens=32768, max_model_len=200)


def greedy(**options):
    return SamplingParams(temperature=0, **options)


def test_outputs_come_in_order_with_their_own_parameters(llm, smol_reference, capsys):
    outputs = llm.generate(PROMPTS, [greedy(max_tokens=count) for count in (12, 2, 7)])
    for prompt, count, output in zip(PROMPTS, (12, 2, 7), outputs, strict=True):
        (generated,) = output.outputs
        assert (output.prompt, output.prompt_token_ids, output.finished) == (prompt, smol_reference.ids(prompt), True)
        assert (generated.text, generated.token_ids) == (
            smol_reference.text(prompt, count),
            smol_reference.tokens(prompt, count),
        )
        assert (generated.finish_reason, generated.stop_reason, generated.logprobs) == ("length", None, None)
    shown = capsys.readouterr().err
    assert "3/3" in shown and "input:" in shown and "output:" in shown


def test_sampling_and_stops(llm, smol_reference):
    sampling = SamplingParams(temperature=0.8, top_p=0.95, n=2, seed=1)
    first, again = llm.generate([PROMPTS[0]] * 2, sampling, use_tqdm=False)
    assert first.outputs == again.outputs and first.outputs[0].text != first.outputs[1].text
    assert [each.index for each in first.outputs] == [0, 1] and first.request_id != again.request_id

    ids = smol_reference.ids(PROMPTS[1])
    comma = smol_reference.tokens(ids, 2)[1]
    by_text, by_id = llm.generate(
        [{"prompt_token_ids": ids}, PROMPTS[1]], [greedy(stop=","), greedy(stop_token_ids=[comma])]
    )
    assert (by_text.prompt, by_text.outputs[0].text, by_text.outputs[0].stop_reason) == (None, " three", ",")
    assert (by_id.outputs[0].finish_reason, by_id.outputs[0].stop_reason) == ("stop", comma)


def test_a_models_sampling_defaults_are_read_as_vllm_reads_them(llm, tmp_path):
    assert llm.get_default_sampling_params() == SamplingParams()
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text('{"top_p": 0.5, "max_length": 99}')
    assert model_sampling([tmp_path, base]) == SamplingParams(top_p=0.5)
    config = {"do_sample": False, "num_beams": 4, "temperature": 0.6, "top_k": 20, "min_p": None, "max_new_tokens": 9}
    (base / "generation_config.json").write_text(json.dumps(config))
    assert model_sampling([tmp_path, base]) == SamplingParams(temperature=0.6, top_k=20, max_tokens=9)


@pytest.mark.slow
def test_no_sampling_params_means_the_models_own(tmp_path):
    tiny_language_model(tmp_path, "LlamaForCausalLM")
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "max_new_tokens": 21}')
    llm = LLM(tmp_path, max_model_len=-1)
    (own,), (given,) = llm.generate("Tea is"), llm.generate("Tea is", SamplingParams(ignore_eos=True))
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path).generate(torch.tensor([own.prompt_token_ids]))
    assert own.prompt_token_ids + own.outputs[0].token_ids == wanted[0].tolist()
    assert (len(own.outputs[0].token_ids), len(given.outputs[0].token_ids)) == (21, 16)


def test_logprobs(llm, smol_reference):
    (output,) = llm.generate(PROMPTS[0], greedy(max_tokens=2, logprobs=2, prompt_logprobs=0))
    (generated,), ids = output.outputs, output.prompt_token_ids
    wanted = smol_reference.logprobs(ids + generated.token_ids)
    best = wanted[len(ids) - 1].topk(2)
    assert {at: each.logprob for at, each in generated.logprobs[0].items()} == close_to(
        dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    )
    assert generated.cumulative_logprob == close_to(wanted[-3:-1].max(-1).values.sum().item())
    assert output.prompt_logprobs[0] is None
    assert {at: each.rank for at, each in output.prompt_logprobs[1].items()} == {
        ids[1]: 1 + int((wanted[0] > wanted[0, ids[1]]).sum())
    }


def test_a_chat_inside_a_running_loop_as_in_a_notebook(llm, smol_reference):
    async def cell():
        return llm.chat(chat, greedy(max_tokens=None))

    chat = user("What is the capital of Italy?")
    (output,) = asyncio.run(cell())
    assert (output.outputs[0].text, output.outputs[0].stop_reason) == (smol_reference.text(chat, 50), None)
    assert output.prompt == llm.get_tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert len(llm.chat([chat, chat], greedy(max_tokens=1))) == 2


def test_mistakes_are_named_and_leave_the_model_usable(llm):
    with pytest.raises(ValueError, match=r"prompt 1.*301 tokens.*200"):
        llm.generate(["a", "word " * 300], greedy(max_tokens=150))
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("a", SamplingParams(top_p=2))
    with pytest.raises(ValueError, match="3 prompts, but 1"):
        llm.generate(PROMPTS, [greedy()])
    with pytest.raises(ValueError, match="runs text-generation"):
        llm.embed("a")
    with pytest.raises(ValueError, match="tensor_parallel_size"):
        LLM(SMOL, tensor_parallel_size=2)
    with pytest.raises(TypeError, match="enable_lora"):
        LLM(SMOL, enable_lora=True)
    assert llm.generate([]) == [] and len(llm.generate("a")[0].outputs[0].token_ids) <= 16


def test_a_model_that_cannot_load(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(RuntimeError, match=r"config\.json"):
        LLM(tmp_path)


def test_embeddings_and_the_end_of_the_runner():
    before = set(psutil.Process().children())
    llm, reference = LLM(model=MINILM, runner="pooling"), SentenceTransformer(MINILM, device="cpu")
    texts = [f"{at} {text}" for at in range(25) for text in TEXTS] + ["long " * 600]
    with pytest.raises(ValueError, match=f"more than {reference.max_seq_length} tokens"):
        llm.embed(texts[-2:])
    outputs = llm.embed(texts, truncate_prompt_tokens=-1)
    assert [each.outputs.embedding for each in outputs] == close_to(reference.encode(texts))
    assert outputs[0].prompt_token_ids == reference.tokenizer.encode(texts[0])
    (runner,) = set(psutil.Process().children()) - before
    del llm
    gc.collect()
    assert not runner.is_running()


def test_max_model_len_holds_for_embeddings():
    llm, reference = LLM(model=MINILM, max_model_len=8), SentenceTransformer(MINILM, device="cpu")
    text = "Green tea is picked in spring, and dried on the same day"
    with pytest.raises(ValueError, match="more than 8 tokens"):
        llm.embed(text)
    with pytest.raises(ValueError, match="from 1 to 8"):
        llm.embed(text, truncate_prompt_tokens=9)
    for given, length in ((-1, 8), (5, 5)):
        reference.max_seq_length = length
        (output,) = llm.embed(text, truncate_prompt_tokens=given)
        assert (output.outputs.embedding, len(output.prompt_token_ids)) == (close_to(reference.encode(text)), length)


@pytest.mark.slow
def test_a_script_among_modules_of_the_same_names(tmp_path):
    for name in ("handlers", "env", "service"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "script.py").write_text(
        "import sys, env, handlers\n"
        "from tiffin import LLM\n"
        f"print(LLM({MINILM!r}).embed('tea')[0].outputs.hidden_size, handlers.MINE, env.MINE)\n"
        "print({'torch', 'bentoml', 'transformers'} & sys.modules.keys())"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("384 True True\nset()\n", 0), done.stderr
