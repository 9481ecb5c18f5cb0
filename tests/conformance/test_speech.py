"""Whisper on real speech: the LibriVox clips of Debian's pocketsphinx-testdata, against transformers.

ffmpeg writes the other formats, and espeak-ng speaks German.
"""

import functools
import io
import json
import re
import shutil
import subprocess
import wave
from pathlib import Path

import anekit
import numpy as np
import openai
import pytest
import torch
from rapidfuzz.distance import Levenshtein
from safetensors.numpy import load_file, save_file
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

from command import BINARY, attempt
from openai_schema import validate
from serving import client, serve

FOLDER = Path("/usr/share/pocketsphinx/test/data/librivox")
if not FOLDER.is_dir():
    pytest.skip("needs the package pocketsphinx-testdata", allow_module_level=True)
CLIPS = sorted(FOLDER.glob("*.wav"))
SAID = re.findall("<s> (.*) </s>", (FOLDER / "transcription").read_text())
# A word that only this clip has.
MARKS = ["dashwood", "young", "selfish", "married", "even"]
TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"


def samples(path):
    with wave.open(str(path)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2")


def save(path, sound):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.asarray(sound).astype("<i2").tobytes())
    return path


def convert(source, path, *flags):
    subprocess.run(["ffmpeg", "-loglevel", "error", "-i", source, *flags, path], check=True)
    return path


def words(text):
    return re.findall("[a-z]+", text.lower().replace("mr.", "mister"))


def error_rate(said, heard):
    return Levenshtein.distance(words(said), words(heard)) / len(words(said))


def transcribe(*arguments, model=TINY, device="cpu"):
    finished = attempt("transcribe", *arguments, "--model", model, "--device", device, "--json")
    assert finished.returncode == 0, finished.stderr
    return [json.loads(line) for line in finished.stdout.splitlines()]


@functools.cache
def theirs(name):
    return WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)


@functools.cache
def greedy(name, path, prompt=None, **settings):
    processor, model = theirs(name)
    features = processor(samples(path) / 32768, sampling_rate=16000, return_tensors="pt").input_features
    if prompt:
        settings["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    # PyTorch's threads spin, and take ten times as long if other work has a core.
    torch.set_num_threads(1)
    tokens = model.generate(features, **settings)[0]
    return processor.tokenizer.decode(tokens, skip_special_tokens=True, decode_with_timestamps=True).strip()


@pytest.mark.parametrize("mels", [80, 128])
def test_features(mels, tmp_path, figure):
    whole_window = save(tmp_path / "long.wav", np.concatenate([samples(clip) for clip in CLIPS * 2]))
    worst = 0
    for path in [*CLIPS, whole_window]:
        written = subprocess.check_output([Path(BINARY).parent / "examples/speech_features", path, str(mels)])
        extracted = WhisperFeatureExtractor(feature_size=mels)(samples(path) / 32768, sampling_rate=16000)
        worst = max(worst, abs(np.frombuffer(written, "<f4") - extracted.input_features[0].ravel()).max())
    figure(f"{worst:.1e} from transformers'")
    assert worst < 1e-3


@pytest.mark.parametrize("name", [TINY, BASE, "openai/whisper-tiny.en"])
def test_cpu_gives_the_greedy_text_of_transformers(name):
    results = transcribe(*CLIPS, model=name)
    assert [result["text"] for result in results] == [greedy(name, clip) for clip in CLIPS]
    assert {result["language"] for result in results} == {"en"}


@pytest.mark.parametrize("name", [TINY, BASE])
def test_timestamps_are_those_of_transformers(name, tmp_path):
    joined = save(tmp_path / "joined.wav", np.concatenate([samples(clip) for clip in CLIPS]))
    paths = [*CLIPS, joined]
    for path, result in zip(paths, transcribe(*paths, "--timestamps", "on", model=name), strict=True):
        timed = re.findall(r"<\|([\d.]+)\|>([^<]+)<\|([\d.]+)\|>", greedy(name, path, return_timestamps=True))
        expected = [
            (float(start), min(float(end), result["duration"]), text.strip()) for start, text, end in timed
        ]
        assert [tuple(segment.values()) for segment in result["segments"]] == expected


@pytest.mark.parametrize("chip", ["m1", "m4"])
@pytest.mark.parametrize("name", [TINY, BASE])
def test_sim_is_as_right_and_compiles_one_plan(name, chip, tmp_path, monkeypatch, figure):
    monkeypatch.setenv("ANEKIT_CACHE_DIR", str(tmp_path))
    results = transcribe(*CLIPS, "--chip", chip, model=name, device="sim")
    ours = error_rate(" ".join(SAID), " ".join(result["text"] for result in results))
    reference = error_rate(" ".join(SAID), " ".join(greedy(name, clip) for clip in CLIPS))
    figure(f"word error rate {ours:.1%}, and transformers' {reference:.1%}")
    assert abs(ours - reference) <= 0.02
    assert not any(result["warnings"] for result in results)
    assert len(list(tmp_path.glob("plan-*"))) == 1


@pytest.mark.parametrize("chip", ["m1", "m4"])
def test_the_engine_does_the_work_in_few_dispatches(chip, tmp_path):
    entries = json.loads(attempt("compile", BASE, "-o", tmp_path, "--chip", chip, "--json").stdout)["entries"]
    assert {name: entry["dispatches"] for name, entry in entries.items()} == {
        "encode": 2,
        "prefill": 2,
        "decode": 2,
    }
    assert all(entry["engine_mac_fraction"] >= 0.99 for entry in entries.values())


@pytest.mark.parametrize("guard", ["on", "off"])
def test_small_values_spread_over_many_frames_are_not_lost(guard, tmp_path):
    """Turbo's are so small that unscaled, its first attention to the sound is a quarter off."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/speech/whisper", tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    for name in weights:
        if "encoder_attn.v_proj" in name:
            weights[name] = weights[name] / 1024
        if "encoder_attn.out_proj.weight" in name:
            weights[name] = weights[name] * 1024
    save_file(weights, tmp_path / "model.safetensors")
    found = json.loads(attempt("verify", tmp_path, "--device", "sim", "--guard", guard, "--json").stdout)
    errors = [layer["error"] for layer in found["layers"] if layer["op"] == "attention"]
    assert len(errors) == 5 and max(errors) < 0.02


def joined(order, pauses):
    """The clips one after another, and the second at which each starts."""
    parts = [
        np.pad(samples(CLIPS[index]), (0, int(16000 * pause)))
        for index, pause in zip(order, pauses, strict=True)
    ]
    return np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])]) / 16000


def test_ten_minutes_lose_and_repeat_nothing_and_are_the_same_as_mp3(tmp_path):
    order = list(range(5)) * 21
    path = save(tmp_path / "long.wav", joined(order, [1] * len(order))[0])
    mp3 = convert(path, tmp_path / "long.mp3", "-ar", "44100", "-ac", "2")
    expected = words(" ".join(greedy(BASE, CLIPS[index]) for index in order))
    for result in transcribe(path, mp3, model=BASE):
        assert result["duration"] > 600
        assert words(result["text"]) == expected


def test_uneven_pauses_and_noise_keep_each_sentence_at_its_time(tmp_path):
    random = np.random.default_rng(0)
    order = random.integers(0, 5, 30)
    sound, starts = joined(order, random.uniform(0.3, 8, len(order)))
    (result,) = transcribe(save(tmp_path / "long.wav", sound + random.normal(0, 50, len(sound))), model=BASE)
    found = [(word, part) for part in result["segments"] for word in words(part["text"]) if word in MARKS]
    assert [word for word, _ in found] == [MARKS[index] for index in order]
    for (_, part), start, index in zip(found, starts, order, strict=True):
        assert part["start"] < start + len(samples(CLIPS[index])) / 16000 and part["end"] > start


def test_silence_and_steady_noise_give_no_text(tmp_path):
    hiss = np.random.default_rng(0).normal(0, 1, 960_000)
    paths = [save(tmp_path / f"{level}.wav", level * hiss) for level in (0, 1, 40, 2000)]
    for result in transcribe(*paths, model=BASE):
        assert (result["text"], result["segments"], result["duration"]) == ("", [], 60)


@pytest.fixture(scope="module")
def german(tmp_path_factory):
    folder = tmp_path_factory.mktemp("german")
    # The model must be sure of this robot's words, or it would try again at a higher temperature.
    sentence = "Guten Morgen. Ich habe eine Frage."
    subprocess.run(["espeak-ng", "-v", "de", "-s", "140", "-w", folder / "raw.wav", sentence], check=True)
    return convert(folder / "raw.wav", folder / "german.wav", "-ar", "16000")


def test_language_translation_and_prompt(german):
    (result,) = transcribe(german, model=BASE)
    assert (result["language"], result["text"]) == ("de", greedy(BASE, german))
    (result,) = transcribe(german, "--translate", "--language", "German", model=BASE)
    assert result["text"] == greedy(BASE, german, task="translate", language="de")
    prompt = "Mister Jon Dashwoode"
    (result,) = transcribe(CLIPS[0], "--prompt", prompt, model=BASE)
    assert prompt in result["text"] and result["text"] == greedy(BASE, CLIPS[0], prompt)


FORMATS = {
    "six.wav": "-ac 6 -ar 48000 -c:a pcm_s24le",
    "float.wav": "-c:a pcm_f32le",
    "phone.wav": "-ar 8000 -c:a pcm_mulaw",
    "high.flac": "-ar 96000",
    "tagged.mp3": "-ar 44100 -ac 2",
    "untagged.mp3": "-q:a 5 -write_xing 0",
    "index-last.m4a": "-ar 48000 -ac 2",
    "index-first.m4a": "-movflags faststart",
    "lossless.m4a": "-c:a alac",
    "vorbis.ogg": "-ar 22050",
    "apple.aiff": "",
    "apple.caf": "",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    return {name: convert(CLIPS[0], folder / name, *flags.split()) for name, flags in FORMATS.items()}


def piped(content):
    command = [BINARY, "transcribe", "-", "--model", TINY, "--device", "cpu"]
    return subprocess.run(command, input=content, capture_output=True, check=False)


def test_every_format_gives_the_same_words(files):
    for result in transcribe(*files.values()):
        assert words(result["text"]) == words(SAID[0]), result["file"]
        assert 7.1 <= result["duration"] < 7.25, result["file"]


def test_standard_input(files):
    of_unknown_length = subprocess.check_output(["ffmpeg", "-v", "error", "-i", CLIPS[0], "-f", "wav", "-"])
    for content in [
        of_unknown_length,
        *(files[name].read_bytes() for name in ("tagged.mp3", "index-last.m4a")),
    ]:
        assert words(piped(content).stdout.decode()) == words(SAID[0])
    cut = piped(CLIPS[0].read_bytes()[:100_000])
    assert cut.returncode == 2 and b"standard input: it is truncated" in cut.stderr


def test_files_that_were_joined_are_read_to_their_end(files, tmp_path):
    second = convert(CLIPS[1], tmp_path / "second.ogg")
    (tmp_path / "two.ogg").write_bytes(files["vorbis.ogg"].read_bytes() + second.read_bytes())
    (tmp_path / "two.mp3").write_bytes(files["tagged.mp3"].read_bytes() * 2)
    results = transcribe(tmp_path / "two.ogg", tmp_path / "two.mp3")
    assert [round(result["duration"]) for result in results] == [10, 14]


def test_a_damaged_packet_is_silence_with_a_note(files, tmp_path):
    content = bytearray(files["index-first.m4a"].read_bytes())
    content[-3000:-2000] = b"\xff" * 1000
    (tmp_path / "damaged.m4a").write_bytes(content)
    finished = attempt("transcribe", tmp_path / "damaged.m4a", "--model", TINY, "--device", "cpu")
    assert finished.returncode == 0 and "Dashwood" in finished.stdout
    assert "s of damaged sound" in finished.stderr


def test_bad_files_are_named_with_their_cause(files, tmp_path):
    causes = {
        "empty.wav": "it is empty",
        "text.wav": "not sound in a known format",
        "voice.opus": "it is Opus",
    }
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("Only some words.\n" * 100)
    convert(CLIPS[0], tmp_path / "voice.opus")
    for name, path in files.items():
        # An MP3 without a tag does not say how long it is.
        if name != "untagged.mp3":
            (tmp_path / name).write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
            causes[name] = "truncated|cut short"
    finished = attempt(
        "transcribe", *(tmp_path / name for name in causes), "--model", TINY, "--device", "cpu"
    )
    assert (finished.returncode, finished.stdout) == (2, "")
    for line, (name, cause) in zip(finished.stderr.splitlines(), causes.items(), strict=True):
        assert re.match(f"error: .*{name}: .*({cause})", line), line


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles(form, tmp_path):
    path = save(tmp_path / "talk.wav", joined(range(5), [1] * 5)[0])
    (result,) = transcribe(path, "--output", tmp_path / f"talk.{form}")
    command = ["ffprobe", "-v", "error", "-show_packets", "-of", "json", tmp_path / f"talk.{form}"]
    cues = json.loads(subprocess.check_output(command))["packets"]
    times = [(cue["pts"] / 1000, (cue["pts"] + cue["duration"]) / 1000) for cue in cues]
    assert len(times) > 2 and times == [(segment["start"], segment["end"]) for segment in result["segments"]]


def test_python():
    model = anekit.Transcriber(TINY, device="cpu")
    expected, sound = greedy(TINY, CLIPS[1]), samples(CLIPS[1])
    content = CLIPS[1].read_bytes()
    stereo = np.stack([sound, sound], axis=1)
    for audio in (
        CLIPS[1],
        str(CLIPS[1]),
        content,
        io.BytesIO(content),
        sound,
        sound / 32768,
        stereo,
        stereo.T,
    ):
        assert model.transcribe(audio).text == expected
    seen = []
    transcript = model.transcribe(np.repeat(sound, 3), sample_rate=48000, on_segment=seen.append)
    assert (transcript.language, transcript.duration, transcript.segments) == ("en", 2.99, seen)
    assert transcript.to_srt() == f"1\n00:00:00,000 --> 00:00:02,990\n{expected}\n\n"
    for audio, keywords, cause in [
        (b"", {}, "it is empty"),
        (np.zeros(0), {}, "no samples"),
        (np.zeros((100, 100)), {}, "of shape"),
        (None, {}, "must be a file"),
        (CLIPS[1], {"sample_rate": 8000}, "its own rate"),
        (sound, {"sample_rate": 10}, "sample rate must be"),
        (sound, {"language": "Klingon"}, "does not know the language"),
    ]:
        with pytest.raises(anekit.InputError, match=cause):
            model.transcribe(audio, **keywords)
    assert anekit.verify(TINY, audio=CLIPS[1], device="sim").ok
    assert anekit.estimate(TINY, inputs=CLIPS[1]).fields["decode"]["dispatches"] == 2


@pytest.fixture(scope="module")
def server():
    with serve("--transcribe", BASE, "--max-upload", 3_000_000) as running:
        yield running


def test_the_openai_client_transcribes(server, files, german):
    audio, expected = client(server).audio, greedy(BASE, CLIPS[0])
    create = functools.partial(audio.transcriptions.create, model="whisper-base", file=CLIPS[0])
    assert validate("CreateTranscriptionResponseJson", create().to_dict())["text"] == expected
    assert create(model="whisper-1", file=files["tagged.mp3"], language="en", temperature=0).text == expected
    assert create(response_format="text") == f"{expected}\n"
    assert create(response_format="srt") == f"1\n00:00:00,000 --> 00:00:07,100\n{expected}\n\n"
    assert create(response_format="vtt") == f"WEBVTT\n\n00:00:00.000 --> 00:00:07.100\n{expected}\n\n"
    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
    validate("CreateTranscriptionResponseVerboseJson", verbose.to_dict())
    assert (verbose.language, verbose.duration, verbose.segments[0].text) == ("en", 7.1, expected)
    assert "Dashwoode" in create(prompt="Mister Jon Dashwoode").text
    translated = audio.translations.create(model=BASE, file=german, response_format="verbose_json")
    validate("CreateTranslationResponseVerboseJson", translated.to_dict())
    assert translated.text == greedy(BASE, german, task="translate")
    assert [model.id for model in client(server).models.list()] == [BASE]


def test_a_stream_has_a_delta_for_each_window(server, tmp_path):
    path = save(tmp_path / "talk.wav", joined(list(range(5)) * 2, [1] * 10)[0])
    *deltas, done = client(server).audio.transcriptions.create(model=BASE, file=path, stream=True)
    assert len(deltas) >= 2 and "".join(event.delta for event in deltas) == done.text
    assert (done.type, done.text.count("Dashwood")) == ("transcript.text.done", 2)


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"file": ("a.wav", b"")}, 400, "`file`: it is empty"),
        ({"file": ("a.wav", b""), "stream": True}, 400, "`file`: it is empty"),
        ({"file": ("a.wav", CLIPS[0].read_bytes()[:50_000])}, 400, "it is truncated"),
        ({"file": ("a.mp3", b"Only some words.")}, 400, "not sound in a known format"),
        ({"file": ("a.wav", bytes(3_000_001))}, 413, "--max-upload"),
        ({"language": "xx"}, 400, "does not know the language"),
        ({"temperature": 3}, 400, "`temperature` must be"),
        ({"response_format": "diarized_json"}, 400, "`response_format` must be"),
        ({"response_format": "srt", "stream": True}, 400, "`stream` only gives text"),
        ({"timestamp_granularities": ["word"]}, 400, "words are not timed"),
        ({"include": ["logprobs"]}, 400, "`include` is not supported"),
        ({"model": "other"}, 404, "is not served here"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_server_names_what_is_wrong(server, fields, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        client(server).audio.transcriptions.create(**{"model": BASE, "file": CLIPS[1]} | fields)
    assert refusal.value.status_code == status


def test_a_body_that_is_no_form_is_refused(server):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    field = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\nHi\r\n'
    for body, headers, cause in [
        ({}, None, "must be multipart/form-data"),
        (field, form, "not a whole form"),
        (field + b"--b--\r\n", form, "`file` is required"),
        (field * 2 + b"--b--\r\n", form, "`prompt` is given twice"),
    ]:
        status, reply = server.ask("/v1/audio/transcriptions", body, headers)
        assert status == 400 and cause in reply["error"]["message"]
