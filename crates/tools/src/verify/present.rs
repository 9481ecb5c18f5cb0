//! A verification as text, as JSON and as a page.

use std::fmt;

use anekit_mil::message;
use anekit_report::{Page, significant};
use anekit_runtime::compare::percent;
use serde_json::json;

use super::sections::{Accuracy, add_accuracy};
use super::{Cause, Divergence, LayerAccuracy, Verification};
use crate::check::printable;
use crate::estimate::add_estimate;
use crate::names::{JSON, PLACEMENT_ENGINE, REPORT};
use crate::{Device, HostOp};

/// A longer list of layers is cut down to the worst by error and the worst by headroom.
const MOST_ROWS: usize = 24;

impl Verification {
    /// One JSON object, with `ok`, `first_divergence`, `outputs` and `layers`. An infinite figure is `null`.
    pub fn to_json(&self) -> String {
        let layer = |LayerAccuracy { name, op, error, largest, headroom, .. }: &LayerAccuracy| json!({"name": name, "op": op, "error": error, "largest": largest, "headroom": headroom});
        let divergence = self.first_divergence.as_ref().map(|Divergence { name, op, line, cause, message, fix }| {
            json!({"name": name, "op": op, "cause": cause.to_string(), "line": line, "message": message, "fix": fix})
        });
        let [outputs, layers] =
            [&self.outputs, &self.layers].map(|all| all.iter().map(layer).collect::<Vec<_>>());
        let host_op =
            |HostOp { name, op, reason, .. }: &HostOp| json!({"name": name, "op": op, "reason": reason});
        let host_ops: Vec<_> = self.host_ops.iter().map(host_op).collect();
        json!({
            "ok": self.ok(), "device": self.device.to_string(), "chip": self.chip.to_string(),
            "tolerance": self.tolerance, "dispatches": self.dispatches,
            "engine_mac_fraction": self.engine_mac_fraction, "host_ops": host_ops,
            "first_divergence": divergence, "outputs": outputs, "layers": layers,
        })
        .to_string()
    }

    /// A self-contained page, with error, headroom, placement and estimated time by layer.
    pub fn to_html(&self) -> String {
        let mut page = Page::new("Verify", &self.model).verdict(self.ok(), &self.verdict());
        if let Some(Divergence { message, fix, .. }) = &self.first_divergence {
            page = page.paragraph(&format!("Why: {message}.")).paragraph(&format!("Fix: {fix}."));
        }
        let layer = |LayerAccuracy { name, op, error, headroom, cause, .. }: LayerAccuracy| Accuracy {
            name,
            op,
            error,
            headroom,
            cause: cause.map(|cause| cause.to_string()),
        };
        page = page.table("Outputs", &COLUMNS, self.outputs.iter().map(|output| cells(output).into()));
        if !self.layers.is_empty() {
            page = add_accuracy(page, &self.layers.iter().cloned().map(layer).collect::<Vec<_>>());
        }
        self.estimate.iter().fold(page, add_estimate).finish()
    }

    fn verdict(&self) -> String {
        let engine =
            format!("{} {}", if self.device == Device::Sim { "a simulated" } else { "this" }, self.chip);
        let Some(Divergence { name, op, line, cause, .. }) = &self.first_divergence else {
            if self.dispatches == 0 {
                let advice =
                    message!("ok, but every op stays on the host; {PLACEMENT_ENGINE} tries the engine");
                return advice.spelt(self.spelling);
            }
            let worst = self.outputs.iter().fold(0.0, |worst, output| output.error.max(worst));
            return format!(
                "ok: {engine} is within {} of cpu; {} is allowed",
                percent(worst),
                percent(self.tolerance)
            );
        };
        let line = line.map(|line| format!(" (line {line})")).unwrap_or_default();
        if *cause == Cause::NothingCompared {
            return format!("{engine} cannot be compared with cpu from {op} `{name}`{line} on: {cause}");
        }
        format!("{engine} diverges from cpu at {op} `{name}`{line}: {cause}")
    }

    fn telling_layers(&self) -> Vec<&LayerAccuracy> {
        let worst = |badness: fn(&LayerAccuracy) -> f64| {
            let mut order: Vec<_> = (0..self.layers.len()).collect();
            order.sort_by(|&one, &other| badness(&self.layers[other]).total_cmp(&badness(&self.layers[one])));
            order.into_iter().take(MOST_ROWS / 2)
        };
        let shown: Vec<_> = worst(|layer| layer.error).chain(worst(|layer| -layer.headroom)).collect();
        let is_shown = |(at, layer): &(usize, &LayerAccuracy)| {
            self.layers.len() <= MOST_ROWS || shown.contains(at) || layer.cause.is_some()
        };
        self.layers.iter().enumerate().filter(is_shown).map(|(_, layer)| layer).collect()
    }
}

const COLUMNS: [&str; 5] = ["Name", "Op", "Error", "Largest", "Headroom"];

fn cells(LayerAccuracy { name, op, error, largest, headroom, .. }: &LayerAccuracy) -> [String; 5] {
    [
        printable(name),
        op.clone(),
        percent(*error),
        significant(*largest),
        format!("{}×", significant(*headroom)),
    ]
}

fn table(f: &mut fmt::Formatter<'_>, title: &str, layers: &[&LayerAccuracy]) -> fmt::Result {
    if layers.is_empty() {
        return Ok(());
    }
    let mut rows = vec![COLUMNS.map(str::to_lowercase)];
    rows[0][0] = title.into();
    rows.extend(layers.iter().copied().map(cells));
    let [names, ops] =
        [0, 1].map(|column| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max).min(80));
    for [name, op, error, largest, headroom] in &rows {
        writeln!(f, "{name:names$}  {op:ops$}  {error:>9}  {largest:>9}  {headroom:>9}")?;
    }
    writeln!(f)
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.telling_layers();
        let all = self.layers.len();
        if shown.len() < all {
            writeln!(
                f,
                "The {} of {all} layers with most error or least headroom; {JSON} and {REPORT} have all.",
                shown.len()
            )?;
        }
        table(f, "layer (simulated)", &shown)?;
        table(f, "output", &self.outputs.iter().collect::<Vec<_>>())?;
        if let Some(HostOp { name, op, reason, .. }) = self.host_ops.last().filter(|_| self.dispatches > 0) {
            let share = percent(self.engine_mac_fraction);
            let count = self.host_ops.len();
            let line = format!(
                "{share} of multiply-adds on the engine; ops on the host: {count}, last {op} `{name}`, because {reason}"
            );
            writeln!(f, "{}", printable(&line))?;
        }
        f.write_str(&printable(&self.verdict()))?;
        match &self.first_divergence {
            Some(Divergence { message, fix, .. }) => {
                write!(f, "\n  = why: {}\n  = fix: {fix}", printable(message))
            }
            None => Ok(()),
        }
    }
}
