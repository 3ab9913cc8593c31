"""Each task that hears or makes sound gives the reference library's answers."""

import io
import shutil
import sys

import av
import numpy as np
import pytest
import torch
import transformers
from transformers import pipeline

from tests.helpers.files import as_pcm, encoded, samples, wav
from tests.support import WAV2VEC2, WHISPER, Loaded, as_json, assert_answers, close_to, refusal
from tiffin.errors import StartupError
from tiffin.messages import Request

CLIPS = [as_pcm(samples(name)) for name in ("welcome.wav", "station.mp3", "german.mp3")]


def sent(sound, rate=16000):
    return encoded(wav(sound * (32768 / 32767), rate))


def compare(model, name, cases, sharing, rate=16000, **always):
    reference = pipeline(model.info["task"], name, device="cpu")
    wanted = [reference(sound, **{**always, **own}) for sound, own in cases]
    assert_answers(model, [(sent(sound, rate), own) for sound, own in cases], wanted, sharing=sharing)


def test_whisper(loaded):
    cases = [
        *((clip, {}) for clip in CLIPS),
        *((clip, {"return_timestamps": True}) for clip in CLIPS[:2]),
        (CLIPS[0], {"return_timestamps": "word"}),
        (CLIPS[2], {"return_timestamps": True, "return_language": True}),
        (CLIPS[2], {"generate_kwargs": {"task": "translate", "language": "german"}}),
        (CLIPS[1], {"num_beams": 2}),
    ]
    compare(loaded(WHISPER), WHISPER, cases, "any", num_beams=1)


def test_a_prompt_is_what_whisper_goes_on_from(loaded):
    reference, prompt = pipeline("automatic-speech-recognition", WHISPER, device="cpu"), "the train will leave"
    wanted = reference(CLIPS[1], num_beams=1, prompt_ids=reference.tokenizer.get_prompt_ids(prompt, "pt"))
    assert loaded(WHISPER).ask(sent(CLIPS[1]), prompt=prompt) == wanted != loaded(WHISPER).ask(sent(CLIPS[1]))


def test_german_stays_german_unless_asked(loaded):
    assert "keine Zeit" in loaded(WHISPER).ask(sent(CLIPS[2]))["text"]
    assert "time" in loaded(WHISPER).ask(sent(CLIPS[2]), task="translate")["text"]
    assert "time" in loaded(WHISPER).ask(sent(CLIPS[2]), forced_decoder_ids=[[1, 50261], [2, 50358]])["text"]
    assert "beside logprob_threshold" in refusal(loaded(WHISPER), sent(CLIPS[2]), no_speech_threshold=0.6)
    assert "does not know the language" in refusal(loaded(WHISPER), sent(CLIPS[2]), language="elvish")


@pytest.mark.parametrize("timestamps", [False, pytest.param("word", marks=pytest.mark.slow)])
def test_silence_and_hiss_have_no_words(loaded, timestamps):
    hiss = np.random.default_rng(0).normal(0, 0.003, 5 * 16000)
    hiss[40000:40100] = 0.5  # This is a click.
    requests = [
        Request(
            sent(hiss * loudness), {"return_timestamps": timestamps, "max_new_tokens": 8}, detailed=bool(timestamps)
        )
        for loudness in (0, 1)
    ]
    for answer in map(as_json, loaded(WHISPER).replies(requests)):
        assert (answer["text"], answer.get("segments", []), answer.get("words", [])) == ("", [], [])


def test_faint_speech_and_a_lone_syllable_are_not_taken_for_silence(loaded):
    sound = samples("meeting.flac")
    faint, syllable = loaded(WHISPER).ask([sent(sound * 0.003), sent(sound[1000:5000])])
    assert "send me the report" in faint["text"] and "Please" in syllable["text"]


@pytest.mark.slow
def test_a_language_without_spaces_has_times_for_its_characters(loaded):
    reference = pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    options = {"return_timestamps": "word", "generate_kwargs": {"language": "ja", "max_new_tokens": 12, "num_beams": 1}}
    reference.tokenizer.language = "japanese"  # return_language splits alike, but puts each time one token late
    wanted = reference(CLIPS[2], **options)["chunks"]
    assert len(wanted) > 4
    chunks = loaded(WHISPER).ask(sent(CLIPS[2]), **options)["chunks"]
    assert chunks == close_to(wanted)


def stitched(model, windows, timestamps):
    """Joins made-up windows of 30 s that start 20 s apart. A number in their text is a timestamp."""
    tokenizer, outputs = model.handler._tokenizer, []
    zero = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1
    for at, window in enumerate(windows):
        ids, times, now = [], [], 0
        for part in window.split():
            if part[0].isdigit():
                now = float(part)
                own = [zero + round(now * 50)] if timestamps else []
            else:
                own = tokenizer.encode(" " + part, add_special_tokens=False)
            ids, times = ids + own, times + [now] * len(own)
        heard = {"tokens": torch.tensor([ids]), "token_timestamps": torch.tensor([times])}
        outputs.append(heard | {"language": "<|en|>", "start": 20 * at, "seconds": 30, "left": 5 * bool(at)})
    return model.handler._decoded(outputs, timestamps, False)


@pytest.mark.parametrize("timestamps", [False, True, "word"])
@pytest.mark.parametrize(
    ("windows", "wanted"),
    [
        (  # The two break their sentences in different places.
            [
                "0 We met. 20 20 The train is 24 24 late again this week 29",
                "0 the train is late 5.5 5.5 again this week, sadly. 12",
            ],
            "We met. The train is late again this week, sadly.",
        ),
        (["0 We met. 10 22 Thank you. 24", "2 thank you. 4 15 Goodbye. 16"], "We met. Thank you. Goodbye."),
        (["0 We met. 10 22 Yes. 23", "2 Yes. 3 15 Goodbye. 16"], "We met. Yes. Goodbye."),
        (  # Each mishears the word at its edge.
            ["0 We left 19 19 before the last train to Lon 30", "0 For the last train to London had gone. 14"],
            "We left before the last train to London had gone.",
        ),
        (  # The overlap is music, and the common words were said twice.
            [
                "0 One of the best songs is coming up right after this. 15",
                "15 That was, they say, one of the oldest. 25",
            ],
            "One of the best songs is coming up right after this. That was, they say, one of the oldest.",
        ),
        (
            ["0 a b 20 20 c d e 30", "0 c d e 10 10 f 20 20 g h i", "0 g h 6 6 i j 12"],
            "a b c d e f g h i j",
        ),
    ],
)
def test_what_two_windows_have_heard_is_transcribed_once(loaded, windows, wanted, timestamps):
    result = stitched(loaded(WHISPER), windows, timestamps)
    assert result["text"].lower() == " " + wanted.lower()
    if timestamps:
        times = [time for chunk in result["chunks"] for time in chunk["timestamp"]]
        assert "".join(chunk["text"] for chunk in result["chunks"]) == result["text"] and times == sorted(times)


def test_a_sentence_across_two_windows_keeps_its_times_though_one_makes_up_its_end(loaded):
    windows = ["0 Hello. 5 21 We are nearly there" + " la" * 20 + " 30", "1 We are nearly there now. 9 12 Good. 13"]
    assert stitched(loaded(WHISPER), windows, True)["chunks"] == [
        {"text": " Hello.", "timestamp": [0, 5]},
        {"text": " We are nearly there now.", "timestamp": [21, 29]},
        {"text": " Good.", "timestamp": [32, 33]},
    ]


def long_recording():
    pause = np.zeros(5 * 16000, np.float32)
    parts = [samples("long.mp3"), pause, samples("station.mp3"), pause, samples("meeting.flac")]
    parts.append(np.zeros(max(16000, 69 * 16000 - sum(map(len, parts))), np.float32))
    return np.concatenate([*parts, CLIPS[0][:12800]])


@pytest.mark.parametrize("unit", [True, "word"])
@pytest.mark.slow
def test_a_long_recordings_times_run_in_order_near_those_of_the_librarys_sequential_mode(loaded, unit):
    sound = as_pcm(long_recording())
    chunks = loaded(WHISPER).ask(sent(sound), return_timestamps=unit)["chunks"]
    times = [time for chunk in chunks for time in chunk["timestamp"] if time is not None]
    assert times == sorted(times) and times[-1] <= len(sound) / 16000
    reference = pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    wanted = reference(sound, return_timestamps=unit, num_beams=1)["chunks"]

    def span(heard, mark):
        return next(chunk["timestamp"] for chunk in heard if mark in chunk["text"].lower())

    # The two break sentences in different places, so ours need only cover the middle of the library's.
    middles = {mark: np.mean(span(wanted, mark)) for mark in ("weekly", "manager", "august", "message", "station")}
    # The library misplaces the sentence after the second pause, but we know where it was put.
    before, own = len(samples("long.mp3")) + len(samples("station.mp3")) + 10 * 16000, len(samples("meeting.flac"))
    middles["report"] = (before + own / 2) / 16000
    for mark, middle in middles.items():
        start, end = span(chunks, mark)
        assert start - 1 <= middle <= end + 1 and end - start < 10, mark


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC2])
@pytest.mark.slow
def test_a_long_recording_is_heard_to_its_last_words(loaded, name):
    text = loaded(name).ask(sent(long_recording()))["text"].lower().strip(" .!")
    marks = [
        "weekly",
        "next month",
        "we expected",
        "your manager",
        "august",
        "a message",
        "your time",
        "station",
        "report",
    ]
    assert sorted(marks, key=text.index) == marks and {text.count(mark) for mark in marks} == {1}
    assert text.endswith("good morning" if name == WHISPER else "morning")


@pytest.mark.slow
def test_wav2vec2_base_batches_only_equal_lengths(loaded):
    cases = [(CLIPS[0], {}), (CLIPS[1][: len(CLIPS[0])], {"return_timestamps": "word"}), (CLIPS[1], {})]
    compare(loaded(WAV2VEC2), WAV2VEC2, cases, "equal")
    assert sorted(each.items for each in loaded(WAV2VEC2).passes) == [1, 2]


def test_ctc_with_a_mask(tiny):
    cases = [(CLIPS[0], {}), (CLIPS[1], {"return_timestamps": "char"}), (CLIPS[1], {"chunk_length_s": 2})]
    compare(Loaded(tiny("masked_ctc")), tiny("masked_ctc"), cases, "any")


def test_a_ctc_model_does_not_start_without_the_packages_for_its_language_model(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("masked_ctc"), tmp_path / "model")
    (folder / "language_model").mkdir()
    monkeypatch.setitem(sys.modules, "kenlm", None)
    with pytest.raises(StartupError, match="pip install kenlm pyctcdecode"):
        Loaded(folder)


def test_a_ctc_model_is_decoded_with_its_language_model(tiny, tmp_path):
    pytest.importorskip("kenlm")
    build = pytest.importorskip("pyctcdecode").build_ctcdecoder
    folder = shutil.copytree(tiny("masked_ctc"), tmp_path / "model")
    lines = ["\\data\\", "ngram 1=5", "ngram 2=1", "", "\\1-grams:"]
    lines += [f"-1\t{word}\t0" for word in ("<unk>", "<s>", "</s>", "A", "BE")]
    (tmp_path / "words.arpa").write_text("\n".join([*lines, "", "\\2-grams:", "-1\tA BE", "", "\\end\\", ""]))
    greedy = pipeline("automatic-speech-recognition", str(folder), device="cpu")
    letters = greedy.tokenizer.convert_ids_to_tokens(list(range(len(greedy.tokenizer))))
    decoder = build(letters, str(tmp_path / "words.arpa"))
    decoder.save_to_dir(str(folder))
    parts = {"tokenizer": greedy.tokenizer, "feature_extractor": greedy.feature_extractor, "decoder": decoder}
    reference = transformers.AutomaticSpeechRecognitionPipeline(greedy.model, device="cpu", **parts)
    cases = [(CLIPS[0][:16000], {}), (CLIPS[1][:24000], {"return_timestamps": "word", "chunk_length_s": 1})]
    wanted, model = [reference(sound, **own) for sound, own in cases], Loaded(folder)
    assert wanted[0] != greedy(cases[0][0])
    assert_answers(model, [(sent(sound), own) for sound, own in cases], wanted)
    assert "only for words" in refusal(model, sent(CLIPS[0]), return_timestamps="char")


def test_classification(tiny):
    cases = [(CLIPS[0], {}), (CLIPS[1], {"top_k": 2}), (CLIPS[2], {"function_to_apply": "sigmoid"})]
    model = Loaded(tiny("sound_classifier"))
    compare(model, tiny("sound_classifier"), cases, "any", top_k=5)
    long = sent(np.resize(CLIPS[0], 181 * 16000))
    assert "longer than 180 s" in refusal(model, long)
    cut, blip = Loaded(tiny("sound_classifier"), tiffin_auto_truncate=True).replies(
        [Request(long), Request(sent(CLIPS[0][:5]))]
    )
    assert (cut.truncated, blip.truncated, len(as_json(blip))) == (1, 0, 5)


def test_zero_shot_classification(tiny):
    cases = [(CLIPS[0], {"candidate_labels": ["speech", "a dog"]}), (CLIPS[1], {"candidate_labels": ["x", "y", "z"]})]
    compare(Loaded(tiny("clap")), tiny("clap"), cases, "any", rate=48000)


@pytest.mark.parametrize(
    ("name", "parameters", "axes"),
    [("vits", {"forward_params": {"speaker_id": 1}}, 2), ("musicgen", {"generate_kwargs": {"max_new_tokens": 8}}, 3)],
)
def test_sound_from_text(tiny, name, parameters, axes):
    texts = ["hello", "a much longer sentence", "so long"]
    reference = pipeline("text-to-audio", tiny(name), device="cpu")
    wanted = [{**x, "audio": np.array(x["audio"], ndmin=axes)} for x in (reference(y, **parameters) for y in texts)]
    tolerance = float(wanted[0]["audio"].std()) / 1000
    assert_answers(Loaded(tiny(name)), [(text, parameters) for text in texts], wanted, tolerance, "any")


def test_a_seed_repeats_a_voice(tiny):
    first, other, again = Loaded(tiny("noisy_vits")).replies([Request("hello", {"seed": seed}) for seed in (1, 2, 1)])
    assert as_json(first) == as_json(again) != as_json(other)


def test_music_cannot_stop_early_or_leave_its_codebook(loaded, tiny):
    model = loaded(tiny("musicgen"))
    for option in ({"max_time": 1e-6}, {"eos_token_id": 3}):
        assert "cannot stop early" in refusal(model, "hello", **option)
    for option in ({"forced_bos_token_id": 64}, {"decoder_start_token_id": 65}, {"bad_words_ids": [[999]]}):
        assert "vocabulary of 64" in refusal(model, "hello", **option)


def test_a_voice_that_the_model_lacks_is_refused(loaded, tiny):
    assert "less than 2" in refusal(loaded(tiny("vits")), "hello", speaker_id=99)


@pytest.mark.parametrize(
    ("accept", "codec"),
    [
        ("audio/wav", "pcm_s16le"),
        ("audio/flac", "flac"),
        ("audio/mpeg", "mp3"),
        ("audio/ogg", "opus"),
        ("audio/aac", "aac"),
    ],
)
def test_sound_comes_in_the_accepted_format(loaded, tiny, accept, codec):
    model, text = loaded(tiny("vits")), "a long text is spoken in pieces. " * 12
    sound = np.array(model.ask(text)["audio"][0])
    (reply,) = model.replies([Request(text, accept=accept)])
    with av.open(io.BytesIO(reply.result.data)) as container:
        assert container.streams.audio[0].codec.canonical_name == codec
    assert len(samples(reply.result.data)) == pytest.approx(len(sound), abs=2048)
    if codec in ("pcm_s16le", "flac"):
        assert samples(reply.result.data) == pytest.approx(sound, abs=1e-4)
