"""Times `anekit transcribe` on the CPU against faster-whisper, in turn, and watches its memory.

The sound is the LibriVox clips of Debian's pocketsphinx-testdata, over and over with pauses. Both sides are
greedy, write timestamps, are told the language, and do not see the text of earlier windows. Our time is that
of the whole command. The peer's leaves out starting Python and loading the model.
"""

import argparse
import json
import re
import sys
import tempfile
import time
import wave
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from measuring import measure, parse_arguments, spread

CLIPS = Path("/usr/share/pocketsphinx/test/data/librivox")
# Our weights, and the peer's type of computation.
FORMS = {"stored": "float32", "int8": "int8"}


def write_sound(path: Path, seconds: int) -> list[str]:
    """Gives the words that are said, as far as the clips' transcription has them."""
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (CLIPS / "transcription").read_text())
    said: list[str] = []
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        while sound.tell() < 16000 * seconds:
            for text, name in lines:
                with wave.open(str(CLIPS / f"{name}.wav")) as clip:
                    sound.writeframes(clip.readframes(clip.getnframes()) + bytes(2 * 16000))
                said += words(text)
    return said


def words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower().replace("mr.", "mister"))


def word_error_rate(said: list[str], text: str) -> float:
    return Levenshtein.distance(said, words(text)) / len(said)


def convert(model: str, folder: str) -> None:
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(model, copy_files=files).convert(folder, quantization="float32")
    print("null")


def time_peer(folder: str, sound: str, form: str, threads: str) -> None:
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type=form, cpu_threads=int(threads))
    started = time.perf_counter()
    segments, _ = model.transcribe(
        sound, language="en", beam_size=1, temperature=0, condition_on_previous_text=False
    )
    text = "".join(segment.text for segment in segments)
    print(json.dumps({"seconds": time.perf_counter() - started, "text": text}))


def add_own(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="openai/whisper-base", help="default: openai/whisper-base")
    parser.add_argument("--seconds", type=int, default=180, help="of sound to time; default: 180")


def main() -> None:
    arguments = parse_arguments(__doc__, add_own)
    if not CLIPS.is_dir():
        sys.exit(f"there is no {CLIPS}; install the package pocketsphinx-testdata")
    threads = str(arguments.threads)
    ours = [str(arguments.anekit), "transcribe", "--model", arguments.model, "--device", "cpu", "--json"]
    ours += ["--language", "en", "--threads", threads]
    with tempfile.TemporaryDirectory() as scratch:
        sound, converted = Path(scratch, "sound.wav"), f"{scratch}/converted"
        for minutes in (1, 10):
            write_sound(sound, 60 * minutes)
            print(f"peak MB for {minutes} min: {measure([*ours, str(sound)]).peak_mb:.0f}", flush=True)
        said = write_sound(sound, arguments.seconds)
        measure([sys.executable, __file__, "convert", arguments.model, converted])
        print("| Weights | anekit, s | faster-whisper, s | Ratio | Word error rates |")
        for weights, form in FORMS.items():
            own_times, peer_times = [], []
            for _ in range(arguments.rounds):
                own = measure([*ours, "--weights", weights, str(sound)])
                peer = measure([sys.executable, __file__, "peer", converted, str(sound), form, threads])
                own_times.append(own.seconds)
                peer_times.append(peer.result["seconds"])
            ratios = [peer / own for own, peer in zip(own_times, peer_times, strict=True)]
            errors = " and ".join(f"{word_error_rate(said, run.result['text']):.1%}" for run in (own, peer))
            times = f"{spread(own_times, 2)} | {spread(peer_times, 2)} | {spread(ratios, 2)}"
            print(f"| {form} | {times} | {errors} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["convert", *rest]:
            convert(*rest)
        case ["peer", *rest]:
            time_peer(*rest)
        case _:
            main()
