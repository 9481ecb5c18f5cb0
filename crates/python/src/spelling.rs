//! The library's settings, in the words of the Python package.

use anekit::Setting;

/// As a caller would write it, such as `lr` or `device="cpu"`.
pub fn as_keyword(setting: &Setting) -> String {
    let keyword = match setting.name() {
        "destination" => "out",
        "input" | "samples" => "inputs",
        "learning_rate" => "lr",
        "sequence" => "seq",
        "shape" => "shapes",
        "to_html" => ".to_html()",
        "to_json" => ".fields",
        name => name,
    };
    let Some(value) = setting.value() else { return format!("`{keyword}`") };
    if keyword == "shapes"
        && let Some((input, shape)) = value.rsplit_once('=')
    {
        format!("`shapes={{{input:?}: {shape}}}`")
    } else if value.parse::<f64>().is_ok() {
        format!("`{keyword}={value}`")
    } else {
        format!("`{keyword}={value:?}`")
    }
}
