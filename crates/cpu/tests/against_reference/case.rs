//! Random graphs, and their comparison with plain evaluation.

use anekit_cpu::{Cpu, Isa, States, Threads};
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Builder, DType, OpKind, Result, Tensor, TensorType, ValueId, args, reference};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// A random graph and its inputs.
pub struct Case {
    pub builder: Builder,
    pub inputs: Vec<Tensor>,
    pub random: rand_chacha::ChaCha8Rng,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        Self { builder: Builder::new("main"), inputs: Vec::new(), random: SeedableRng::seed_from_u64(seed) }
    }

    pub fn size(&mut self, most: usize) -> usize {
        self.random.random_range(1..=most)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    pub fn tensor(&mut self, shape: &[usize]) -> Tensor {
        Tensor::new(
            shape,
            (0..shape.iter().product()).map(|_| self.random.random_range(-1f32..1.0)).collect(),
        )
    }

    pub fn given(&mut self, tensor: Tensor) -> ValueId {
        let value = self.builder.input(&format!("input{}", self.inputs.len()), tensor.ty().clone()).unwrap();
        self.inputs.push(tensor);
        value
    }

    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        let tensor = self.tensor(shape);
        self.given(tensor)
    }

    /// A weight in any of the forms that kernels take.
    pub fn weight(&mut self, shape: &[usize]) -> ValueId {
        let floats = self.tensor(shape);
        let codes = |dtype| {
            Tensor::from_integers(
                TensorType::new(dtype, shape),
                floats.to_f64().iter().map(|x| (x * 127.0) as i128),
            )
        };
        let (codes, coding) = match self.size(6) {
            1 => return self.given(floats),
            2 => {
                let scales = self.tensor(&shape[..1]).to_f32().iter().map(|scale| scale / 512.0).collect();
                (codes(DType::Int8), Coding::Scales(Tensor::new(&shape[..1], scales)))
            }
            3 => (codes(DType::UInt4), Coding::Table(self.tensor(&[16]))),
            _ => {
                let dtype = self.pick(&[DType::Fp32, DType::Fp16, DType::Bf16]);
                return self.builder.tensor(floats.cast(dtype));
            }
        };
        Compressed { codes, coding }.emit(&mut self.builder).unwrap()
    }

    /// Follows `y` with a few ops that can be fused or that keep its layout.
    pub fn epilogues(&mut self, mut y: ValueId) -> Result<ValueId> {
        for _ in 1..self.size(4) {
            let full = self.builder.ty(y).shape.clone();
            let broadcast: Vec<_> = full.iter().map(|&extent| self.pick(&[extent, 1])).collect();
            let shape = self.pick(&[&full[..], &broadcast, &broadcast[1..], &[]]);
            let other = self.tensor(shape);
            let other = if self.size(2) == 1 { self.given(other) } else { self.builder.tensor(other) };
            let (left, right) = self.pick(&[(y, other), (other, y)]);
            let kinds = [
                OpKind::Add,
                OpKind::Mul,
                OpKind::Sub,
                OpKind::Maximum,
                OpKind::Minimum,
                OpKind::Silu,
                OpKind::Gelu,
                OpKind::Relu,
                OpKind::Tanh,
                OpKind::Sigmoid,
                OpKind::Clip,
                OpKind::LeakyRelu,
            ];
            y = match self.pick(&kinds) {
                kind @ (OpKind::Add | OpKind::Mul | OpKind::Sub | OpKind::Maximum | OpKind::Minimum) => {
                    self.builder.op(kind, args![x = left, y = right])?
                }
                OpKind::Clip => self.builder.op(OpKind::Clip, args![x = y, alpha = -0.5f32, beta = 2f32])?,
                kind => self.builder.op(kind, args![x = y])?,
            };
        }
        Ok(y)
    }

    /// A shape that broadcasts to `full`.
    pub fn narrower(&mut self, full: &[usize]) -> Vec<usize> {
        let first = self.size(full.len() + 1) - 1;
        full[first..].iter().map(|&extent| self.pick(&[extent, extent, 1])).collect()
    }

    pub fn maybe(&mut self, shape: &[usize]) -> Option<Tensor> {
        self.pick(&[true, false]).then(|| self.tensor(shape))
    }
}

/// Builds many cases and runs each twice, so that the second run sees used buffers and states.
pub fn compare(build: impl Fn(&mut Case) -> Result<ValueId>) {
    compare_some(80, build);
}

pub fn compare_some(cases: u64, build: impl Fn(&mut Case) -> Result<ValueId>) {
    let engines: Vec<_> =
        Isa::available().into_iter().map(|isa| (isa, Cpu::with_isa(Threads::new(2), isa))).collect();
    for seed in 0..cases {
        let mut case = Case::new(seed);
        let result = build(&mut case).unwrap();
        case.builder.output("result", result).unwrap();
        let function = case.builder.finish();
        let later = |input: &Tensor| match input.as_slice::<i32>() {
            Some(positions) => {
                // A word of `visible` may have any bits.
                let moved = positions.iter().map(|at| at.wrapping_add(positions.len() as i32));
                Tensor::new(input.shape(), moved.collect())
            }
            None => input.clone(),
        };
        let calls = [case.inputs.clone(), case.inputs.iter().map(later).collect()];
        let mut states = reference::States::new();
        let expected = calls
            .each_ref()
            .map(|inputs| reference::evaluate(&function, inputs, &mut states).unwrap().remove(0));
        for (isa, cpu) in &engines {
            let prepare = if seed % 5 == 4 { Cpu::prepare_unfused } else { Cpu::prepare };
            let executable = prepare(cpu, function.clone()).unwrap();
            let mut states = States::default();
            for (inputs, expected) in calls.iter().zip(&expected) {
                let actual = executable.run(inputs, &mut states).unwrap();
                assert_close(&actual[0], expected, &format!("{isa:?}, seed {seed}"));
            }
        }
    }
}

pub fn assert_close(actual: &Tensor, expected: &Tensor, case: &str) {
    assert_eq!(actual.shape(), expected.shape(), "{case}");
    for (actual, expected) in actual.to_f64().into_iter().zip(expected.to_f64()) {
        assert!(
            (actual - expected).abs() <= 1e-4 * (1.0 + expected.abs()),
            "{case}: {actual} for {expected}"
        );
    }
}
