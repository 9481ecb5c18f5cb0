//! Floats as MIL writes them: decimals by hand, C hex floats by `coremlc`.

pub fn parse_float(text: &str) -> Option<f64> {
    let magnitude = text.trim_start_matches(['-', '+']);
    let Some(hex) = magnitude.strip_prefix("0x").or(magnitude.strip_prefix("0X")) else {
        return text.parse().ok();
    };
    let (digits, exponent) = hex.split_once(['p', 'P']).unwrap_or((hex, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mantissa = u128::from_str_radix(&format!("{whole}{fraction}"), 16).ok()?;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(i32::try_from(4 * fraction.len()).ok()?)?;
    let value = libm::scalbn(mantissa as f64, exponent);
    Some(if text.starts_with('-') { -value } else { value })
}

pub fn print_float(value: f64) -> String {
    let sign = if value.is_sign_negative() { "-" } else { "" };
    if value.is_nan() {
        return format!("{sign}nan");
    } else if value.is_infinite() {
        return format!("{sign}inf");
    } else if value == 0.0 {
        return format!("{sign}0x0p+0");
    }
    let (normalised, exponent) = libm::frexp(value.abs());
    let digits = format!("{:013x}", normalised.to_bits() & ((1 << 52) - 1));
    let digits = digits.trim_end_matches('0');
    let point = if digits.is_empty() { "" } else { "." };
    format!("{sign}0x1{point}{digits}p{:+}", exponent - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spells_floats_as_c_does() {
        // The values are those of Python's `float.fromhex`.
        for (text, value) in
            [("0x1p+0", 1.0), ("-0x1.ad8p-5", -0.05242919921875), ("0x1.388p+13", 10000.0), ("0x0p+0", 0.0)]
        {
            assert_eq!(parse_float(text), Some(value));
            assert_eq!(print_float(value), text);
        }
        assert_eq!(parse_float("1e-3"), Some(0.001));
        assert_eq!(parse_float("0x.p+0"), None);
    }

    #[test]
    fn every_half_survives_printing() {
        for half in (0..=u16::MAX).map(half::f16::from_bits).filter(|half| !half.is_nan()) {
            let back = parse_float(&print_float(half.into())).map(half::f16::from_f64);
            assert_eq!(back.map(half::f16::to_bits), Some(half.to_bits()));
        }
    }
}
