"""Training on chat data, against PEFT on conversations that are read one at a time."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from anekit import train
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from command import FIXTURES, anekit, with_long_context

LLAMA = FIXTURES / "models/llama"
# The fixture's template, with transformers' marks round what the assistant writes.
MARKED = (
    "{% for message in messages %}{{ bos_token + message.role + '\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content + eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [
    turns("Hi", "Hello there, how can I help?"),
    turns("2+2?", "4", "3+3?", "6"),
    [{"role": "system", "content": "Be brief."}, *turns("Sky?", "blue")],
    turns("a", "b"),
    turns("c", "d", "no reply"),
    turns("Name a fruit.", "A pear."),
    turns("é?", ""),
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mean_loss(model, examples):
    """The mean over the counted tokens of all the examples, each of which is read alone."""
    losses = []
    for tokens, counts in examples:
        logits = model(torch.tensor([tokens])).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none")
        losses.append(each[torch.tensor(counts[1:], dtype=torch.bool)])
    return torch.cat(losses).mean()


def marked(chats):
    tokenizer = AutoTokenizer.from_pretrained(LLAMA)
    encoded = tokenizer.apply_chat_template(chats, chat_template=MARKED, return_assistant_tokens_mask=True)
    return list(zip(encoded["input_ids"], encoded["assistant_masks"], strict=True))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("family", "choices"),
    [
        ("llama", []),
        (
            "mistral",
            ["--lora-modules", "q_proj,down_proj", "--lora-layers", 1, "--lora-alpha", 3, "--rslora"],
        ),
        ("gpt2", ["--lora-modules", "c_attn,attn.c_proj"]),
    ],
)
def test_twenty_steps_follow_peft(family, choices, tmp_path, figure):
    base = FIXTURES / "models" / family
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    # Each step holds all the data, in batches that have unequal numbers of answers' tokens.
    flags = ["--model", base, "--tokenizer", LLAMA, "--data", data, "--loss", "answers", "--device", "cpu"]
    flags += ["--lora", 4, *choices, "--seq", 64, "--batch", 2, "--accumulate", 4, "--validation", 0]
    anekit("train", *flags, "--out", tmp_path / "start", "--steps", 1, "--lr", 1e-30)
    anekit("train", *flags, "--out", tmp_path / "run", "--epochs", 20, "--lr", 0.01)
    ours = metrics(tmp_path / "run")

    model = PeftModel.from_pretrained(load(base), tmp_path / "start", is_trainable=True).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    examples = marked(CHATS)
    errors = []
    for step in ours:
        optimizer.param_groups[0]["lr"] = step["learning_rate"]
        optimizer.zero_grad()
        loss = mean_loss(model, examples)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        errors.append(abs(step["loss"] - loss.item()))
    figure(f"losses from {ours[0]['loss']:.3f} to {ours[-1]['loss']:.3f}, within {max(errors):.1e} of PEFT's")
    assert len(ours) == 20 and max(errors) < 1e-3
    assert ours[-1]["loss"] < ours[0]["loss"] - 0.1


def test_python_takes_the_flags_as_keywords(tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    adapter = {
        "lora": 2,
        "lora_alpha": 3,
        "lora_modules": ["v_proj"],
        "lora_layers": range(1, 2),
        "rslora": True,
    }
    chat = {"loss": "answers", "epochs": 3, "seq": 64, "batch": 8, "validation_data": data}
    summary = train(LLAMA, data, tmp_path / "run", device="cpu", lr=0.05, **adapter, **chat)
    model = PeftModel.from_pretrained(load(LLAMA), tmp_path / "run").eval()
    config = model.peft_config["default"]
    assert (config.target_modules, config.layers_to_transform) == ({"v_proj"}, [1])
    assert (summary.steps, config.lora_alpha, config.use_rslora) == (3, 3, True)
    assert summary.validation_loss == pytest.approx(mean_loss(model, marked(CHATS)).item(), abs=1e-4)


def first_loss(model, rows, scratch, *flags):
    """The loss of the untrained model on some rows, which are held out."""
    data = write_rows(scratch / "rows.jsonl", rows)
    flags = ["--data", data, "--validation-data", data, "--out", scratch / "run", "--overwrite", *flags]
    result = anekit("train", "--model", model, "--lora", 1, "--steps", 1, "--device", "cpu", *flags)
    return result["first_validation_loss"]


def test_a_prompt_is_a_users_turn_and_only_its_completion_counts(tmp_path):
    rows = [
        {"prompt": "Sky?", "completion": "blue"},
        {"prompt": turns("a", "shown", "b"), "completion": [{"role": "assistant", "content": "learnt"}]},
    ]
    weighted = turns("a", "shown", "b", "learnt")
    weighted[1]["weight"] = 0
    plain, (tokens, _) = marked([turns("Sky?", "blue"), weighted])
    # Each letter is a token, the end of the turn is another, and a line feed follows.
    last_answer = [False] * (len(tokens) - 8) + [True] * 7 + [False]
    expected = mean_loss(load(LLAMA), [plain, (tokens, last_answer)]).item()
    assert first_loss(LLAMA, rows, tmp_path) == pytest.approx(expected, abs=1e-4)
    assert first_loss(LLAMA, [rows[0], {"messages": weighted}], tmp_path) == pytest.approx(expected, abs=1e-4)


def test_without_a_template_a_completion_continues_its_prompt(tmp_path):
    model = shutil.copytree(LLAMA, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = [*tokenizer.encode("1, 2, 3"), tokenizer.eos_token_id]
    counts = [at >= len(tokenizer.encode("1, 2,")) for at in range(len(tokens))]
    expected = mean_loss(load(model), [(tokens, counts)]).item()
    ours = first_loss(model, [{"prompt": "1, 2,", "completion": " 3"}], tmp_path)
    assert ours == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"])
def test_calls_are_learnt_as_they_are_generated(name, tmp_path):
    if "ANEKIT_TEMPLATES" not in os.environ:
        pytest.skip("needs ANEKIT_TEMPLATES")
    template = Path(os.environ["ANEKIT_TEMPLATES"], f"{name}.jinja").read_text()
    model = with_long_context(tmp_path, template.replace("<|im_end|>", "<|end|>"))
    tools = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]

    def conversation(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": arguments}}
        return [
            *turns("Sky?"),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "blue"},
            {"role": "assistant", "content": "It is blue."},
            *turns("Thanks", "Welcome"),
        ]

    tokenizer = AutoTokenizer.from_pretrained(model)
    messages = conversation({"city": "Oslo"})
    examples = []
    for at in (1, 3, 5):
        prompt = tokenizer.apply_chat_template(messages[:at], tools, add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(messages[: at + 1], tools)["input_ids"][:-1]
        assert tokens[: len(prompt)] == prompt and tokens[-1] == tokenizer.eos_token_id
        examples.append((tokens, [at >= len(prompt) for at in range(len(tokens))]))
    expected = mean_loss(load(model), examples).item()
    row = {"messages": conversation('{"city": "Oslo"}'), "tools": tools}
    if "Qwen3" in name:
        row["tools"] = json.dumps([tool["function"] for tool in tools])
    assert first_loss(model, [row], tmp_path, "--loss", "answers") == pytest.approx(expected, abs=1e-4)
