"""The text tasks beyond classifiers and embeddings give the reference library's answers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiffin.handlers import _windows
from transformers import AutoTokenizer, pipeline

from tests.helpers import tiny_models
from tests.helpers.old_answers import old_answers
from tests.support import NER, SQUAD, T5, Loaded, as_json, assert_answers, close_to, refusal
from tiffin.messages import Request

MLM = "distilbert/distilbert-base-uncased"
QUIET = "It was a quiet day. "
STORY = (
    "The harbour town of Velmora opened its new library on Tuesday. The architect, Ines Duarte, spent six years on "
    "it. It holds ninety thousand books and a room for maps. The mayor said that it cost twelve million euros."
)
TABLE = {"City": ["Pune", "Oslo", "Lima"], "People": ["7", "1", "11"]}


def test_entities(loaded):
    cases = [
        ("Tom flew from Oslo to New York.", {}),
        (["Kowalczyk met José Álvarez 🙂", "nothing here"], {"aggregation_strategy": "average"}),
        (STORY, {"aggregation_strategy": "FIRST", "ignore_labels": ["LOC"]}),
        (STORY * 15, {"aggregation_strategy": "simple", "stride": 40}),
    ]
    reference = pipeline("ner", NER, device="cpu")
    assert_answers(loaded(NER), cases, [reference(x, **own) for x, own in cases])
    assert loaded(NER).info["engine"] == "numba"


@pytest.mark.parametrize("strategy", ["none", "simple", "first"])
def test_entities_past_the_first_window_are_found_once(loaded, strategy):
    found = loaded(NER).ask(QUIET * 150 + "Maria Keller visited Paris.", aggregation_strategy=strategy)
    spans = [(3000, 3005), (3006, 3012)] if strategy == "none" else [(3000, 3012)]
    assert [(each["start"], each["end"]) for each in found] == [*spans, (3021, 3026)]


def test_entities_of_an_empty_text_and_of_words(loaded):
    assert loaded(NER).ask(["", " "]) == [[], []]
    assert loaded(NER).ask(["Tom", "left"], is_split_into_words=True) == close_to([loaded(NER).ask("Tom left")])
    assert "'none', 'simple', 'first', 'average' or 'max'" in refusal(loaded(NER), "a", aggregation_strategy="foo")


@pytest.mark.parametrize("name", [NER, T5, "distilbert/distilgpt2"])
def test_a_text_read_in_pieces_has_the_whole_texts_tokens(monkeypatch, name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    monkeypatch.setattr(_windows, "_PIECE_CHARACTERS", 60)

    @given(st.lists(st.sampled_from(["a b", "Zoë is", "x, y", "東京 z", "unbelievably so", "l\nm n", "p  q r"])))
    def check(words):
        whole = tokenizer(" ".join(words), add_special_tokens=False, return_offsets_mapping=True)
        tokens = list(_windows.read_tokens(tokenizer, " ".join(words)))
        assert [(x.id, x.end) for x in tokens] == [
            (token, end) for token, (_, end) in zip(whole.input_ids, whole.offset_mapping, strict=True)
        ]

    check()


@pytest.mark.slow
def test_questions(loaded):
    cases = [
        ({"question": "Who designed it?", "context": STORY}, {}),
        ({"question": "What did it cost?", "context": STORY}, {"top_k": 4, "align_to_words": False}),
        ({"question": ["Where?", "When did it open?"], "context": STORY}, {"max_answer_len": 2}),
        ({"question": "Who won?", "context": "Zoë 🙂 slept."}, {"handle_impossible_answer": True, "top_k": 3}),
        ({"question": "How many books?", "context": QUIET * 90 + STORY}, {"top_k": 2}),
        ({"question": "How many books?", "context": QUIET * 9 + STORY}, {"max_seq_len": 48, "doc_stride": 16}),
        ([{"question": "Who?", "context": "Ana sang."}, {"question": "What?", "context": "It is a tin."}], {}),
    ]
    assert_answers(loaded(SQUAD), cases, old_answers("question-answering", SQUAD, cases))
    assert loaded(SQUAD).info["engine"] == "numba"


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("Who?", "an object with question and context"),
        ({"question": "", "context": "a"}, "question is empty"),
        ({"question": "Who?", "context": " "}, "holds no text"),
        ({"question": ["a", "b"], "context": ["c"]}, "2 questions but 1 contexts"),
        ({"question": "why " * 500, "context": "a"}, "no room for its context"),
    ],
)
@pytest.mark.slow
def test_a_bad_question_is_refused_with_its_cause(loaded, inputs, cause):
    assert cause in refusal(loaded(SQUAD), inputs)


@pytest.mark.parametrize("engine", ["onnx", "torch"])
@pytest.mark.slow
def test_masks(engine):
    cases = [
        ("The sky is [MASK].", {}),
        (["[MASK] is a city.", "A [MASK] sat on the old [MASK] by the door."], {"top_k": 2}),
        (["I walked my [MASK]."], {"targets": ["dog", "unbelievableness"]}),
    ]
    reference, model = pipeline("fill-mask", MLM, device="cpu"), Loaded(MLM, tiffin_engine=engine)
    assert_answers(model, cases, [reference(x, **own) for x, own in cases])
    assert "has no [MASK] in its first 512 tokens" in refusal(model, QUIET * 100 + "[MASK]", truncation=True)


def test_zero_shot(tiny):
    cases = [
        ("My card was charged twice.", {"candidate_labels": ["billing", "login trouble", "x"]}),
        ("My parcel has not arrived.", {"candidate_labels": ["billing", "delivery"]}),
        (["Goal!", "Shares fell."], {"candidate_labels": "sport, money", "multi_label": True}),
        (STORY, {"candidate_labels": ["books"], "hypothesis_template": "{{It}} is {}."}),
    ]
    reference = pipeline("zero-shot-classification", tiny("bart_nli"), device="cpu")
    model = Loaded(tiny("bart_nli"), "zero-shot-classification")
    assert model.info["engine"] == "onnx", model.info["engine_reason"]
    assert_answers(model, cases, [reference(x, **own) for x, own in cases])
    assert "'candidate_labels' is required" in refusal(model, "a")
    for template in ("none", "{:>999999999}", "{0.__class__}", "{} {}", "{", "{label}"):
        assert "hypothesis_template" in refusal(model, "a", candidate_labels="b", hypothesis_template=template)


def test_tables(tiny):
    cases = [
        ({"table": TABLE, "query": "Which is largest?"}, {}),
        ({"table": {"A": ["x"], "B": ["y z"]}, "query": ["What?", "And then?"]}, {}),
        ({"table": TABLE, "query": ["Where?", "How many there?"]}, {"sequential": True}),
    ]
    reference, model = pipeline("table-question-answering", tiny("tapas"), device="cpu"), Loaded(tiny("tapas"))
    wanted = [reference(**x, **own) for x, own in cases]
    assert wanted[0]["cells"]
    assert_answers(model, cases, wanted)
    rows = [{"City": city, "People": int(people)} for city, people in zip(*TABLE.values(), strict=True)]
    assert model.ask({"table": rows, "question": "Which is largest?"}) == close_to(wanted[0])
    assert model.replies([Request({"table": {"A": ["word"] * 1000}, "query": "What?"})])[0].truncated == 1
    assert "differ in length" in refusal(model, {"table": {"A": ["1"], "B": ["1", "2"]}, "query": "What?"})


GENERATING = {
    "summarization": [(STORY, {}), (STORY[:150], {}), ([STORY, STORY[60:]], {"max_new_tokens": 12, "min_length": 2})],
    "translation_en_to_fr": [("Hello.", {}), (["The book is red.", STORY], {}), ("I am here.", {"num_beams": 1})],
    "text2text-generation": [
        ("translate English to German: Thank you.", {"num_beams": 1}),
        (["cola sentence: He run.", f"summarize: {STORY}"], {"num_beams": 1}),
        ("translate English to German: The door is open.", {"num_beams": 3, "num_return_sequences": 2}),
        ("translate English to German: No.", {"num_beams": 3, "num_return_sequences": 2}),
        (["summarize: a b", "summarize: " + STORY], {"num_beams": 1, "encoder_no_repeat_ngram_size": 2}),
    ],
}


@pytest.mark.parametrize("task", GENERATING)
@pytest.mark.slow
def test_generated_text(loaded, task):
    assert_answers(loaded(T5, task), GENERATING[task], old_answers(task, T5, GENERATING[task]))


def test_every_paragraph_is_translated(loaded):
    model = loaded(T5, "translation_en_to_fr")
    paragraphs = [STORY[:62], "We came by train.", "It rained all day.", "Then we went home."]
    wanted = [each["translation_text"] for each in model.ask(paragraphs)]
    assert model.ask("\r\n\r\n".join(paragraphs), max_length=512) == [{"translation_text": "\r\n\r\n".join(wanted)}]


def test_a_cut_input_or_output_is_flagged(loaded):
    model = loaded(T5, "text2text-generation")
    short, long = "translate English to German: Thank you.", "summarize: " + STORY * 12
    requests = [Request(short), Request(long, {"max_new_tokens": 4, "truncation": True})]
    assert [(each.truncated, each.unfinished) for each in model.replies(requests)] == [(0, 0), (1, 1)]
    assert "limit of 2048 tokens" in refusal(model, STORY * 60)


def test_a_seed_repeats_a_sample_among_neighbours(loaded):
    model, sampled = loaded(T5, "text2text-generation"), {"do_sample": True, "temperature": 2, "max_new_tokens": 9}
    first, other, again = (
        as_json(reply) for reply in model.replies([Request(STORY, {**sampled, "seed": seed}) for seed in (1, 2, 1)])
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"custom_generate": "someone/code"}, "unknown parameter 'custom_generate'"),
        ({"generate_kwargs": {"num_beams": 10**6}}, "num_beams"),
        ({"forced_bos_token_id": 10**6}, "outside this model's vocabulary"),
        ({"num_beams": 1, "num_return_sequences": 2}, "num_return_sequences"),
        ({"src_lang": "en", "tgt_lang": "ja"}, "translation_en_to_de"),
    ],
)
def test_a_bad_generation_option_is_refused(loaded, parameters, cause):
    assert cause in refusal(loaded(T5, "translation_en_to_fr"), "Hello.", **parameters)


def test_translation_between_named_languages(tiny):
    from transformers import AutoModelForSeq2SeqLM

    folder = tiny("m2m100")
    network, model = AutoModelForSeq2SeqLM.from_pretrained(folder), Loaded(folder, "translation")
    cases, wanted = [], []
    for text, source, target in [("Hi", "eng_Latn", "fra_Latn"), ("Guten Tag", "deu_Latn", "fra_Latn")]:
        tokenizer = AutoTokenizer.from_pretrained(folder, src_lang=source)
        first = tokenizer.convert_tokens_to_ids(target)
        output = network.generate(**tokenizer(text, return_tensors="pt"), forced_bos_token_id=first, max_new_tokens=8)
        cases.append((text, {"src_lang": source, "tgt_lang": target, "max_new_tokens": 8}))
        wanted.append([{"translation_text": tokenizer.decode(output[0], skip_special_tokens=True)}])
    assert_answers(model, cases, wanted)
    assert "'tgt_lang' is required" in refusal(model, "Hi")
    assert "'xx' is not one of" in refusal(model, "Hi", tgt_lang="xx")


@pytest.mark.parametrize("engine", [pytest.param("onnx", marks=pytest.mark.slow), "torch"])
def test_an_adapter_with_a_head_of_its_own(tmp_path, engine):
    import peft
    from transformers import AutoModelForSequenceClassification

    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    base = tiny_models.save(tmp_path / "whole", "BertModel")
    adapted = peft.get_peft_model(AutoModelForSequenceClassification.from_pretrained(base, num_labels=3), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    scores = adapted(**tiny_models.tokenizer()("Green tea", return_tensors="pt")).logits.softmax(-1)[0].tolist()
    answer = Loaded(tmp_path / "adapter", tiffin_engine=engine).ask("Green tea", return_all_scores=True)
    assert [each["score"] for each in answer[0]] == close_to(scores)
