//! A check as diagnostics, as JSON and as a page.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;

use anekit_mil::message;
use anekit_report::Page;
use serde_json::json;

use super::{Check, Finding, Severity};
use crate::Chip;
use crate::estimate::add_estimate;
use crate::names::SAMPLES;

/// How many places of one kind are shown in full, and how many more by name.
const ERRORS_SHOWN: usize = 20;
const OTHERS_NAMED: usize = 6;
const LINE_WIDTH: usize = 160;

/// One finding, for all the chips that have it.
struct Merged<'a> {
    finding: &'a Finding,
    chips: String,
}

/// The items with equal keys, in the order of first appearance.
fn grouped<T, K: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups = Vec::new();
    let mut positions = HashMap::new();
    for item in items {
        let position = *positions.entry(key(&item)).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[position].push(item);
    }
    groups
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A model's names and text may hold anything, and a terminal obeys control characters.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Check {
    /// One JSON object, with `ok`, `chips`, `findings`, `plans` and `ranges_judged`.
    pub fn to_json(&self) -> String {
        let finding =
            |Finding { rule, severity, chip, name, op, line, message, fix, evidence, .. }: &Finding| {
                json!({
                    "rule": rule, "severity": severity.to_string(), "chip": chip.to_string(), "name": name, "op": op,
                    "line": line, "message": message, "fix": fix, "evidence": evidence,
                })
            };
        let plans = self.plans.iter().flat_map(|plan| {
            plan.entries.iter().map(|entry| {
                json!({
                    "chip": plan.chip.to_string(), "entry": entry.name, "dispatches": entry.dispatches,
                    "engine_mac_fraction": entry.engine_mac_fraction, "host_ops": entry.host_ops.len(),
                })
            })
        });
        let chips: Vec<_> = self.chips.iter().map(Chip::to_string).collect();
        let findings: Vec<_> = self.findings.iter().map(finding).collect();
        let plans: Vec<_> = plans.collect();
        json!({"ok": self.ok(), "chips": chips, "findings": findings, "plans": plans, "ranges_judged": self.ranges_judged})
            .to_string()
    }

    /// A self-contained page: the findings, and where each layer runs on the first chip that takes the model.
    pub fn to_html(&self) -> String {
        let mut page = Page::new("Check", &self.model).verdict(self.ok(), &self.verdict());
        if let Some(caveat) = self.caveat() {
            page = page.paragraph(&caveat);
        }
        let merged = self.merged();
        for (severity, caption) in [
            (Severity::Error, "Errors"),
            (Severity::Warning, "Warnings"),
            (Severity::Note, "Repairs, host ops and forms without a witness"),
        ] {
            let row = |Merged { finding, chips }: &Merged| {
                let Finding { rule, line, message, fix, evidence, .. } = (*finding).clone();
                vec![rule, chips.clone(), listed(line), message, fix, evidence.unwrap_or_default()]
            };
            let rows = merged.iter().filter(|merged| merged.finding.severity == severity).map(row);
            page = page.table(caption, &["Rule", "Chips", "Line", "Finding", "Fix", "Evidence"], rows);
        }
        self.estimate.iter().fold(page, add_estimate).finish()
    }

    fn caveat(&self) -> Option<String> {
        let caveat = message!("ranges were not judged, as that takes data; {SAMPLES} gives it");
        (!self.ranges_judged && !self.plans.is_empty()).then(|| caveat.spelt(self.spelling))
    }

    fn merged(&self) -> Vec<Merged<'_>> {
        let alike = grouped(&self.findings, |&finding| {
            (&finding.rule, finding.severity, finding.line, &finding.message)
        });
        let chips = |all: &[&Finding]| {
            listed(self.chips.iter().filter(|&&chip| all.iter().any(|one| one.chip == chip)))
        };
        alike.iter().map(|all| Merged { finding: all[0], chips: chips(all) }).collect()
    }

    fn verdict(&self) -> String {
        let merged = self.merged();
        let count = |severity| merged.iter().filter(|merged| merged.finding.severity == severity).count();
        let fails = |chip: &Chip| {
            self.findings.iter().any(|one| one.chip == *chip && one.severity == Severity::Error)
        };
        let (failing, passing): (Vec<Chip>, Vec<Chip>) = self.chips.iter().partition(|chip| fails(chip));
        let answers =
            [("fails on", failing), ("ok on", passing)].into_iter().filter(|(_, chips)| !chips.is_empty());
        let answers: Vec<_> = answers.map(|(answer, chips)| format!("{answer} {}", listed(chips))).collect();
        let totals =
            [Severity::Error, Severity::Warning].map(|level| counted(count(level), &level.to_string()));
        format!("{}: {}", answers.join("; "), listed(totals))
    }

    /// Shows the first of `places` in full, and names the rest.
    fn diagnose(&self, f: &mut fmt::Formatter<'_>, places: &[Merged]) -> fmt::Result {
        let Merged { finding, chips } = &places[0];
        writeln!(f, "{}[{}]: {}", finding.severity, finding.rule, printable(&finding.message))?;
        let margin = " ".repeat(listed(finding.line).len().max(1));
        match self
            .text
            .as_ref()
            .zip(finding.line)
            .and_then(|(text, at)| Some((&text.path, at, text.line(at)?)))
        {
            Some((path, number, line)) => {
                let end = line.floor_char_boundary(LINE_WIDTH);
                let shown = printable(&line[..end]);
                let more = if end < line.len() { "..." } else { "" };
                writeln!(
                    f,
                    "{margin}--> {}:{number}\n{margin} |\n{number} | {shown}{more}\n{margin} |",
                    path.display()
                )?;
            }
            None => writeln!(f, "{margin}--> {}: {}", self.model, printable(&finding.name))?,
        }
        let mut remark = |label, text: &str| writeln!(f, "{margin} = {label}: {}", printable(text));
        if let others @ [_, ..] = &places[1..] {
            let place = |Merged { finding, .. }: &Merged| match finding.line {
                Some(line) => format!("`{}` (line {line})", finding.name),
                None => format!("`{}`", finding.name),
            };
            let rest = others.get(OTHERS_NAMED..).filter(|rest| !rest.is_empty());
            let rest = rest.map(|rest| format!("and {} more, which the JSON lists", rest.len()));
            remark("also at", &listed(others.iter().take(OTHERS_NAMED).map(place).chain(rest)))?;
        }
        if self.chips.len() > 1 {
            remark("chips", chips)?;
        }
        finding.evidence.iter().try_for_each(|evidence| remark("evidence", evidence))?;
        if finding.severity != Severity::Note {
            remark("fix", &finding.fix)?;
        }
        writeln!(f)
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = |one: &Merged| (one.finding.severity, one.finding.gist.clone(), one.chips.clone());
        for places in grouped(self.merged(), kind) {
            let shown = if places[0].finding.severity == Severity::Error { ERRORS_SHOWN } else { 1 };
            let (alone, together) = places.split_at(places.len().min(shown) - 1);
            alone.chunks(1).chain([together]).try_for_each(|places| self.diagnose(f, places))?;
        }
        for plan in &self.plans {
            for entry in &plan.entries {
                let share = 100.0 * entry.engine_mac_fraction;
                let on_host = counted(entry.host_ops.len(), "op");
                let dispatches =
                    format!("{} dispatch{}", entry.dispatches, if entry.dispatches == 1 { "" } else { "es" });
                writeln!(
                    f,
                    "{} on {}: {dispatches}, {share:.1}% of multiply-adds on the engine, {on_host} on the host",
                    entry.name, plan.chip
                )?;
            }
        }
        self.caveat().iter().try_for_each(|caveat| writeln!(f, "{caveat}"))?;
        f.write_str(&self.verdict())
    }
}
