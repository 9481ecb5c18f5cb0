//! The estimator's rules, each against the report that it comes from.

use anekit_mil::{Builder, DType, OpKind, Tensor, TensorType, ValueId, args, f16};

use super::{Machine, Work, work};

/// A program under construction, in fp16.
struct Program(Builder);

impl Program {
    fn input(&mut self, shape: &[usize]) -> ValueId {
        let name = format!("x{}", self.0.function().values.len());
        self.0.input(&name, TensorType::new(DType::Fp16, shape)).unwrap()
    }

    /// 64 tokens of 256 channels, as in mil-hwx-compiler's cases.
    fn tokens(&mut self) -> ValueId {
        self.input(&[1, 64, 256])
    }

    fn constant(&mut self, shape: &[usize]) -> ValueId {
        self.0.tensor(Tensor::zeros(TensorType::new(DType::Fp16, shape)))
    }

    fn unary(&mut self, kind: OpKind, x: ValueId) -> ValueId {
        self.0.op(kind, args![x = x]).unwrap()
    }

    fn binary(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> ValueId {
        self.0.op(kind, args![x = x, y = y]).unwrap()
    }

    fn with_scalar(&mut self, kind: OpKind, x: ValueId) -> ValueId {
        self.0.op(kind, args![x = x, y = f16::EPSILON]).unwrap()
    }

    fn reduce(&mut self, kind: OpKind, x: ValueId) -> ValueId {
        self.0.op(kind, args![x = x, axes = [1, 2, 3], keep_dims = true]).unwrap()
    }

    fn layer_norm(&mut self, x: ValueId) -> ValueId {
        self.0.op(OpKind::LayerNorm, args![x = x, axes = [2]]).unwrap()
    }

    fn project(&mut self, x: ValueId) -> ValueId {
        let weight = self.constant(&[256, 256]);
        self.binary(OpKind::Matmul, x, weight)
    }

    /// A 1x1 convolution of 2048 channels.
    fn conv(&mut self, positions: usize, dtype: DType) -> ValueId {
        let x = self.input(&[1, 2048, 1, positions]);
        let mut weight = self.0.tensor(Tensor::zeros(TensorType::new(dtype, [2048, 2048, 1, 1])));
        if dtype != DType::Fp16 {
            let scale = self.constant(&[2048, 1, 1, 1]);
            weight =
                self.0.op(OpKind::ConstexprBlockwiseShiftScale, args![data = weight, scale = scale]).unwrap();
        }
        self.0.op(OpKind::Conv, args![x = x, weight = weight]).unwrap()
    }

    fn rms_norm(&mut self) -> ValueId {
        let x = self.input(&[1, 2048, 1, 1]);
        let sizes = self.unary(OpKind::Abs, x);
        let largest = self.reduce(OpKind::ReduceMax, sizes);
        let bounded = self.binary(OpKind::RealDiv, x, largest);
        let squares = self.unary(OpKind::Square, bounded);
        let mean = self.reduce(OpKind::ReduceMean, squares);
        let guarded = self.with_scalar(OpKind::Add, mean);
        let root = self.unary(OpKind::Sqrt, guarded);
        let divisor = self.binary(OpKind::Mul, root, largest);
        self.binary(OpKind::RealDiv, x, divisor)
    }

    fn attention(&mut self, [query, key, value]: [ValueId; 3]) -> ValueId {
        let scores = self.0.op(OpKind::Matmul, args![x = query, y = key, transpose_y = true]).unwrap();
        let scaled = self.with_scalar(OpKind::Mul, scores);
        let weights = self.unary(OpKind::Softmax, scaled);
        self.binary(OpKind::Matmul, weights, value)
    }

    fn block(&mut self) -> ValueId {
        let x = self.tokens();
        let normed = self.layer_norm(x);
        let operands = [(); 3].map(|()| self.project(normed));
        let attended = self.attention(operands);
        let projected = self.project(attended);
        let x = self.binary(OpKind::Add, x, projected);
        let normed = self.layer_norm(x);
        let hidden = self.project(normed);
        let hidden = self.unary(OpKind::Gelu, hidden);
        let projected = self.project(hidden);
        self.binary(OpKind::Add, x, projected)
    }
}

fn works(build: impl FnOnce(&mut Program) -> ValueId) -> Vec<Work> {
    let mut program = Program(Builder::new("main"));
    let y = build(&mut program);
    program.0.output("y", y).unwrap();
    let function = program.0.finish();
    work(&function, &function.computations().collect::<Vec<_>>(), &function.body.outputs)
}

fn tasks(chip: &str, build: impl FnOnce(&mut Program) -> ValueId) -> f64 {
    let machine = Machine::of(chip.parse().unwrap());
    works(build).iter().map(|work| machine.tasks(work)).sum()
}

fn ms(chip: &str, build: impl FnOnce(&mut Program) -> ValueId) -> f64 {
    let machine = Machine::of(chip.parse().unwrap());
    works(build).iter().map(|work| machine.time(work).ms).sum()
}

/// Applies the named steps to an input, in order.
fn chain(program: &mut Program, steps: &str) -> ValueId {
    let mut x = program.tokens();
    for step in steps.split(' ') {
        x = match step {
            "product" => program.project(x),
            "scale" => program.with_scalar(OpKind::Mul, x),
            "layer_norm" => program.layer_norm(x),
            "bias" => {
                let bias = program.constant(&[1, 1, 256]);
                program.binary(OpKind::Add, x, bias)
            }
            "broadcast" => {
                let row = program.input(&[1, 1, 256]);
                program.binary(OpKind::Add, x, row)
            }
            "add" | "real_div" | "pow" => {
                let y = program.tokens();
                program.binary(OpKind::from_name(step), x, y)
            }
            _ => program.unary(OpKind::from_name(step), x),
        };
    }
    x
}

#[test]
fn short_chains_take_the_tasks_that_apples_compiler_gave_them() {
    let table = [
        ("product", 2),
        ("product bias", 2),
        ("product scale", 2),
        ("product gelu", 2),
        ("product bias relu", 2),
        ("product add", 4),
        ("product product", 3),
        ("gelu product", 3),
        ("scale product", 3),
        ("product gelu product", 3),
        ("add", 1),
        ("broadcast", 2),
        ("bias", 2),
        ("real_div", 2),
        ("pow", 3),
        ("layer_norm", 3),
        ("layer_norm gelu", 4),
        ("layer_norm product", 5),
        ("softmax", 6),
        ("product softmax", 7),
        ("softmax product", 8),
    ];
    for (steps, expected) in table {
        assert_eq!(tasks("m2", |program| chain(program, steps)), f64::from(expected), "{steps}");
    }
}

#[test]
fn a_norm_and_a_block_take_the_tasks_that_apples_compiler_gave_them() {
    assert_eq!(tasks("m2", Program::rms_norm), 7.0);
    let with_gain = |program: &mut Program| {
        let unit = program.rms_norm();
        let gain = program.constant(&[1, 2048, 1, 1]);
        program.binary(OpKind::Mul, unit, gain)
    };
    assert_eq!(tasks("m2", with_gain), 8.0);
    assert!((24.0..=25.0).contains(&tasks("m2", Program::block)));
}

#[test]
fn only_the_m1_takes_more_tasks_for_more_heads() {
    for (heads, on_m1) in [(1, 9.0), (4, 18.0), (12, 42.0)] {
        let attention = |program: &mut Program| {
            let operands = [(); 3].map(|()| program.input(&[heads, 128, 64]));
            program.attention(operands)
        };
        assert_eq!(tasks("m1", attention), on_m1);
        assert_eq!(tasks("m2", attention), 9.0);
    }
}

#[test]
fn a_pass_takes_only_so_many_ops() {
    for (steps, expected) in
        [("add relu", 1), ("add gelu", 2), ("abs scale abs scale", 2), ("product gelu relu", 3)]
    {
        assert_eq!(tasks("m6", |program| chain(program, steps)), f64::from(expected), "{steps}");
    }
}

#[test]
fn a_value_that_is_read_twice_ends_its_pass() {
    let gated = |program: &mut Program| {
        let x = chain(program, "product");
        let gate = program.unary(OpKind::Sigmoid, x);
        program.binary(OpKind::Mul, x, gate)
    };
    assert_eq!(tasks("m2", gated), 4.0);
}

#[test]
fn int8_weights_stream_faster_except_on_the_m1() {
    for (chip, gains) in [("m1", 0.99..1.01), ("m2-pro", 1.3..2.0), ("m5-max", 1.6..2.0), ("m6", 1.6..2.0)] {
        let [plain, packed] =
            [DType::Fp16, DType::Int8].map(|dtype| ms(chip, |program| program.conv(32, dtype)));
        assert!(gains.contains(&(plain / packed)), "{chip}: {plain} ms against {packed}");
    }
}

#[test]
fn the_m6s_second_engine_takes_half_of_many_positions() {
    let ms_of_products = |chip, positions| {
        let machine = Machine::of(chip);
        let layer = Work { tasks: 1, macs: 512.0 * 512.0 * positions, positions, ..Work::default() };
        machine.time(&layer).ms
    };
    for (chip, growth) in [("m5", 1.8..2.0), ("m6", 0.9..1.15)] {
        let chip = chip.parse().unwrap();
        assert!(growth.contains(&(ms_of_products(chip, 256.0) / ms_of_products(chip, 128.0))), "{chip}");
    }
}
