"""Writes the tiny random Whisper in tests/fixtures/speech, a sound, and what transformers makes of that.

Usage: python scripts/make_speech_fixture.py

A fixture that exists is left as it is. Needs torch and transformers 5.
"""

import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, WhisperConfig, WhisperFeatureExtractor
from transformers import WhisperForConditionalGeneration as Whisper

ROOT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "speech"
CONTROL = "endoftext startoftranscript en de fr translate transcribe startofprev nospeech notimestamps"
IDS = {name: 256 + index for index, name in enumerate(CONTROL.split())}
MELS = 16
SECONDS = 2
# More tokens than one call of the decoder takes.
PROMPT = "A prompt that is long enough to be read in two chunks by the decoder."
TOKENS = 24
SEED = 36
LEAST_LEAD = 0.6


def make_tokenizer() -> Any:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in IDS])
    return tokenizer


def make_model() -> Any:
    torch.manual_seed(SEED)
    ends = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256, "decoder_start_token_id": 257}
    config = WhisperConfig(
        vocab_size=256 + len(IDS) + 50 * SECONDS + 1,
        num_mel_bins=MELS,
        d_model=16,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=24,
        decoder_ffn_dim=24,
        max_source_positions=50 * SECONDS,
        max_target_positions=160,
        tie_word_embeddings=False,
        begin_suppress_tokens=None,
        **ends,
    )
    model = Whisper(config).eval()
    for name, parameter in model.named_parameters():
        # Large embeddings keep it from saying one token over and over.
        size = 0.05 if name.endswith("bias") else 2.0 if "decoder.embed" in name else 0.35
        parameter.add_(size * torch.randn(parameter.shape))
    # It must be sure of its tokens, or each window would be tried again.
    model.proj_out.weight.mul_(16)
    model.generation_config = GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": IDS[name] for name in ("en", "de", "fr")},
        task_to_id={name: IDS[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        # Only printable ASCII is left of the text.
        suppress_tokens=[*range(94, 256), *range(257, config.vocab_size - 50 * SECONDS - 1)],
        max_initial_timestamp_index=10,
        **ends,
    )
    return model


def make_sound() -> Any:
    """A rising tone that swells three times, as 16-bit samples."""
    time = np.arange(24000) / 16000
    tone = np.sin(2 * np.pi * (200 + 1500 * time) * time) * (0.3 - 0.25 * np.cos(4 * np.pi * time))
    return (32767 * tone).astype("<i2")


def expect(model: Any, tokenizer: Any, sound: Any) -> dict[str, Any]:
    extractor = WhisperFeatureExtractor(feature_size=MELS, chunk_length=SECONDS)
    features = extractor(sound / 32768, sampling_rate=16000, return_tensors="pt").input_features
    times = list(range(IDS["notimestamps"] + 1, model.config.vocab_size))
    barred = model.generation_config.suppress_tokens + times
    leads: list[float] = []

    def greedy(**settings: Any) -> Any:
        settings |= {"max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_scores": True}
        scores = torch.cat(model.generate(features, suppress_tokens=barred, **settings).scores).topk(2)
        leads.extend((scores.values[:, 0] - scores.values[:, 1]).tolist())
        return scores.indices[:, 0].tolist()

    prompt = torch.tensor([IDS["startofprev"], *tokenizer.encode(f" {PROMPT}").ids])
    expected = {
        "language": CONTROL.split()[int(model.detect_language(features)) - 256],
        "detected": greedy(task="transcribe"),
        "translated": greedy(language="de", task="translate"),
        "prompt": PROMPT,
        "prompted": greedy(language="fr", task="transcribe", prompt_ids=prompt),
    }
    assert min(leads) > LEAST_LEAD, "two scores are so near that fp16 may swap them; choose another SEED"
    return expected


def main() -> None:
    if ROOT.exists():
        return
    folder = ROOT / "whisper"
    model, tokenizer, sound = make_model(), make_tokenizer(), make_sound()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text())) + "\n")
    with wave.open(str(ROOT / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(sound.tobytes())
    (ROOT / "expected.json").write_text(json.dumps(expect(model, tokenizer, sound)) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main()
