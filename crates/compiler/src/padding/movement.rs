//! Where the ops that only move elements take the padding.

use anekit_mil::ops::{Class, layout, movement};
use anekit_mil::{OpKind, Tensor};

use super::rules::labels;
use super::{Line, Ops, Pair, Places, Prover, pairs};

impl Prover<'_> {
    pub(super) fn movement(&self, op: Ops) -> Option<Places> {
        match (op.small.op.kind, op.small.op.kind.class()?) {
            (_, Class::Reshape) => self.reshape(op),
            (_, Class::Slice) => self.slice(op),
            (OpKind::Tile, _) => self.tile(op),
            (OpKind::Concat, _) => self.concat(op),
            (OpKind::Gather | OpKind::GatherNd, _) => self.gather(op),
            (OpKind::GatherAlongAxis, _) => {
                let axis = op.small.axis_or("axis", 0, "x").ok()?;
                let rank = self.rank(op.result())?;
                let result = labels(rank, |_| false);
                let operands = [("x", labels(rank, |other| other == axis)), ("indices", result.clone())];
                self.result(op, &self.solve_for(op, &operands)?, &result)
            }
            _ => None,
        }
    }

    /// Takes the axes of `x` and of the result in groups that hold the same elements.
    fn reshape(&self, op: Ops) -> Option<Places> {
        let mut sources = self.places_of(op.operand("x")?)?.0.into_iter().filter(|line| line.extent != 1);
        let wanted: Vec<_> =
            (0..self.rank(op.result())?).map(|axis| self.extents(op.result(), axis)).collect();
        let mut lines = Vec::new();
        let mut group: Vec<Line> = Vec::new();
        for end in 1..=wanted.len() {
            let targets = &wanted[lines.len()..end];
            let count: usize = targets.iter().map(|extents| extents.large).product();
            let held = |group: &[Line]| group.iter().map(|line| line.extent).product::<usize>();
            while held(&group) < count {
                group.push(sources.next()?);
            }
            if held(&group) == count {
                lines.extend(regrouped(&std::mem::take(&mut group), targets)?);
            }
        }
        Some(Places(lines))
    }

    fn slice(&self, op: Ops) -> Option<Places> {
        let x = self.places_of(op.operand("x")?)?;
        let (small, large) = (layout::spans(&op.small).ok()?, layout::spans(&op.large).ok()?);
        let mut lines = Vec::new();
        for ((line, small), large) in x.0.iter().zip(small).zip(large) {
            let place = |index: usize| {
                let source = line.places[small.start.checked_add_signed(index as isize * small.step)?];
                let distance = source as isize - large.start as isize;
                let place = usize::try_from(distance / large.step).ok()?;
                (distance % large.step == 0 && place < large.length).then_some(place)
            };
            let places = (0..small.length).map(place).collect::<Option<Vec<_>>>()?;
            lines.extend((!small.squeezed).then(|| Line::new(places, large.length)));
        }
        Some(Places(lines))
    }

    fn tile(&self, op: Ops) -> Option<Places> {
        let x = self.places_of(op.operand("x")?)?;
        let (small, large) = (movement::repeats(&op.small).ok()?, movement::repeats(&op.large).ok()?);
        let line = |(axis, line): (usize, Line)| {
            Line::merged(&[self.guess_line(Pair { small: small[axis], large: large[axis] }), line])
        };
        Some(Places(x.0.into_iter().enumerate().map(line).collect()))
    }

    fn concat(&self, op: Ops) -> Option<Places> {
        let axis = layout::concat_axis(&op.small).ok()?;
        let rank = self.rank(op.result())?;
        if op.small.flag("interleave").ok()? || !self.is_rest_same(op, &["values"]) {
            return None;
        }
        let parts = pairs(op.small.op.list("values"), op.large.op.list("values"))?;
        let parts = parts.into_iter().map(|part| self.places_of(part)).collect::<Option<Vec<_>>>()?;
        let mut result = parts[0].clone();
        let mut places = Vec::new();
        let mut extent = 0;
        for Places(lines) in &parts {
            let agrees = |other: usize| other == axis || lines[other] == result.0[other];
            if lines.len() != rank || !(0..rank).all(agrees) {
                return None;
            }
            places.extend(lines[axis].places.iter().map(|place| extent + place));
            extent += lines[axis].extent;
        }
        result.0[axis] = Line::new(places, extent);
        Some(result)
    }

    /// Along an axis with padding, the indices must be constants that pick the same elements.
    fn gather(&self, op: Ops) -> Option<Places> {
        if op.small.integer_or("batch_dims", 0).ok()? != 0 || !self.is_rest_same(op, &["x", "indices"]) {
            return None;
        }
        let x = self.places_of(op.operand("x")?)?.0;
        let indices = op.operand("indices")?;
        let has_coordinates = op.small.op.kind == OpKind::GatherNd;
        let picked = if has_coordinates {
            0..self.small.ty(indices.small).width()
        } else {
            let axis = op.small.axis_or("axis", 0, "x").ok()?;
            axis..axis + 1
        };
        let rank = self.rank(indices)?;
        let picks = if x[picked.clone()].iter().all(Line::is_whole) {
            let closed = labels(rank, |axis| has_coordinates && axis + 1 == rank);
            self.solve(&[(indices, closed)])?;
            self.places_of(indices)?
        } else {
            let picks = self.guess(indices);
            let (small, large) =
                self.small.constant(indices.small).zip(self.large.constant(indices.large))?;
            if !picks.joins(small.shape(), large.shape()) {
                return None;
            }
            pick_alike(small, &picks.take(large), &x[picked.clone()]).then_some(picks)?
        };
        let picks = &picks.0[..rank - usize::from(has_coordinates)];
        Some(Places([&x[..picked.start], picks, &x[picked.end..]].concat()))
    }
}

/// Whether indices into some axes name the same elements as those into the padded axes, whose lines take turns.
fn pick_alike(small: &Tensor, large: &Tensor, lines: &[Line]) -> bool {
    let from_start = |index: i128, extent: usize| if index < 0 { index + extent as i128 } else { index };
    small.integers().zip(large.integers()).zip(lines.iter().cycle()).all(|((small, large), line)| {
        let place =
            usize::try_from(from_start(small, line.len())).ok().and_then(|index| line.places.get(index));
        place.is_some_and(|&place| place as i128 == from_start(large, line.extent))
    })
}

/// The lines of axes of these extents that hold what the `sources` do, if the padding falls on whole rows of them.
fn regrouped(sources: &[Line], targets: &[Pair<usize>]) -> Option<Vec<Line>> {
    if sources.iter().all(Line::is_whole) {
        return Some(targets.iter().map(|extents| Line::run(0, extents.large, extents.large)).collect());
    }
    let merged = Line::merged(sources);
    if merged.len() == 0 || merged.len() != targets.iter().map(|extents| extents.small).product() {
        return None;
    }
    let mut lines = Vec::new();
    let mut strides = Pair { small: 1, large: 1 };
    for extents in targets.iter().rev() {
        let place = |index: usize| merged.places[index * strides.small] / strides.large % extents.large;
        lines.insert(0, Line::new((0..extents.small).map(place), extents.large));
        strides = Pair { small: strides.small * extents.small, large: strides.large * extents.large };
    }
    (Line::merged(&lines) == merged).then_some(lines)
}
