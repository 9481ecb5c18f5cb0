"""Speech to text."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import BinaryIO, Unpack

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array
from ._errors import InputError, warn_of
from ._options import Options, Path

# The shorter axis of an array is its channels, if it is at most this long.
_MOST_CHANNELS = 64


@dataclass(frozen=True)
class Segment:
    """About a sentence. Its times are in seconds. The last four fields describe its whole window."""

    start: float
    end: float
    text: str
    tokens: list[int] = field(repr=False)
    temperature: float = field(repr=False)
    avg_logprob: float = field(repr=False)
    compression_ratio: float = field(repr=False)
    no_speech_prob: float = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """The text of a sound."""

    text: str
    language: str | None
    """The code of the spoken language, or None if it was to be detected and nothing was said."""
    duration: float
    segments: list[Segment]
    warnings: list[str]
    _srt: str = field(repr=False)
    _vtt: str = field(repr=False)

    def to_srt(self) -> str:
        """As SubRip subtitles."""
        return self._srt

    def to_vtt(self) -> str:
        """As WebVTT subtitles."""
        return self._vtt

    def __str__(self) -> str:
        return self.text


class Transcriber:
    """A Whisper model, by Hugging Face id or folder, or from a compiled folder."""

    def __init__(self, model: Path = _native.DEFAULT_TRANSCRIBER, **options: Unpack[Options]) -> None:
        self._native = _native.Transcriber(model, dict(options))
        self.device = self._native.device
        self.languages = self._native.languages

    def transcribe(
        self,
        audio: Path | bytes | BinaryIO | ArrayLike,
        *,
        sample_rate: int | None = None,
        language: str | None = None,
        translate: bool | None = None,
        prompt: str | None = None,
        timestamps: bool | None = None,
        temperature: float | None = None,
        on_segment: Callable[[Segment], object] | None = None,
    ) -> Transcript:
        """Writes down a sound file, its content, or an array of samples at `sample_rate`, by default 16,000.

        `on_segment` gets each segment as it is made. The other keywords are the command line's flags.
        """
        own = {
            "language": language,
            "translate": translate,
            "prompt": prompt,
            "timestamps": timestamps,
            "temperature": temperature,
        }
        task = self._native.transcribe(_native_sound(audio, sample_rate), own)
        segments = []
        try:
            has_ended, fields = task.next()
            while not has_ended:
                for values in fields["segments"]:
                    segments.append(Segment(*values))
                    if on_segment is not None:
                        on_segment(segments[-1])
                has_ended, fields = task.next()
        finally:
            task.stop()
        warn_of(fields["warnings"])
        return Transcript(segments=segments, _srt=fields.pop("srt"), _vtt=fields.pop("vtt"), **fields)


def _native_sound(audio: object, sample_rate: int | None) -> Path | bytes | tuple[Array, int]:
    if isinstance(audio, io.TextIOBase):
        raise InputError('`audio` is open as text; open it with "rb"')
    if hasattr(audio, "read"):
        audio = audio.read()
    if isinstance(audio, bytearray | memoryview):
        audio = bytes(audio)
    if isinstance(audio, str | os.PathLike | bytes):
        if sample_rate is not None:
            raise InputError("a file has its own rate; drop `sample_rate`, or give an array of samples")
        return audio
    rate = 16_000 if sample_rate is None else sample_rate
    if not isinstance(rate, Integral) or not 0 <= rate < 1 << 32:
        raise InputError(f"`sample_rate` must be a whole number of samples a second, not {rate!r}")
    return _one_channel(audio), int(rate)


def _one_channel(audio: object) -> Array:
    """Integers are taken at the full scale of their type, as a WAV file has them."""
    samples = np.asarray(audio)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f":
        raise InputError(
            f"`audio` must be a file, its bytes, or samples as floats, int16 or int32, not {samples.dtype}"
        )
    if samples.ndim == 2 and 1 <= min(samples.shape) <= _MOST_CHANNELS:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    if samples.ndim != 1:
        raise InputError(f"`audio` is of shape {samples.shape}; give one recording, with or without channels")
    return samples.astype(np.float32)
