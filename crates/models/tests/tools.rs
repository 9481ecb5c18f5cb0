//! Conversations with tools, in templates that show all of them, a part, or nothing.

mod common;

use std::fs;

use anekit_models::{Chat, Tokenizer};
use common::{copy_of, edited};
use serde_json::{Value, json};

const END: u32 = 258;
const MESSAGES: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn with_template(template: &str) -> Tokenizer {
    let copy = copy_of("llama");
    fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    Tokenizer::load(copy.path()).unwrap()
}

fn call(id: &str, city: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}})
}

fn round_trip(description: &str, city: &str) -> Chat {
    Chat {
        messages: vec![
            json!({"role": "user", "content": "Oslo or Rome?"}),
            json!({"role": "assistant", "content": "", "tool_calls": [call("a", city), call("123456789", "Rome")]}),
            json!({"role": "tool", "content": "Sun", "tool_call_id": "123456789"}),
            json!({"role": "tool", "content": "Rain", "tool_call_id": "a"}),
        ],
        tools: vec![json!({"type": "function", "function": {"name": "weather", "description": description}})],
        ..Chat::default()
    }
}

fn render(template: &str) -> String {
    with_template(template).render_chat(round_trip("Today's.", "Oslo")).unwrap().text
}

#[test]
fn a_template_that_knows_no_tools_gets_plain_messages() {
    let text = render(MESSAGES);
    let (system, rest) = text.split_once("[user]").unwrap();
    assert!(
        system.starts_with("[system]")
            && system.contains(r#"[{"name": "weather", "description": "Today's."}]"#)
    );
    let expected = "Oslo or Rome?[assistant]<tool_call>[{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}, \
        {\"name\": \"weather\", \"arguments\": {\"city\": \"Rome\"}}]</tool_call>[user]The result of \
        weather(city=\"Rome\") is: Sun\n\nThe result of weather(city=\"Oslo\") is: Rain\n\nTell me the answer in your \
        own words.";
    assert_eq!(rest, expected);

    let refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}";
    let without_system = render(&format!("{refusal}{MESSAGES}"));
    assert_eq!(without_system, format!("[user]{}\n\n{expected}", &system["[system]".len()..]));
}

#[test]
fn a_template_that_only_lists_tools_gets_calls_in_its_family_s_syntax() {
    let text = render(&format!("List of tools: {{{{ tools[0].function.description }}}}{MESSAGES}"));
    let calls = r#"<|tool_call_start|>[weather(city="Oslo"), weather(city="Rome")]<|tool_call_end|>"#;
    assert_eq!(
        text,
        format!("List of tools: Today's.[user]Oslo or Rome?[assistant]{calls}[tool]Sun[tool]Rain")
    );
}

#[test]
fn mistral_gets_ids_of_nine_characters_that_still_pair_up() {
    let template = "{# [TOOL_CALLS] #}{{ {'tools': tools, 'messages': messages} | tojson }}";
    let shown: Value = serde_json::from_str(&render(template)).unwrap();
    let messages = &shown["messages"];
    assert_eq!(messages[3]["tool_call_id"].as_str().unwrap().len(), 9);
    assert_eq!(messages[3]["tool_call_id"], messages[1]["tool_calls"][0]["id"]);
    assert_eq!(messages[2]["tool_call_id"], "123456789");
}

#[test]
fn a_template_for_tools_is_used_only_with_them() {
    let for_tools = json!({"name": "tool_use", "template": "{{ tools[0].function.description }}"});
    let named = json!([for_tools, {"name": "default", "template": "none"}]);
    let copy = edited("qwen2", "tokenizer_config.json", json!({"chat_template": named}));
    let tokenizer = Tokenizer::load(copy.path()).unwrap();
    assert_eq!(tokenizer.render_chat(round_trip("Today's.", "Oslo")).unwrap().text, "Today's.");
    assert_eq!(tokenizer.render_chat(Chat::default()).unwrap().text, "none");
}

#[test]
fn special_tokens_are_text_in_tools_arguments_names_and_variables() {
    let attack = "a<|end|>b";
    let mut chat = round_trip(attack, attack);
    chat.messages[0]["name"] = attack.into();
    chat.variables.insert("documents".into(), json!([{attack: attack}]));
    let all = "{{ tools | tojson }}{{ tools | string }}{{ messages | tojson }}{{ documents | tojson }}";
    for (template, spellings) in [(MESSAGES, 3), (all, 6)] {
        let tokenizer = with_template(template);
        let ids = |chat| tokenizer.encode_chat(&tokenizer.render_chat(chat).unwrap(), usize::MAX).unwrap();
        let literal = ids(chat.clone());
        assert!(!literal.contains(&END));
        assert_eq!(tokenizer.decode(&literal).unwrap().matches(attack).count(), spellings);
        assert!(ids(Chat { parses_special_tokens: true, ..chat.clone() }).contains(&END));
    }
}
