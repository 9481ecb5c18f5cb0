//! Plans and verdicts kept between runs.
