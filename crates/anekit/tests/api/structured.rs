//! Schemas and tools. The models are random, so whatever is right in their answers was enforced.

use std::ops::ControlFlow;

use anekit::{
    Draft, Finish, GenerateOptions, LanguageModel, Message, Piece, Prompt, Schema, Tool, ToolChoice,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::language::with_positions;
use crate::{cpu, fixture, message, sim};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Order {
    item: String,
    counts: Vec<u8>,
}

fn order_schema() -> Value {
    let counts =
        json!({"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 200}, "maxItems": 3});
    let properties = json!({"item": {"type": "string", "minLength": 2, "maxLength": 5}, "counts": counts});
    json!({"type": "object", "properties": properties, "required": ["item", "counts"], "additionalProperties": false})
}

fn assert_is_order(text: &str) {
    let Order { item, counts } =
        serde_json::from_str(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
    assert!((2..=5).contains(&item.chars().count()) && counts.len() <= 3, "{text}");
    assert!(counts.iter().all(|count| (1..=200).contains(count)), "{text}");
}

fn tool(function: Value) -> anekit::Result<Tool> {
    json!({"type": "function", "function": function}).to_string().parse()
}

fn sampled(seed: u64) -> GenerateOptions {
    GenerateOptions::new().temperature(1.0).seed(seed)
}

#[test]
fn answers_obey_a_schema_on_each_device_and_with_any_draft() {
    let schema: Schema = order_schema().to_string().parse().unwrap();
    let answers = |options| {
        let mut model = LanguageModel::load(fixture("models/llama"), &options).unwrap();
        let mut batch = model.batch();
        for seed in 0..6 {
            let options = sampled(seed).schema(schema.clone()).ignore_eos(seed == 0);
            batch.add(&Prompt::user(r#"{"item": "tea", "counts": [1]}"#), &options).unwrap();
        }
        let mut texts = vec![String::new(); 6];
        while !batch.is_empty() {
            for (number, generation) in batch.step(|_, _| ControlFlow::Continue(())) {
                let generation = generation.unwrap();
                assert_eq!(generation.finish, Finish::End);
                assert_is_order(&generation.text);
                texts[number] = generation.text;
            }
        }
        texts
    };
    assert_eq!(answers(cpu()), answers(cpu().draft(Draft::Off)));
    answers(sim("m4"));
}

#[test]
fn a_model_that_knows_no_tools_calls_one_and_takes_its_result() {
    let folder = with_positions("llama", 2048);
    let mut model = LanguageModel::load(folder.path(), &cpu()).unwrap();
    let tools = [tool(json!({"name": "wait"})), tool(json!({"name": "order", "parameters": order_schema()}))];
    let tools = tools.map(Result::unwrap);
    let mut messages = vec![Message::new("user", "Tea, please.")];
    let prompt = Prompt::chat(messages.clone()).tools(tools.clone());

    let mut pieces = Vec::new();
    let collect = |piece: &Piece| {
        pieces.push(piece.clone());
        ControlFlow::Continue(())
    };
    let named = prompt.clone().tool_choice(ToolChoice::Named("order".into()));
    let answer = model.stream_pieces(&named, &sampled(1), collect).unwrap();
    let [call] = &answer.tool_calls[..] else { panic!("{answer:?}") };
    assert_eq!((call.name.as_str(), &pieces[..]), ("order", &[Piece::ToolCall(call.clone())][..]));
    assert_is_order(&call.arguments);

    let required = prompt.tool_choice(ToolChoice::Required).parallel_tool_calls(false);
    assert_eq!(model.generate(&required, &sampled(2)).unwrap().tool_calls.len(), 1);

    messages.extend([answer.message(), Message::tool_result(&call.id, "Sold out")]);
    let shown = |prompt: Prompt| model.detokenize(&model.tokenize(&prompt).unwrap()).unwrap();
    let follow_up = Prompt::chat(messages).tools(tools);
    assert!(["wait", "Sold out"].iter().all(|word| shown(follow_up.clone()).contains(word)));
    assert!(!shown(follow_up.tool_choice(ToolChoice::None)).contains("wait"));
}

#[test]
fn a_schema_that_cannot_be_enforced_says_why() {
    let nested = |levels| (0..levels).fold(json!({}), |items, _| json!({"items": items})).to_string();
    let linked = |count: usize, link: fn(Value) -> Value| {
        let reference = |index| json!({"$ref": format!("#/$defs/{index}"), "type": "object"});
        let links = (0..count).map(|index| (index.to_string(), link(reference(index + 1))));
        let definitions = Value::from_iter(links.chain([(count.to_string(), json!({}))]));
        json!({"$ref": "#/$defs/0", "$defs": definitions}).to_string()
    };
    let keys =
        |names: std::ops::Range<u32>| Value::from_iter(names.map(|name| (name.to_string(), json!({}))));
    for (schema, cause) in [
        ("{".into(), "not JSON"),
        ("[]".into(), "must be a JSON object"),
        (json!({"type": "array", "uniqueItems": true}).to_string(), "uniqueItems"),
        (json!({"not": {}, "x-guidance": {"lenient": true}}).to_string(), "not"),
        (json!({"type": "string", "pattern": "(?<=a)b"}).to_string(), "look-around"),
        (json!({"type": "string", "format": "colour"}).to_string(), "colour"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}).to_string(), "Unsatisfiable"),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}).to_string(), "use `anyOf`"),
        (json!({"$ref": "https://example.com/schema.json"}).to_string(), "must point into the schema"),
        (nested(70), "nested too deeply"),
        (nested(200), "nested too deeply"),
        (linked(900, |next| next), "nested too deeply"),
        (linked(30, |next| json!({"properties": {"a": next, "b": next}})), "too large"),
        (json!({"properties": keys(0..1001)}).to_string(), "too large"),
        (
            json!({"allOf": [{"properties": keys(0..900)}, {"properties": keys(900..1800)}]}).to_string(),
            "too large",
        ),
        (
            json!({"required": Vec::from_iter((0..25_000).map(|name| name.to_string()))}).to_string(),
            "too large",
        ),
        (json!({"properties": keys(0..500), "minProperties": 1}).to_string(), "too large"),
        (json!({"patternProperties": keys(0..500)}).to_string(), "too large"),
        (json!({"title": "a".repeat(Schema::MAX_BYTES)}).to_string(), "too large"),
    ] {
        let refusal = message(schema.parse::<Schema>());
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
    // At the limits, the compiler must still fit an ordinary thread's stack.
    for schema in [nested(64), linked(155, |next| next), json!({"properties": keys(0..1000)}).to_string()] {
        schema.parse::<Schema>().unwrap();
    }
}

#[test]
fn a_tool_s_schema_must_be_enforceable_only_where_that_is_promised() {
    let folder = with_positions("llama", 2048);
    let mut model = LanguageModel::load(folder.path(), &cpu()).unwrap();
    let parameters = json!({"properties": {"tags": {"type": "array", "uniqueItems": true}}});
    let offering = |strict: bool| {
        Prompt::user("Hi")
            .tools([tool(json!({"name": "tag", "parameters": parameters, "strict": strict})).unwrap()])
    };
    assert_eq!(model.generate(&offering(false), &sampled(0).max_tokens(2)).unwrap().tokens.len(), 2);
    let twice = [0; 2].map(|_| tool(json!({"name": "a"})).unwrap());
    for (prompt, cause) in [
        (offering(true), "the tool `tag`: the schema cannot be enforced"),
        (offering(false).tool_choice(ToolChoice::Required), "uniqueItems"),
        (offering(false).tool_choice(ToolChoice::Named("other".into())), "not among the tools"),
        (Prompt::user("Hi").tool_choice(ToolChoice::Required), "there are no tools"),
        (Prompt::user("Hi").tools(twice), "two tools have the name `a`"),
        (Prompt::raw("Hi").thinking(true), "need a conversation"),
    ] {
        let refusal = message(model.generate(&prompt, &sampled(0)));
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
    assert!(message(tool(json!({"name": "a\"b"}))).contains("needs a `name`"));
    assert!(message(tool(json!({"name": "a", "parameters": {"type": "string"}}))).contains("of type object"));
}

#[test]
fn thoughts_stay_in_the_text_unless_they_are_to_be_set_apart() {
    let folder = with_positions("llama", 256);
    let template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let mut model = LanguageModel::load(folder.path(), &cpu()).unwrap();
    let letter = model.tokenize(&Prompt::raw("x")).unwrap()[0];
    let options = sampled(0).max_tokens(4).logit_bias(letter, 100.0);
    let mut parts = |thinks, separates| {
        let prompt = Prompt::user("Hi").thinking(thinks);
        let answer = model.generate(&prompt, &options.clone().separate_reasoning(separates)).unwrap();
        (answer.reasoning, answer.reasoning_tokens, answer.text)
    };
    assert_eq!(parts(true, true), ("xxxx".into(), 4, String::new()));
    assert_eq!(parts(true, false), (String::new(), 0, "xxxx".into()));
    assert_eq!(parts(false, true), (String::new(), 0, "xxxx".into()));
}
