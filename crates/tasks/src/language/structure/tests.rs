//! Answers as each family's own template writes them, through the grammar and the reader.

use anekit_models::byte_tokenizer_files;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::*;
use crate::language::{Generation, Piece};

const END: u32 = 256;
#[rustfmt::skip]
const SPECIAL: [&str; 14] = [
    "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>",
    "<channel|>", "<|tool_call_start|>", "<|tool_call_end|>", "<|python_tag|>", "[THINK]", "[/THINK]",
];

/// A model, and what is asked of it.
struct Case {
    tokenizer: Tokenizer,
    offer: Offer,
    thinking: Thinking,
    options: GenerateOptions,
}

fn tool(name: &str, parameters: Value) -> Tool {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
        .to_string()
        .parse()
        .unwrap()
}

impl Case {
    /// Its template shows tools, and has the `signs` of a family.
    fn of(signs: &str) -> Self {
        let mut files: Vec<_> =
            byte_tokenizer_files().into_iter().filter(|(name, _)| *name == "tokenizer.json").collect();
        let added = (END + 1..)
            .zip(SPECIAL)
            .map(|(id, text)| (id.to_string(), json!({"content": text, "special": true})));
        let template = format!("{{{{ tools | tojson }}}}{{# {signs} #}}");
        let config = json!({"chat_template": template, "added_tokens_decoder": Value::from_iter(added)});
        files.push(("tokenizer_config.json".into(), config.to_string().into()));

        let properties = json!({"city": {"type": "string"}, "days": {"$ref": "#/$defs/Days"}});
        let days = json!({"Days": {"type": "integer", "maximum": 9}});
        let weather = tool("weather", json!({"properties": properties, "required": ["city"], "$defs": days}));
        Self {
            tokenizer: Tokenizer::from_files(&files).unwrap(),
            offer: Offer { tools: vec![weather, tool("time", Value::Null)], ..Offer::default() },
            thinking: Thinking::Invited,
            options: GenerateOptions::new(),
        }
    }

    fn choosing(mut self, choice: ToolChoice) -> Self {
        self.offer.choice = choice;
        self
    }

    fn structure(&self) -> Structure<'_> {
        Structure::new(&self.offer, self.thinking, &self.options, &self.tokenizer)
    }

    /// Whether the model could write all of `answer`, and end there.
    fn allows(&self, answer: &str) -> bool {
        let size = self.tokenizer.vocabulary_size();
        let vocabulary = Vocabulary::new(&self.tokenizer, size, &[END]).unwrap();
        let mut constraint = Constraint::new(&self.structure(), &vocabulary).unwrap();
        let mut tokens = self.tokenizer.encode(answer, false).unwrap().into_iter().chain([END]);
        while let Some(token) = tokens.next() {
            let mut logits = vec![0.0; size];
            constraint.restrict(&mut logits, false).unwrap();
            if logits[token as usize] != 0.0 {
                return false;
            }
            if token == END || constraint.push(token).unwrap() {
                return tokens.all(|token| token == END);
            }
        }
        unreachable!("the last token is the end")
    }

    /// The thoughts, the text and the calls, which must not depend on where the text is cut.
    fn read(&self, answer: &str) -> Value {
        let whole = self.read_in_parts(&[answer]);
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for longest in [1, 2, 3, 5, 9, 20] {
            let mut parts = Vec::new();
            let mut rest = answer;
            while !rest.is_empty() {
                let (part, after) = rest.split_at(rest.ceil_char_boundary(random.random_range(1..=longest)));
                parts.push(part);
                rest = after;
            }
            assert_eq!(self.read_in_parts(&parts), whole, "{parts:?}");
        }
        whole
    }

    fn read_in_parts(&self, parts: &[&str]) -> Value {
        let mut reader = Reader::new(&self.structure());
        let mut generation = Generation::empty();
        parts.iter().for_each(|part| generation.extend(&reader.push(part, false)));
        generation.extend(&reader.push("", true));
        let calls = generation.tool_calls.iter();
        let calls =
            calls.map(|call| json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()]));
        json!([generation.reasoning, generation.text, Value::from_iter(calls)])
    }
}

const HERMES: &str = "<tool_call> <think>";
const LLAMA: &str = "\"parameters\": ";
const QWEN_3_5: &str = "<tool_call> <parameter= <think>";
const GEMMA: &str = "<|tool_call> <channel|>";
const LFM: &str = "List of tools: ";

/// Two calls in each syntax that is enforced.
#[rustfmt::skip]
const ENFORCED: [(&str, &str); 7] = [
    (HERMES, "<tool_call>\n{\"name\": \"weather\", \"arguments\": ARGUMENTS}\n</tool_call>\n<tool_call>\n{\"name\": \"time\", \"arguments\": {}}\n</tool_call>"),
    (QWEN_3_5, "<tool_call>\n{\"name\": \"weather\", \"arguments\": ARGUMENTS}\n</tool_call>\n<tool_call>\n{\"name\": \"time\", \"arguments\": {}}\n</tool_call>"),
    ("<|tool_call|>", r#"<|tool_call|>[{"name": "weather", "arguments": ARGUMENTS}, {"name": "time", "arguments": {}}]"#),
    ("[TOOL_CALLS]", r#"[TOOL_CALLS] [{"name": "weather", "arguments": ARGUMENTS}, {"name": "time", "arguments": {}}]"#),
    ("[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]weather[ARGS]ARGUMENTS[TOOL_CALLS]time[ARGS]{}"),
    (GEMMA, "<|tool_call>call:weatherARGUMENTS<tool_call|><|tool_call>call:time{}<tool_call|>"),
    (LFM, r#"<|tool_call_start|>[{"name": "weather", "arguments": ARGUMENTS}, {"name": "time", "arguments": {}}]<|tool_call_end|>"#),
];

#[test]
fn required_calls_obey_their_schemas_and_are_read_back() {
    for (signs, form) in ENFORCED {
        let with = |arguments: &Value| form.replace("ARGUMENTS", &arguments.to_string());
        let case = Case::of(signs).choosing(ToolChoice::Required);
        let CallSyntax { open, close, .. } = case.tokenizer.call_syntax();
        let right = json!({"city": format!("Zürich {close} {open}"), "days": 3});
        assert!(case.allows(&with(&right)), "{signs}");
        assert_eq!(case.read(&with(&right)), json!(["", "", [["weather", right], ["time", {}]]]), "{signs}");
        for wrong in [json!({}), json!({"city": "", "days": 10}), json!({"city": "", "more": 1})] {
            assert!(!case.allows(&with(&wrong)), "{signs} {wrong}");
        }
        assert!(
            !case.allows("Hello") && !case.allows("") && !case.allows(&with(&right).replace("time", "date"))
        );
        assert!(!case.choosing(ToolChoice::Named("weather".into())).allows(&with(&right)), "{signs}");
    }
}

#[test]
fn a_model_that_may_choose_writes_prose_until_it_opens_a_call() {
    for (signs, form) in ENFORCED {
        let case = Case::of(signs);
        let answer =
            |arguments| format!("Let me see < [ {{ that.\n\n{}", form.replace("ARGUMENTS", arguments));
        assert!(
            case.allows("") && case.allows(" Hello <tool é") && case.allows(&answer(r#"{"city": "Oslo"}"#))
        );
        assert!(!case.allows(&answer("{}")), "{signs}");
        let calls = json!([["weather", {"city": "Oslo"}], ["time", {}]]);
        assert_eq!(case.read(&answer(r#"{"city": "Oslo"}"#)), json!(["", "Let me see < [ { that.", calls]));
        assert_eq!(case.read(" Hello <tool é \n"), json!(["", " Hello <tool é \n", []]));
    }
}

#[test]
fn a_bare_call_is_told_from_other_json_by_its_name() {
    let call = r#"{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}"#;
    let mut case = Case::of(LLAMA);
    for answer in [call, &format!("<|python_tag|>{call}"), &format!("\n{call}"), "It is {warm}."] {
        assert!(case.allows(answer), "{answer}");
    }
    assert!(!case.allows(&call.replace('2', "20")));
    assert_eq!(case.read(call), json!(["", "", [["weather", {"city": "Oslo", "days": 2}]]]));
    assert_eq!(case.read(&format!("Try {call}")), json!(["", format!("Try {call}"), []]));

    let person = r#"{"name": "Ada", "age": 36}"#;
    case.options = case.options.schema(r#"{"type": "object", "required": ["name", "age"]}"#.parse().unwrap());
    assert!(case.allows(call) && case.allows(person) && !case.allows("It is warm."));
    assert_eq!(case.read(person), json!(["", person, []]));
}

#[test]
fn a_family_s_own_notation_is_read_when_nothing_is_enforced() {
    let xml = "<tool_call>\n<function=weather>\n<parameter=city>\n42\n\n</parameter>\n<parameter=days>\n3\n\
               </parameter>\n<parameter=more>\n[true, None, {'a': -1.5}]\n</parameter>\n</function>\n</tool_call>";
    let gemma =
        "<|tool_call>call:weather{city:<|\"|>42\n<|\"|>,days:3,more:[true,null,{a:-1.5}]}<tool_call|>";
    let python = r#"<|tool_call_start|>[weather(city='4\x32\n', days=3, more=(True, None, {"a": -1.5}))]<|tool_call_end|>"#;
    let arguments = json!({"city": "42\n", "days": 3, "more": [true, null, {"a": -1.5}]});
    let older = gemma.replace("<|\"|>", "<escape>").replace("<|tool_call>", "<start_function_call>");
    let older = older.replace("<tool_call|>", "<end_function_call>");
    for (signs, answer) in [(QWEN_3_5, xml), (GEMMA, gemma), ("<start_function_call>", &older), (LFM, python)]
    {
        let mut case = Case::of(signs);
        assert!(!case.structure().is_enforced());
        let call = json!(["weather", arguments]);
        assert_eq!(
            case.read(&format!("Wait. {answer}\n{answer} Done.")),
            json!(["", "Wait. Done.", [call, call]])
        );
        let strict = json!({"type": "function", "function": {"name": "strict", "strict": true}});
        case.offer.tools.push(strict.to_string().parse().unwrap());
        assert!(case.structure().is_enforced());
    }
    let with_id = r#"[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{}"#;
    assert_eq!(Case::of("[ARGS]").read(with_id), json!(["", "", [["time", {}]]]));
}

#[test]
fn a_call_that_is_cut_short_or_malformed_stays_text() {
    let deep = format!("<|tool_call_start|>[f(a={})]<|tool_call_end|>", "[".repeat(300));
    for (signs, answer) in [
        (HERMES, "So: <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"ci"),
        (QWEN_3_5, "<tool_call>\n<function=time>\nnow</function>\n</tool_call>"),
        (LFM, "<|tool_call_start|>[time(3)]<|tool_call_end|> and so on"),
        (LFM, &deep),
    ] {
        assert_eq!(Case::of(signs).read(answer), json!(["", answer, []]));
    }
}

#[test]
fn any_jumble_of_markers_reads_the_same_however_it_is_cut() {
    #[rustfmt::skip]
    let words = [
        "<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>",
        "[TOOL_CALLS]", r#"{"name": "time"}"#, "call:time{}", "time[ARGS]{}", " ", "\n", "é", "<", "{",
    ];
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for signs in [HERMES, LLAMA, GEMMA, "[ARGS]", "<tool_call> <think> <response></response>"] {
        let case = Case::of(signs);
        for _ in 0..300 {
            let count = random.random_range(0..8);
            case.read(&String::from_iter((0..count).map(|_| words[random.random_range(0..words.len())])));
        }
    }
}

#[test]
fn thoughts_come_first_and_are_free() {
    let thought = "Is <tool_call> {right}?\n\nNo.";
    for (signs, open, close) in [
        (HERMES, "<think>", "</think>"),
        (GEMMA, "<|channel>thought", "<channel|>"),
        ("[THINK]", "[THINK]", "[/THINK]"),
    ] {
        let mut case = Case::of(signs);
        let begun = format!("\n{thought}\n{close}\n\n[1]");
        let answer = format!("{open}{begun}");
        for has_schema in [false, true] {
            if has_schema {
                case.options = case.options.schema(r#"{"type": "array"}"#.parse().unwrap());
            }
            case.thinking = Thinking::Invited;
            assert!(
                case.allows(&answer) && case.allows("[1]") && !case.allows(&format!("{open} and no end"))
            );
            assert_eq!(case.read(&answer), json!([thought, "[1]", []]));
            assert_eq!(case.read(&format!("{open}{thought}")), json!([thought, "", []]));
            case.thinking = Thinking::Begun;
            assert!(case.allows(&begun) && !case.allows("[1]"));
            assert_eq!(case.read(&begun), json!([thought, "[1]", []]));
        }
        case.thinking = Thinking::Unasked;
        assert!(!case.allows(&answer));
    }
    let granite = Case::of("<think></think> <response></response>");
    assert_eq!(granite.read("<think>Hm.</think><response>Yes.</response>"), json!(["Hm.", "Yes.", []]));
    assert_eq!(granite.read("Use <response> and <think>."), json!(["", "Use <response> and <think>.", []]));
}

#[test]
fn a_marker_within_a_json_answer_opens_no_call() {
    let mut case = Case::of(HERMES);
    case.options = case.options.schema(Schema::any_object());
    let answer = r#"{"a": "<tool_call>{\"name\": \"time\"}</tool_call>"}"#;
    assert!(case.allows(answer));
    assert_eq!(case.read(answer), json!(["", answer, []]));
    let pieces = Reader::new(&case.structure()).push(r#"{"a"#, false);
    assert_eq!(pieces, [Piece::Text(r#"{"a"#.into())], "it must stream");
}

#[test]
fn after_a_call_the_answer_ends_unless_the_model_itself_goes_on() {
    let case = Case::of(HERMES).choosing(ToolChoice::Required);
    let size = case.tokenizer.vocabulary_size();
    let vocabulary = Vocabulary::new(&case.tokenizer, size, &[END]).unwrap();
    let mut constraint = Constraint::new(&case.structure(), &vocabulary).unwrap();
    for byte in "<tool_call>\n{\"name\": \"time\", \"arguments\": {}}\n</tool_call>".bytes() {
        assert!(!constraint.push(byte.into()).unwrap());
    }
    for (wanted, expected) in [(b'\n', u32::from(b'\n')), (b'T', END)] {
        let mut logits = vec![0.0; size];
        logits[usize::from(b'\n')] = 1.0;
        logits[usize::from(wanted)] = 2.0;
        constraint.restrict(&mut logits, true).unwrap();
        assert_eq!(crate::language::sampler::likeliest(&logits), expected);
    }
}

#[test]
fn a_tagged_union_allows_only_what_matches_exactly_one_choice() {
    let pet = |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind}}});
    let union = |other| {
        let choices = [json!({"$ref": "#/$defs/Cat"}), json!({"$ref": "#/$defs/Other"})];
        json!({"oneOf": choices, "$defs": {"Cat": pet("cat"), "Other": other}}).to_string().parse::<Schema>()
    };
    let mut case = Case::of(HERMES).choosing(ToolChoice::None);
    case.options = case.options.schema(union(pet("dog")).unwrap());
    assert!(case.allows(r#"{"kind": "cat"}"#) && case.allows(r#"{"kind": "dog"}"#));
    assert!(!case.allows("{}") && !case.allows(r#"{"kind": "cow"}"#));
    assert!(union(pet("cat")).is_err() && union(json!({"type": "object"})).is_err());
}
