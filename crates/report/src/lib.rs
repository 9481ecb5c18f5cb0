//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Self-contained pages and pictures: inline styles and SVG, and no scripts. The code here works out what goes where,
//! and only the files in `templates` hold markup, so every text that is given is escaped.

#![forbid(unsafe_code)]

mod axis;
mod bars;
mod chart;
mod number;
mod page;
mod plot;
mod render;

pub use axis::Axis;
pub use bars::Bar;
pub use chart::Colour;
pub use number::significant;
pub use page::Page;
pub use plot::{Mark, Point, Series, picture, roof};
