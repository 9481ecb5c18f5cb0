//! Fills the templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Value};

/// The ending `.html` is what turns escaping on.
const TEMPLATES: [(&str, &str); 4] = [
    ("chart.html", include_str!("../templates/chart.html")),
    ("page.html", include_str!("../templates/page.html")),
    ("picture.html", include_str!("../templates/picture.html")),
    ("style.css", include_str!("../templates/style.css")),
];

pub fn render(name: &str, context: Value) -> String {
    let text = try_render(name, context).expect("the templates are sound");
    // Neither HTML nor XML has a way to write these.
    text.replace(|character: char| character.is_control() && !character.is_whitespace(), "\u{fffd}") + "\n"
}

fn try_render(name: &str, context: Value) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    for (name, source) in TEMPLATES {
        environment.add_template(name, source)?;
    }
    environment.get_template(name)?.render(context)
}
