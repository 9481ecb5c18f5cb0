//! Looks tokens up in a table.

use anekit_mil::shape::MAX_ELEMENTS;
use anekit_mil::{Arg, DType, OpKind, Result, ValueId, args};

use super::{Layers, Part, Shape, list};

/// A table that needs more parts than this is left whole, and refused for its size.
const MOST_PARTS: usize = 16;

impl Layers<'_> {
    /// The rows of a table of `[rows, width]`.
    pub fn embedding(
        &mut self,
        path: &str,
        indices: impl Into<Arg>,
        [rows, width]: [usize; 2],
    ) -> Result<ValueId> {
        self.enter(path);
        // Gemma 4's table for its layers has more numbers than one tensor may.
        let fits = |&count: &usize| rows.is_multiple_of(count) && rows / count * width <= MAX_ELEMENTS;
        match (1..=MOST_PARTS).find(fits) {
            Some(count @ 2..) => self.rows_of_parts(path, indices.into(), [rows / count, width], count),
            _ => self.rows_of(path, indices.into(), [rows, width], Part::WHOLE),
        }
    }

    /// Looks every index up in each of `count` parts of this shape, and keeps the row from the part that it falls in.
    fn rows_of_parts(
        &mut self,
        path: &str,
        indices: Arg,
        shape: [usize; 2],
        count: usize,
    ) -> Result<ValueId> {
        let [rows, _] = shape;
        let within = self.op(OpKind::Mod, args![x = indices.clone(), y = rows])?;
        let column = self.op(OpKind::ExpandDims, args![x = indices, axes = list([-1])])?;
        let mut chosen = self.rows_of(path, within.into(), shape, Part { index: 0, count })?;
        for index in 1..count {
            let found = self.rows_of(path, within.into(), shape, Part { index, count })?;
            let is_here = self.op(OpKind::GreaterEqual, args![x = column, y = index * rows])?;
            chosen = self.op(OpKind::Select, args![cond = is_here, a = found, b = chosen])?;
        }
        Ok(chosen)
    }

    fn rows_of(
        &mut self,
        path: &str,
        indices: Arg,
        [rows, width]: [usize; 2],
        part: Part,
    ) -> Result<ValueId> {
        let table = self.parameter(path, "weight", Shape::matrix(rows, width), part)?;
        let rows = self.op(OpKind::Gather, args![x = table, indices = indices, axis = 0])?;
        if self.builder.ty(rows).dtype == DType::Fp32 {
            return Ok(rows);
        }
        self.op(OpKind::Cast, args![x = rows, dtype = "fp32"])
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use anekit_mil::reference::{States, evaluate};
    use anekit_mil::{Builder, Result, Tensor};

    use crate::checkpoint::Checkpoint;
    use crate::layers::{Layers, Parameters};

    #[test]
    fn a_table_in_parts_gives_the_rows_of_the_whole() -> Result<()> {
        const PATH: &str = "model.embed_tokens";
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models/llama");
        let mut parameters = Parameters::new(Checkpoint::open(&folder)?, "model.");
        let mut layers = Layers::new(Builder::new("main"), &mut parameters);
        let tokens = Tensor::new([1, 260], (0..260).rev().collect());
        let indices = layers.builder.input("tokens", tokens.ty().clone())?;
        let whole = layers.embedding(PATH, indices, [260, 32])?;
        let in_parts = layers.rows_of_parts(PATH, indices.into(), [65, 32], 4)?;
        let (function, _) = layers.finish(&[("whole", whole), ("in_parts", in_parts)])?;
        let outputs = evaluate(&function, &[tokens], &mut States::new())?;
        assert!(outputs[0] == outputs[1]);
        Ok(())
    }
}
