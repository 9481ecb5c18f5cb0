//! The ops of a rescaled function that still meet a value which fp16 cannot hold, and so are for the host.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::{Function, Op, OpKind, ValueId, f16};

use super::groups::tied_operands;
use super::{Observed, Scales};
use crate::scores::Scores;

/// Under this peak, most of a value's elements are subnormal in fp16.
const LEAST_PEAK: f64 = 1.0 / 4096.0;

pub fn is_held(peak: f64) -> bool {
    peak == 0.0 || (LEAST_PEAK..=f16::MAX.into()).contains(&peak)
}

/// The reason for each such op, by the name of its result.
pub fn obstacles(function: &Function, scales: &Scales) -> HashMap<String, String> {
    let major = major_values(function);
    let fault = |value: ValueId| {
        let Observed { peak, has_nan, .. } = scales.calibration.get(&function[value].name)?;
        let (name, scale) = scales.original(&function[value].name);
        if has_nan {
            return Some(format!("`{name}` holds a NaN, which the engine takes for infinity"));
        }
        if is_held(peak) || (peak < LEAST_PEAK && !major.contains(&value)) {
            return None;
        }
        let peak = peak / scale;
        Some(format!(
            "`{name}` reaches {peak:.3e} on the sample data, which fp16 cannot hold, and no scale applies here"
        ))
    };
    let obstacle = |op: &Op| {
        let mut values = op.results.iter().copied().chain(op.operands());
        let reason = values.find_map(fault).or_else(|| score_obstacle(function, op, scales))?;
        Some((function[*op.results.first()?].name.clone(), reason))
    };
    function.computations().filter_map(obstacle).collect()
}

/// The values that must not underflow. A score may, and so may one that is only ever put beside larger ones.
fn major_values(function: &Function) -> HashSet<ValueId> {
    let mut major: HashSet<_> = function.body.outputs.iter().copied().collect();
    for op in function.computations() {
        if tied_operands(op).len() < 2 && op.kind != OpKind::Concat {
            major.extend(op.operands());
        }
    }
    &major - &Scores::of(function).all
}

/// An attention's scores are no value of the function, so they are not observed. Its queries and keys bound them.
fn score_obstacle(function: &Function, op: &Op, scales: &Scales) -> Option<String> {
    if op.kind != OpKind::Attention {
        return None;
    }
    let scale = Attention::of(&Call::new(function, op)).ok()?.scale;
    let longest_row = |name| Some(scales.observed(&function[op.arg(name)?].name)?.longest_row);
    let bound = scale.abs() * longest_row("query")? * longest_row("key")?;
    (bound > f16::MAX.to_f64())
        .then(|| format!("its scores may reach {bound:.3e} on the sample data, which fp16 cannot hold"))
}
