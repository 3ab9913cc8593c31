"""Each generation path gives transformers' tokens on tiny models, or gives way to the next path."""

import itertools
import json
import sys
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.helpers.completions import choices, completion, prompts
from tests.helpers.families import GENERAL, NATIVE, NO_GROUPS, PAGED
from tests.helpers.language import Reference, tiny_language_model
from tests.support import Loaded, close_to
from tiffin.engines.cpu import support
from tiffin.engines.generation import paths
from tiffin.engines.torch.paged import TorchDecoder

OLD_LIBRARY = transformers.__version__.startswith("4.")


def test_a_failed_paths_cache_is_freed_before_the_next_is_sized(tmp_path, monkeypatch):
    forward, plan_cache = TorchDecoder.forward, paths.plan_cache
    caches, held = [], []

    def wrong_forward(network, packed):
        logits = forward(network, packed)
        caches.extend(map(weakref.ref, network._caches.values()))
        return -logits

    def watched_plan_cache(*given):
        held.append(sum(cache() is not None for cache in caches))
        return plan_cache(*given)

    monkeypatch.setattr(TorchDecoder, "forward", wrong_forward)
    monkeypatch.setattr(paths, "plan_cache", watched_plan_cache)
    info = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM"), tiffin_engine="torch").info
    assert info["generation_path"] == "general"
    assert caches and held == [0, 0]


def assert_like_transformers(folder, path, **settings):
    """Sends staggered requests to a cache that is too small for them all, and then sends them again."""
    model, reference = Loaded(folder, **settings), Reference(folder)
    assert model.info["generation_path"] == path, model.info["engine_reason"]
    cases = list(zip(prompts(70, 1, 33, 17, 5), (25, 30, 12, 30, 20), strict=True))
    wanted = [reference.tokens(ids, count) for ids, count in cases]
    for _ in range(2):
        work, replies = model.work()
        for number, (ids, count) in enumerate(cases):
            work.submit(number, completion(ids, count, details=True, decoder_input_details=number == 2))
            work.step()
        while work.delay() is not None:
            work.step()
        for number, (ids, _) in enumerate(cases):
            (choice,) = replies[number][0].result
            assert choice.ids == wanted[number]
            whole = ids + choice.ids
            scored = [token.logprob for token in (*choice.prompt[1:], *choice.tokens)]
            right = reference.logprobs(whole)[range(len(whole) - 1), whole[1:]]
            assert scored == close_to(right[0 if number == 2 else len(ids) - 1 :], 2e-3)
        assert max(each.requests for each in model.passes) > 1
    return model


@pytest.mark.parametrize("name", NATIVE)
def test_the_native_step(name, tmp_path):
    if name == "gemma3_text" and OLD_LIBRARY:
        pytest.skip("this version misnames Gemma 3's base model, so it takes the paged path")
    class_name, changes = NATIVE[name]
    assert_like_transformers(tiny_language_model(tmp_path, class_name, torch.bfloat16, **changes), "native")


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_the_native_step_with_other_weights_and_a_tight_cache(dtype, tmp_path):
    folder = tiny_language_model(tmp_path, "LlamaForCausalLM", dtype)
    model = assert_like_transformers(folder, "native", tiffin_kv_cache_mb=0.06)
    assert model.handler.engine.report().preemptions


@pytest.mark.skipif(OLD_LIBRARY, reason="Gemma 3 takes the paged path there")
def test_gemmas_scale_is_exact_in_a_beam_search_too(tmp_path):
    class_name, changes = NATIVE["gemma3_text"]
    model, (ids,) = Loaded(tiny_language_model(tmp_path, class_name, torch.bfloat16, **changes)), prompts(30)
    assert model.info["generation_path"] == "native"
    assert choices(model, [completion(ids, 8, num_beams=2)])[0].ids == Reference(tmp_path).tokens(ids, 8, num_beams=2)


@pytest.mark.parametrize("engine", ["auto", "torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_windows_let_a_sequence_outgrow_what_the_cache_would_hold(engine, tmp_path):
    class_name, changes = NATIVE["gemma3_text"]
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    tiny_language_model(tmp_path, class_name, **{**changes, **layers}, max_position_embeddings=512)
    # The cache has 30 blocks of one layer, which would be 160 tokens if each layer kept them all.
    model = Loaded(tmp_path, tiffin_engine=engine, tiffin_kv_cache_mb=30 / 512, tiffin_max_batch_size=2)
    assert model.info["generation_path"] != "general" and model.info["max_total_tokens"] == 256
    cases, reference = prompts(236, 100), Reference(tmp_path)
    got = choices(model, [completion(ids, 20) for ids in cases])
    assert [each.ids for each in got] == [reference.tokens(ids, 20) for ids in cases]


@pytest.mark.skipif(OLD_LIBRARY, reason="this version has no Qwen3.5")
def test_a_hybrid_model_repeats_a_step_that_failed_halfway_and_reuses_a_chats_turn(tmp_path):
    class_name, changes = PAGED["qwen3_5"]
    model, reference = Loaded(tiny_language_model(tmp_path, class_name, **changes)), Reference(tmp_path)
    passes = itertools.count()

    def run_out_of_memory(_module, given):
        if given[0].shape[1] > 1 and next(passes) % 3 == 0:
            raise torch.OutOfMemoryError("CUDA out of memory")

    hook = model.handler.path.model.model.norm.register_forward_pre_hook(run_out_of_memory)
    cases = prompts(45, 3, 20)
    wanted = [reference.tokens(ids, 12) for ids in cases]
    assert [each.ids for each in choices(model, [completion(ids, 12) for ids in cases])] == wanted
    turns = [cases[0] + wanted[0] + cases[1], cases[0][:-4] + cases[2]]  # The second rewrites the prompt's end.
    got = choices(model, [completion(ids, 6) for ids in turns])
    assert [each.ids for each in got] == [reference.tokens(ids, 6) for ids in turns]
    assert [each.cached_tokens for each in got] == [48, 32]
    hook.remove()
    assert choices(model, [completion(turns[0], 4, num_beams=2)])[0].ids == reference.tokens(turns[0], 4, num_beams=2)


@pytest.mark.skipif(OLD_LIBRARY, reason="this version unpacks the experts only to bfloat16")
def test_gpt_oss_as_published_with_mxfp4_experts(tmp_path, monkeypatch):
    # Without a card, this makes the library choose a kernel from the Hub, as it does with a CPU-only torch.
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.get_current_accelerator", lambda: None)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("a fetch"))
    class_name, changes = PAGED["gpt_oss"]
    tiny_language_model(tmp_path, class_name, torch.bfloat16, **changes, intermediate_size=32)
    weights, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in weights if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": {"quant_method": "mxfp4"}}))
    model, (ids,) = Loaded(tmp_path), prompts(40)
    assert model.info["generation_path"] == "paged", model.info["engine_reason"]
    assert "a mixture of experts and attention sinks" in model.info["engine_reason"]
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.float32}
    library = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    wanted = library.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, 40:].tolist()
    assert choices(model, [completion(ids, 12)])[0].ids == wanted


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in ("qwen3_5_moe", "qwen3_next"))) for x in PAGED]
)
def test_paged_attention_in_torch(name, tmp_path):
    if not hasattr(transformers, PAGED[name][0]):
        pytest.skip("this version has no such model")
    if name == "opt" and OLD_LIBRARY:
        pytest.skip("this version's OPT cannot leave logits out, so it takes the general path")
    class_name, changes = PAGED[name]
    folder = tiny_language_model(tmp_path, class_name, **changes)
    assert_like_transformers(folder, "paged", tiffin_engine="torch", tiffin_kv_cache_mb=0.2)


@pytest.mark.parametrize("name", GENERAL)
def test_the_general_path(name, tmp_path):
    if name in ("mamba", "phimoe") and OLD_LIBRARY:
        pytest.skip("for some of the prompts, this version's generate disagrees with its own forward pass")
    class_name, changes = GENERAL[name]
    assert_like_transformers(tiny_language_model(tmp_path, class_name, **changes), "general")


def test_the_general_path_keeps_to_its_budget_and_merges_cohorts(tmp_path):
    class_name, changes = GENERAL["xglm"]
    model = Loaded(tiny_language_model(tmp_path, class_name, **changes), tiffin_kv_cache_mb=0.2)
    reference, (work, replies) = Reference(tmp_path), model.work()
    cases, fullest, preemptions = prompts(2, 3, 4, 5, 6, 7), 0, 0
    for number in range(1000):
        if number < len(cases):
            work.submit(number, completion(cases[number], 80, ignore_eos=True))
        work.step() if work.delay() is not None else None
        report = model.handler.engine.report()
        fullest, preemptions = max(fullest, report.cache_used), preemptions + report.preemptions
    wanted = [reference.tokens(ids, 80, eos_token_id=-1, pad_token_id=0) for ids in cases]
    assert [replies[number][0].result[0].ids for number in range(len(cases))] == wanted
    assert 0.9 < fullest <= 1 and preemptions
    assert max(each.items for each in model.passes) > 2


def test_a_failure_on_the_general_path_harms_only_its_own_request(tmp_path):
    folder = tiny_language_model(tmp_path, "LlamaForCausalLM")
    model = Loaded(folder, hf_device="auto", hf_device_map="cpu")
    assert model.info["generation_path"] == "general"
    prompts, poison = ["Once upon a", "The tea is", "Zebra", "It was a"], model.handler.tokenizer.encode("Zebra")[0]

    def refuse_poison(_module, ids):
        if poison in ids[0]:
            raise RuntimeError("poisoned")

    alone = [model.replies([completion(prompt, 4, do_sample=False)])[0].result[0].text for prompt in prompts]
    model.handler.path.model.get_input_embeddings().register_forward_pre_hook(refuse_poison)
    replies = model.replies([completion(prompt, 4, do_sample=False) for prompt in prompts])
    assert "RuntimeError" in str(replies.pop(2).error)
    assert [reply.result[0].text for reply in replies] == alone[:2] + alone[3:]


def test_a_path_that_fails_its_check_gives_way(tmp_path, monkeypatch):
    forward = TorchDecoder.forward
    monkeypatch.setattr(TorchDecoder, "forward", lambda *given: -forward(*given))
    monkeypatch.setattr(support, "prepare_kernels", lambda _: 1 / 0)
    model = assert_like_transformers(tiny_language_model(tmp_path, "LlamaForCausalLM"), "general")
    assert "failed its check" in model.info["engine_reason"]


def test_longrope_does_not_switch_for_a_long_neighbour(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    changes = {"rope_scaling": scaling, "original_max_position_embeddings": 32, "head_dim": "unset"}
    model = Loaded(tiny_language_model(tmp_path, "Phi3ForCausalLM", **changes))
    reference, cases = Reference(tmp_path), prompts(8, 60, 26, 12)
    together = [each.ids for each in choices(model, [completion(ids, 14) for ids in cases])]
    assert together == [reference.tokens(ids, 14, use_cache=False) for ids in cases]
    assert max(each.items for each in model.passes) == 3


def test_a_list_keeps_nobody_out_of_the_general_path(tmp_path):
    model = Loaded(tiny_language_model(tmp_path, "BloomForCausalLM", **NO_GROUPS), tiffin_max_batch_size=4)
    work, replies = model.work()
    work.submit(0, completion("hi", 30, n=4))
    work.step()
    work.submit(1, completion("yo", 1))
    work.step()
    assert list(replies) == [1]
    while work.delay() is not None:
        work.step()
    assert [each.ids for each in replies[0][0].result] == [Reference(tmp_path).tokens("hi", 30)] * 4


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_streams_go_on_between_the_layers_of_a_librarys_pass(engine, tmp_path, monkeypatch):
    model = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM"), tiffin_engine=engine)
    monkeypatch.setattr(sys.modules["tiffin.handlers._llm.handler"], "_MAX_STALL_SECONDS", -1)
    reference, (work, replies) = Reference(tmp_path), model.work()
    work.submit(0, completion("a stream", 4))
    work.submit(1, completion("a search", 2, num_beams=2))
    work.step()
    assert replies[0][0].result[0].ids == reference.tokens("a stream", 4)
    assert replies[1][0].result[0].ids == reference.tokens("a search", 2, num_beams=2)
