//! Comparisons, Boolean ops and integer arithmetic, which build masks and indices.

use std::borrow::Cow;

use anekit_mil::ops::Call;
use anekit_mil::{DType, OpKind, Result, Tensor};
use bytemuck::Pod;

use crate::gemm::Machine;
use crate::view::Operand;

/// The elements of the left operand that are laid out at a time.
const BLOCK: usize = 512;

pub fn run(machine: &Machine, call: &Call) -> Result<Option<Tensor>> {
    if call.op.kind == OpKind::LogicalNot {
        let x = call.tensor("x")?.bytes();
        return Ok(Some(machine.fill_typed(call.result_type(), |start, part: &mut [u8]| {
            part.iter_mut().zip(&x[start..]).for_each(|(y, &x)| *y = u8::from(x == 0));
        })));
    }
    if !call.has("x") || !call.has("y") {
        return Ok(None);
    }
    let x = call.tensor("x")?;
    let y = call.tensor("y")?;
    let dtype = call.ty("x")?.dtype;
    if dtype.is_float() {
        let is_comparison = call.result_type().dtype == DType::Bool && dtype != DType::Fp64;
        return Ok(if is_comparison {
            Pair::new(machine, call, x.to_f32(), y.to_f32())?.compare()
        } else {
            None
        });
    }
    if x.dtype() != dtype || y.dtype() != dtype {
        return Ok(None);
    }
    macro_rules! integers {
        ($ty:ty) => {{
            let pair = Pair::<$ty>::new(machine, call, stored(x), stored(y))?;
            match call.op.kind {
                OpKind::Add => Some(pair.zip(<$ty>::wrapping_add)),
                OpKind::Sub => Some(pair.zip(<$ty>::wrapping_sub)),
                OpKind::Mul => Some(pair.zip(<$ty>::wrapping_mul)),
                _ => pair.compare(),
            }
        }};
    }
    Ok(match dtype {
        DType::Int32 => integers!(i32),
        DType::Int64 => integers!(i64),
        DType::Bool => {
            let pair = Pair::<u8>::new(machine, call, stored(x), stored(y))?;
            match call.op.kind {
                OpKind::LogicalAnd => Some(pair.zip(|x, y| u8::from((x != 0) & (y != 0)))),
                OpKind::LogicalOr => Some(pair.zip(|x, y| u8::from((x != 0) | (y != 0)))),
                OpKind::LogicalXor => Some(pair.zip(|x, y| u8::from((x != 0) ^ (y != 0)))),
                _ => None,
            }
        }
        _ => None,
    })
}

fn stored<T: Pod>(tensor: &Tensor) -> Cow<'_, [T]> {
    bytemuck::cast_slice(tensor.bytes()).into()
}

/// The two operands of an op.
struct Pair<'a, T: Clone> {
    machine: &'a Machine,
    call: &'a Call<'a>,
    x: Operand<'a, T>,
    y: Operand<'a, T>,
}

impl<'a, T: Pod + PartialOrd + Sync> Pair<'a, T> {
    fn new(machine: &'a Machine, call: &'a Call, x: Cow<'a, [T]>, y: Cow<'a, [T]>) -> Result<Self> {
        let shape = &call.result_type().shape;
        let x = Operand::new(x, &call.ty("x")?.shape, shape);
        let y = Operand::new(y, &call.ty("y")?.shape, shape);
        Ok(Self { machine, call, x, y })
    }

    fn compare(self) -> Option<Tensor> {
        let swapped = |pair: Self| Self { x: pair.y, y: pair.x, ..pair };
        let less = |pair: Self| pair.zip(|x, y| u8::from(x < y));
        let at_most = |pair: Self| pair.zip(|x, y| u8::from(x <= y));
        Some(match self.call.op.kind {
            OpKind::Equal => self.zip(|x, y| u8::from(x == y)),
            OpKind::NotEqual => self.zip(|x, y| u8::from(x != y)),
            OpKind::Less => less(self),
            OpKind::LessEqual => at_most(self),
            OpKind::Greater => less(swapped(self)),
            OpKind::GreaterEqual => at_most(swapped(self)),
            _ => return None,
        })
    }

    fn zip<U: Pod + Send>(&self, function: impl Fn(T, T) -> U + Sync) -> Tensor {
        let isa = self.machine.isa;
        self.machine.fill_typed(self.call.result_type(), |start, part: &mut [U]| {
            let mut left = [T::zeroed(); BLOCK];
            let mut right = [T::zeroed(); BLOCK];
            for (start, block) in (start..).step_by(BLOCK).zip(part.chunks_mut(BLOCK)) {
                self.x.read(start, &mut left[..block.len()]);
                self.y.read(start, &mut right[..block.len()]);
                isa.vectorized(
                    #[inline(always)]
                    || {
                        for ((result, &x), &y) in block.iter_mut().zip(&left).zip(&right) {
                            *result = function(x, y);
                        }
                    },
                );
            }
        })
    }
}
