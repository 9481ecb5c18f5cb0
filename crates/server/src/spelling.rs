//! The library's settings, in the words of the server.

use anekit::Setting;

/// The settings that a request chooses. Their fields have the library's names.
#[rustfmt::skip]
const REQUEST_FIELDS: &[&str] = &[
    "ignore_eos", "logit_bias", "max_tokens", "min_p", "prompt", "repetition_penalty", "seed", "stop",
    "temperature", "top_k", "top_p",
];

/// A field of the request, or else the way to start the server with the setting.
pub fn as_field_or_command(setting: &Setting) -> String {
    let name = setting.name();
    if name == "translate" {
        return "/v1/audio/translations".into();
    }
    if REQUEST_FIELDS.contains(&name) {
        return match setting.value() {
            Some(value) => format!("`{name}: {value}`"),
            None => format!("`{name}`"),
        };
    }
    let flag = name.replace('_', "-");
    match setting.value() {
        Some(value) => format!("`anekit serve --{flag} {value}`"),
        None => format!("`anekit serve --{flag}`"),
    }
}

#[cfg(test)]
mod tests {
    use anekit::{Device, GenerateOptions, LanguageModel, Options, Prompt};

    use crate::reply::ApiError;

    const LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/llama");

    fn message(error: anekit::Error) -> String {
        ApiError::from(error).body()["error"]["message"].as_str().unwrap().into()
    }

    fn generation_error(prompt: &str, options: GenerateOptions) -> String {
        let mut model = LanguageModel::load(LLAMA, &Options::new().device(Device::Cpu).context(8)).unwrap();
        message(model.generate(&Prompt::raw(prompt), &options).unwrap_err())
    }

    #[test]
    fn a_setting_of_the_request_is_its_field() {
        let message = generation_error("Hi", GenerateOptions::new().top_p(2.0));
        assert!(message.starts_with("`top_p` must be"), "{message}");
    }

    #[test]
    fn any_other_is_a_flag_of_serve() {
        let message = generation_error(&"a b ".repeat(10), GenerateOptions::new());
        assert!(message.contains("raise `anekit serve --context`"), "{message}");
    }

    #[test]
    fn a_flag_keeps_its_value() {
        let error =
            anekit::verify(LLAMA, &Options::new().device(Device::Cpu), &Default::default()).unwrap_err();
        let message = message(error);
        assert!(message.contains("`anekit serve --device sim`"), "{message}");
    }
}
