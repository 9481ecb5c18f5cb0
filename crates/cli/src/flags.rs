//! The library's settings, in the words of the command line.

use anekit::Setting;

pub fn as_flag(setting: &Setting) -> String {
    let flag = match setting.name() {
        "destination" => "output".into(),
        "learning_rate" => "lr".into(),
        "samples" => "input".into(),
        "sequence" => "seq".into(),
        "to_html" => "report".into(),
        "to_json" => "json".into(),
        name => name.replace('_', "-"),
    };
    match setting.value() {
        Some(value) => format!("--{flag} {value}"),
        None => format!("--{flag}"),
    }
}
