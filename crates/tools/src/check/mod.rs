//! Whether a chip will take a model, without the chip.

mod finding;
mod present;
mod text;

use std::path::Path;

use anekit_compiler::{Plan, rules};
use anekit_mil as mil;
use anekit_runtime::folder::{Refusal, program_folder};
use anekit_runtime::{Setting, Wrapper, summarise};
use anekit_tasks::internal::{ReadOptions, Source, program_of};
pub use finding::{Finding, Severity};
pub(crate) use present::printable;
use text::Text;

use crate::names::{CHIP, SAMPLES};
use crate::{Chip, Estimate, Graph, Options, PlanSummary, Result};

/// What [`check`] found. It displays as a compiler's diagnostics do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The chips that were asked about.
    pub chips: Vec<Chip>,
    /// Errors first, then warnings, then notes. One that holds for several chips is listed for each.
    pub findings: Vec<Finding>,
    /// How the model is laid out on each chip that takes it.
    pub plans: Vec<PlanSummary>,
    /// Whether the model was run on [samples](Options::samples). If not, nothing is known of its values' ranges.
    pub ranges_judged: bool,
    model: String,
    text: Option<Text>,
    /// For the report's charts, of the first of the plans.
    estimate: Option<Estimate>,
    spelling: fn(&Setting) -> String,
}

/// Says whether each of `chips` will take a model: with none, the chip in `options`. It needs neither a Mac
/// nor the model's weight files. With [`Options::samples`], it also says whether the answer would be right.
///
/// With [`Options::as_is`] the program is judged as it is written. Otherwise it is lowered, and notes say
/// what that repaired, what stays on the host and which forms have no witness. A model that fails gives `Ok`, with errors among its findings.
///
/// ```no_run
/// let check = anekit::check("model.mil", &["m1".parse()?, "m4".parse()?], &anekit::Options::new())?;
/// assert!(check.ok(), "{check}");
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn check(model: impl AsRef<Path>, chips: &[Chip], options: &Options) -> Result<Check> {
    let model = model.as_ref();
    let mut check = Check::new(model.display().to_string(), chips, options)?;
    check.text = Text::of_model(model)?;
    if let Some(text) = &check.text {
        for &chip in &check.chips {
            check.findings.extend(text.faults(chip, options)?);
        }
    }
    if check.ok() {
        // A compiled folder refuses to open for another chip, but that is a fair question here.
        let source = Source::open_for_analysis(model, &options.without_chip());
        check.examine(source, options)?;
    }
    Ok(check.finish())
}

/// As [`check`], for a graph built in Rust.
pub fn check_graph(graph: &Graph, chips: &[Chip], options: &Options) -> Result<Check> {
    let mut check = Check::new("graph".into(), chips, options)?;
    check.examine(Source::of_program(program_of(graph), options), options)?;
    Ok(check.finish())
}

impl Check {
    /// Whether there is no error for any chip.
    pub fn ok(&self) -> bool {
        self.findings.iter().all(|finding| finding.severity != Severity::Error)
    }

    fn new(model: String, asked: &[Chip], options: &Options) -> Result<Self> {
        options.check()?;
        let mut chips = Vec::new();
        for chip in asked {
            if !chips.contains(chip) {
                chips.push(*chip);
            }
        }
        if chips.is_empty() {
            chips.push(Chip::wrap(options.settings().chosen_chip()));
        }
        for chip in chips.iter() {
            options.settings().note_unknown_chip(*chip.inner());
        }
        Ok(Self {
            chips,
            findings: Vec::new(),
            plans: Vec::new(),
            ranges_judged: false,
            model,
            text: None,
            estimate: None,
            spelling: options.settings().spelling.unwrap_or(Setting::to_string),
        })
    }

    fn examine(&mut self, source: mil::Result<Source>, options: &Options) -> mil::Result<()> {
        let Some(mut source) = self.unless_refused(source, &self.chips.clone())? else { return Ok(()) };
        if let Some(plan) = source.stored() {
            let Some(refusal) = Refusal::of(plan, plan.chip) else {
                self.examine_stored(plan, options)?;
                return self.judge_stored_ranges(source, options);
            };
            self.findings.extend(self.chips.iter().map(|&chip| Finding::of_stored_refusal(&refusal, chip)));
            source.take_stored();
        }
        let mut chips = self.chips.clone();
        if let Source::Graph(graph) = &source
            && let Some(program) = graph.as_written()
        {
            chips.retain(|&chip| {
                let findings = Finding::of_rules(&program.functions[0], chip);
                let is_taken = findings.iter().all(|finding| finding.severity != Severity::Error);
                self.findings.extend(findings);
                is_taken
            });
        }
        if chips.is_empty() {
            return Ok(());
        }
        let Some(job) = self.unless_refused(source.job(options), &chips)? else { return Ok(()) };
        for chip in chips {
            let planned = job.plan_and_warning(*chip.inner(), options.settings());
            if let Some((plan, warning)) = self.unless_refused(planned, &[chip])? {
                self.ranges_judged = !job.samples.is_empty();
                self.findings.extend(warning.map(|warning| Finding::of_wrong_answer(warning, chip)));
                if !options.is_as_is() {
                    self.findings.extend(Finding::of_doubts(&plan, chip)?);
                }
                self.add_plan(&plan, chip);
            }
        }
        Ok(())
    }

    /// Lowering has dealt with the hazards of the chip that it was for, but not with those of another.
    fn examine_stored(&mut self, plan: &Plan, options: &Options) -> mil::Result<()> {
        let is_new = |finding: &rules::Finding| {
            finding.severity == rules::Severity::Error || !finding.rule.applies_to(plan.chip)
        };
        for (index, source) in plan.programs.iter().enumerate() {
            let program = mil::text::parse(&source.text)?;
            for (function, &chip) in
                program.functions.iter().flat_map(|f| self.chips.iter().map(move |c| (f, c)))
            {
                for broken in rules::check(function, *chip.inner()).into_iter().filter(is_new) {
                    let mut finding = Finding::of_rule(function, &broken, chip);
                    finding.message = format!("in {}, {}", program_folder(index), finding.message);
                    finding.fix = options
                        .settings()
                        .spelt(format_args!("compile the original model with {}", CHIP.to(chip)));
                    self.findings.push(finding);
                }
            }
        }
        for chip in self.chips.clone() {
            self.findings.extend(Finding::of_doubts(plan, chip)?);
            self.add_plan(plan, chip);
        }
        Ok(())
    }

    /// A stored plan is simulated on the chip that it is for.
    fn judge_stored_ranges(&mut self, mut source: Source, options: &Options) -> mil::Result<()> {
        if options.first_given(&[SAMPLES]).is_none() {
            return Ok(());
        }
        let (_, warning) =
            source.job(options)?.plan_and_warning(*self.chips[0].inner(), options.settings())?;
        for &chip in &self.chips {
            self.findings.extend(warning.clone().map(|warning| Finding::of_wrong_answer(warning, chip)));
        }
        self.ranges_judged = true;
        Ok(())
    }

    fn add_plan(&mut self, plan: &Plan, chip: Chip) {
        self.findings.extend(Finding::of_plan(plan, chip));
        self.findings.extend(Finding::of_excess(plan, chip, self.spelling));
        if self.plans.is_empty() {
            self.estimate = Estimate::of_plan(&self.model, plan).ok();
        }
        let mut summary = summarise(plan);
        summary.chip = chip;
        self.plans.push(summary);
    }

    /// An error that is the model's fault is an answer, and becomes a finding. Any other stops the check.
    fn unless_refused<T>(&mut self, result: mil::Result<T>, chips: &[Chip]) -> mil::Result<Option<T>> {
        let Err(error) = &result else { return result.map(Some) };
        for &chip in chips {
            self.findings.push(Finding::of_refusal(error, chip).ok_or_else(|| error.clone())?);
        }
        Ok(None)
    }

    fn finish(mut self) -> Self {
        if let Some(text) = &self.text {
            for finding in self.findings.iter_mut() {
                text.locate(finding);
            }
        }
        self.findings.sort_by_key(|finding| (finding.severity, finding.line));
        self
    }
}
