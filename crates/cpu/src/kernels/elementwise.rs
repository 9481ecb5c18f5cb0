//! Activations and broadcasting arithmetic.

use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::Gelu;
use anekit_mil::{Result, shape};
use rten_simd::SimdUnaryOp;
use rten_vecmath as vecmath;

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::Machine;

#[derive(Clone, Copy, Debug)]
pub struct Activation(fn(&mut [f32]));

impl Activation {
    pub fn of(call: &Call) -> Option<Self> {
        Some(Self(match call.op.kind.as_str() {
            "relu" => |floats| floats.iter_mut().for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
            "exp" => |floats| vecmath::Exp {}.map_mut(floats),
            "tanh" => |floats| vecmath::Tanh {}.map_mut(floats),
            "sigmoid" => |floats| vecmath::Sigmoid {}.map_mut(floats),
            "silu" => |floats| vecmath::Silu {}.map_mut(floats),
            "gelu" => match Gelu::of(call).ok()? {
                Gelu::Exact => |floats| vecmath::Gelu {}.map_mut(floats),
                Gelu::Tanh => |floats| vecmath::ApproxGelu {}.map_mut(floats),
                Gelu::Sigmoid => return None,
            },
            _ => return None,
        }))
    }

    pub fn apply(self, floats: &mut [f32]) {
        (self.0)(floats);
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
}

impl Binary {
    pub fn of(call: &Call) -> Option<Self> {
        let operation = match call.op.kind.as_str() {
            "add" => Self::Add,
            "sub" => Self::Sub,
            "mul" => Self::Mul,
            "real_div" => Self::Div,
            _ => return None,
        };
        call.result_type().dtype.is_float().then_some(operation)
    }

    /// Combines each of `left` with its partner in `right`, or with its only element.
    #[inline(always)]
    pub fn apply(self, left: &mut [f32], right: &[f32]) {
        #[inline(always)]
        fn each(left: &mut [f32], right: &[f32], operation: impl Fn(f32, f32) -> f32) {
            match *right {
                [only] => left.iter_mut().for_each(|x| *x = operation(*x, only)),
                _ => left.iter_mut().zip(right).for_each(|(x, &y)| *x = operation(*x, y)),
            }
        }
        match self {
            Self::Add => each(left, right, |x, y| x + y),
            Self::Sub => each(left, right, |x, y| x - y),
            Self::Mul => each(left, right, |x, y| x * y),
            Self::Div => each(left, right, |x, y| x / y),
        }
    }
}

pub fn run(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    if let Some(activation) = Activation::of(call) {
        let x = call.tensor("x")?;
        return Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
            x.read_f32(index * TASK_ELEMENTS, part);
            activation.apply(part);
        })));
    }
    let Some(operation) = Binary::of(call) else { return Ok(None) };
    let (x, y) = (call.tensor("x")?, call.tensor("y")?);
    let rows = shape::BroadcastRows::new(&call.result_type().shape, [x.shape(), y.shape()]);
    let (x, y) = (x.to_f32(), y.to_f32());
    Ok(Some(machine.fill_rows(call, rows.width(), |index, row| {
        let [left, right] = rows.sources(index);
        match x[left] {
            [only] => row.fill(only),
            ref left => row.copy_from_slice(left),
        }
        operation.apply(row, &y[right]);
    })))
}
