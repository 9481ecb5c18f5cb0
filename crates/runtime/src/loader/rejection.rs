//! What to do when Apple's compiler rejects a program, which it does without saying why.
//!
//! First the programs get fewer layers. Then the rejected one is halved until one op is left, and that form of op
//! stays on the host from then on. Each rejection costs a wait, so a half is only tried when it must be.
//!
//! A crash or a failed load says nothing against any op, so it only ever leads to fewer layers.

use std::sync::Arc;

use anekit_compiler::plan::Run;
use anekit_compiler::{PlanOptions, Veto};
use anekit_mil::{Error, Fault, Function, Literal, Op, Result, ValueId};

use super::Loader;
use crate::any::abandon;
use crate::cache::Key;

const REASON: &str = "Apple's compiler rejected this form of op on this Mac";

/// Whether another plan may succeed where one met this error.
pub fn may_work_round(error: &Error) -> bool {
    matches!(error.fault(), Some(Fault::Rejected | Fault::Crashed | Fault::Unloadable))
}

/// An op's kind, its operands' types and its attributes: the same in every layer.
fn form(function: &Function, op: &Op) -> String {
    let operand = |&value: &ValueId| match &function[value].constant {
        Some(Literal::Text(text)) => format!("{text:?}"),
        Some(Literal::Tensor(tensor)) if !tensor.dtype().is_float() && tensor.count() <= 16 => {
            format!("{:?}", tensor.to_f64())
        }
        Some(_) => format!("constant {}", function[value].ty),
        None => function[value].ty.to_string(),
    };
    let argument = |(name, values): &(String, Vec<ValueId>)| {
        format!("{name} = {}", values.iter().map(operand).collect::<Vec<_>>().join(" "))
    };
    format!("{}({})", op.kind, op.args.iter().map(argument).collect::<Vec<_>>().join(", "))
}

fn veto(forms: Vec<String>) -> Veto {
    Arc::new(move |function, op| forms.contains(&form(function, op)).then(|| REASON.into()))
}

impl Loader<'_> {
    fn rejections(&self) -> (Key, Vec<String>) {
        let key = Key::new("rejections", &[&self.machine]);
        let forms =
            self.cache.as_ref().and_then(|cache| cache.get(&key)).map_or_else(Vec::new, |(forms, _)| forms);
        (key, forms)
    }

    /// Keeps on the host the forms that this Mac has rejected before.
    pub(super) fn remembered_veto(&self) -> Option<Veto> {
        let (_, forms) = self.rejections();
        if forms.is_empty() { None } else { Some(veto(forms)) }
    }

    /// Changes the options so that `run`, the part of `function` whose program met `error`, is planned another way.
    pub(super) fn work_round(
        &self,
        error: Error,
        function: &Function,
        run: &Run,
        plan_options: &mut PlanOptions,
    ) -> Result<()> {
        if run.layers > 1 {
            let what = match error.fault() {
                Some(Fault::Crashed) => "Apple's compiler crashed on",
                Some(Fault::Unloadable) => "the driver refused",
                _ => "Apple's compiler rejected",
            };
            self.settings.note(format!(
                "{what} a program of {} layers; trying {}",
                run.layers,
                run.layers / 2
            ));
            plan_options.layers_per_program = Some(run.layers / 2);
            return Ok(());
        }
        if error.fault() != Some(Fault::Rejected) {
            return Err(error);
        }
        let is_rejected = |ops: &[usize]| {
            let Ok(source) = anekit_compiler::lower_alone(function, ops, plan_options) else {
                return Ok(false);
            };
            match self.load_unchecked(&source) {
                Err(error) if error.fault() == Some(Fault::Rejected) => Ok(true),
                // It compiled, which is all that is asked here.
                Err(error) if error.fault() == Some(Fault::Unloadable) => Ok(false),
                Err(error) => Err(error),
                Ok((program, _)) => {
                    abandon(&program);
                    Ok(false)
                }
            }
        };
        if run.ops.len() > 1 {
            self.settings.note(format!(
                "Apple's compiler rejected a program; looking for the cause among its {} ops",
                run.ops.len()
            ));
        }
        let mut suspects = &run.ops[..];
        let mut smallest_rejected = run.ops.len();
        while suspects.len() > 1 {
            let (first, second) = suspects.split_at(suspects.len() / 2);
            if is_rejected(first)? {
                suspects = first;
                smallest_rejected = first.len();
            } else {
                suspects = second;
            }
        }
        if smallest_rejected > 1 && !is_rejected(suspects)? {
            let most = smallest_rejected.div_ceil(2);
            self.settings.note(format!("no single op is at fault; trying programs of {most} ops at most"));
            plan_options.ops_per_program = Some(most);
            return Ok(());
        }

        let op = &function.body.ops[suspects[0]];
        let culprit = form(function, op);
        self.settings.note(format!(
            "Apple's compiler rejects {}, so every {culprit} stays on the host until `anekit cache clear`",
            function.describe(op)
        ));
        plan_options.vetoes.push(veto(vec![culprit.clone()]));
        plan_options.layers_per_program = self.settings.layers_per_program;
        if let Some(cache) = &self.cache {
            let (key, mut forms) = self.rejections();
            forms.push(culprit);
            cache.put(
                &key,
                &format!("{}; forms of op: {}", self.machine, forms.len()),
                &forms,
                &[],
                self.settings,
            );
        }
        Ok(())
    }
}
