//! Figures as reports print them.

/// A number to three significant digits, or whole if it has more before the point.
pub fn significant(number: f64) -> String {
    match number.abs() {
        0.0 => "0".into(),
        size if !size.is_finite() => number.to_string(),
        size if !(1e-4..1e7).contains(&size) => format!("{number:.2e}"),
        size => format!("{number:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
    }
}
