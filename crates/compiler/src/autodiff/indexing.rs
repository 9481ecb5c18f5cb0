//! Gradients of ops that read or write at positions given by a tensor. That of a gather is a scatter, and the reverse.

use anekit_mil::ops::Call;
use anekit_mil::{OpKind, Result, ValueId, args, ensure};

use super::Tape;

impl Tape {
    pub(super) fn gather(&mut self, call: &Call, gradient: ValueId) -> Result<()> {
        ensure!(call.integer_or("batch_dims", 0)? == 0, "a gather with `batch_dims` has no gradient");
        let table = call.id("x")?;
        let indices = call.id("indices")?;
        let is_computed = !call.function.body.inputs.contains(&table);
        if is_computed && call.function.constant(indices).is_some() {
            return self.give(Some(table), |tape| tape.ungather(call, gradient));
        }
        // This adds straight into what the table has so far, which for a tied head is a whole table.
        let data =
            self.gradients.remove(&table).unwrap_or_else(|| self.filled(table, &self.shape(table), 0.0));
        let operands = args![
            data = data,
            indices = indices,
            updates = gradient,
            axis = call.op.arg("axis"),
            mode = "add"
        ];
        self.give(Some(table), |tape| tape.builder.op(OpKind::Scatter, operands))
    }

    /// Fixed indices need no scatter, which the engine lacks.
    fn ungather(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let axis = call.axis_or("axis", 0, "x")?;
        let mut shape = call.ty("x")?.shape.clone();
        let extent = shape[axis];
        let place = |index: i64| index.rem_euclid(extent as i64) as usize;
        let sources: Vec<_> = call.integers("indices")?.into_iter().map(place).collect();
        shape[axis] = sources.len();
        let gradient = self.reshape(gradient, &shape)?;
        self.uncopy(gradient, axis, extent, &sources)
    }

    /// The gradient of `gather_along_axis`, `gather_nd` or `topk`.
    pub(super) fn scatter_back(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let data = self.filled(gradient, &call.ty("x")?.shape, 0.0);
        let mut operands = args![data = data, updates = gradient, mode = "add"];
        if call.op.kind == OpKind::GatherNd {
            ensure!(call.integer_or("batch_dims", 0)? == 0, "a gather with `batch_dims` has no gradient");
            operands.extend(args![indices = call.id("indices")?]);
            return self.builder.op(OpKind::ScatterNd, operands);
        }
        if call.op.kind == OpKind::Topk {
            ensure!(call.op.results.len() == 2, "`topk` has a gradient only if it returns its indices");
            operands.extend(args![indices = call.op.results[1], axis = call.axis_or("axis", -1, "x")?]);
        } else {
            operands.extend(args![indices = call.id("indices")?, axis = call.op.arg("axis")]);
        }
        self.builder.op(OpKind::ScatterAlongAxis, operands)
    }

    /// The gradients of `scatter_along_axis` or `scatter_nd`. `gather` is the op that reads the same places.
    pub(super) fn scatter(&mut self, call: &Call, gradient: ValueId, gather: OpKind) -> Result<()> {
        let mode = call.text_or("mode", "add")?;
        ensure!(matches!(mode, "add" | "update"), "a scatter in the mode {mode:?} has no gradient");
        let indices = call.id("indices")?;
        let axis = call.op.arg("axis");
        self.give(call.op.arg("updates"), |tape| {
            tape.builder.op(gather, args![x = gradient, indices = indices, axis = axis])
        })?;
        self.give(call.op.arg("data"), |tape| {
            if mode == "add" {
                return Ok(gradient);
            }
            let zeros = tape.filled(gradient, &call.ty("updates")?.shape, 0.0);
            let operands =
                args![data = gradient, indices = indices, updates = zeros, axis = axis, mode = mode];
            tape.builder.op(call.op.kind, operands)
        })
    }
}
