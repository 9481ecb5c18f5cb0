//! Programs that hold the samples of the table, so that a Mac can try every form.
//!
//! A sample is an op's arguments, as `name=value` between spaces; `data/README.md` lists the values.

use std::collections::HashMap;

use anekit_mil::ops::compressed::Coding;
use anekit_mil::{
    Arg, Builder, DType, Function, Literal, OpKind, Result, Tensor, TensorType, ValueId, args, f16, invalid,
};

use super::Row;
use crate::Chip;
use crate::compress::Int8Op;
use crate::passes::finished;

/// The attributes that a sample need not repeat.
const DEFAULTS: &[(OpKind, &str)] = &[
    (OpKind::Conv, "strides=[1,1] pad_type=valid pad=[0,0,0,0] dilations=[1,1] groups=1"),
    (OpKind::MaxPool, "strides=[1,1] pad_type=valid pad=[0,0,0,0] ceil_mode=false"),
    (
        OpKind::AvgPool,
        "strides=[1,1] pad_type=valid pad=[0,0,0,0] ceil_mode=false exclude_padding_from_average=false",
    ),
    (OpKind::Matmul, "transpose_x=false transpose_y=false"),
    (OpKind::Concat, "interleave=false"),
];
/// The step of the int8 activations, which covers every input.
const STEP: f32 = 1.0 / 32.0;

/// One program, with inputs and outputs of its own for each row.
pub struct Samples {
    pub function: Function,
    /// By the names of the ports.
    pub inputs: HashMap<String, Tensor>,
    /// The name of the output that shows each row.
    pub outputs: Vec<String>,
}

impl Samples {
    /// `chip` decides how int8 weights are spelt, in a sample that does not say.
    pub fn new(rows: &[&Row], chip: Chip) -> Result<Self> {
        let mut writer = Writer { builder: Builder::new("main"), inputs: HashMap::new(), drawn: 0, chip };
        let outputs = rows.iter().map(|row| writer.sample(row)).collect::<Result<_>>()?;
        let function = finished(writer.builder.function());
        Ok(Self { function, inputs: writer.inputs, outputs })
    }
}

struct Writer {
    builder: Builder,
    inputs: HashMap<String, Tensor>,
    /// How many numbers have been made up.
    drawn: usize,
    chip: Chip,
}

impl Writer {
    fn sample(&mut self, row: &Row) -> Result<String> {
        // A weight is tried in the op that its sample names.
        let (kind, text) = match row.sample.split_once(": ") {
            Some((name, text)) => (OpKind::from_name(name), text),
            None => (row.form.op, row.sample),
        };
        let defaults = DEFAULTS.iter().find(|(op, _)| *op == kind).map_or("", |(_, defaults)| defaults);
        let mut arguments: Vec<(&str, Arg)> = Vec::new();
        for argument in text.split(' ').chain(defaults.split_whitespace()) {
            let (name, value) =
                argument.split_once('=').ok_or_else(|| invalid!("`{argument}` has no value"))?;
            if arguments.iter().all(|(given, _)| *given != name) {
                arguments.push((name, self.argument(value)?));
            }
        }
        if kind == OpKind::Identity {
            // Lowering only returns a value so when another output is made from it.
            let beside = self.builder.op(OpKind::Tanh, arguments.clone())?;
            self.output(beside)?;
        }
        let result = self.builder.op(kind, arguments)?;
        let readable = match self.builder.ty(result).dtype {
            DType::Bool => self.builder.op(OpKind::Cast, args![x = result, dtype = "fp16"])?,
            DType::Int8 => {
                self.builder.op(OpKind::Dequantize, args![input = result, scale = f16::from_f32(STEP)])?
            }
            _ => result,
        };
        self.output(readable)
    }

    fn output(&mut self, value: ValueId) -> Result<String> {
        let name = format!("out_{:03}", self.builder.function().body.outputs.len());
        self.builder.output(&name, value)?;
        Ok(name)
    }

    fn argument(&mut self, text: &str) -> Result<Arg> {
        if let Some(list) = text.strip_prefix('[') {
            return Ok(integers(list)?[..].into());
        }
        if text.contains('[') {
            let tensors = text.split('+').map(|tensor| self.tensor(tensor));
            return Ok(tensors.collect::<Result<Vec<_>>>()?.into());
        }
        Ok(if let Ok(flag) = text.parse::<bool>() {
            flag.into()
        } else if let Ok(integer) = text.parse::<i32>() {
            integer.into()
        } else if let Ok(number) = text.parse() {
            f16::from_f32(number).into()
        } else {
            text.into()
        })
    }

    fn tensor(&mut self, text: &str) -> Result<ValueId> {
        let (kind, list) = text.split_once('[').ok_or_else(|| invalid!("`{text}` has no shape"))?;
        let shape = integers(list)?;
        match kind {
            "input" => self.input(&shape, |x| x),
            "positive" => self.input(&shape, f32::abs),
            "whole" => self.input(&shape, f32::round),
            "small" => self.input(&shape, |x| x / 16.0),
            "constant" => {
                let numbers = self.numbers(&shape, |x| x / 16.0);
                Ok(self.builder.tensor(numbers))
            }
            "computed" => self.input(&shape, |x| x).and_then(|x| self.builder.op(OpKind::Abs, args![x = x])),
            "truth" => {
                let x = self.input(&shape, |x| x)?;
                self.builder.op(OpKind::Greater, args![x = x, y = f16::ZERO])
            }
            "codes" => {
                let x = self.input(&shape, |x| x)?;
                self.builder.op(
                    OpKind::Quantize,
                    args![input = x, scale = f16::from_f32(STEP), output_dtype = "int8"],
                )
            }
            "int8" => self.int8(&shape, Int8Op::of(self.chip)),
            "affine" => self.int8(&shape, Int8Op::Affine),
            "blockwise" => self.int8(&shape, Int8Op::Blockwise),
            "table" => {
                let codes = self.numbers(&shape, |x| (x + 2.0) * 3.75).to_f32().into_owned();
                let codes = codes.into_iter().map(|code| code as i128);
                let codes = Tensor::from_integers(TensorType::new(DType::UInt4, shape), codes);
                let coding = Coding::Table(self.numbers(&[16], |x| x / 16.0));
                Int8Op::of(self.chip).emit(Literal::Tensor(codes), &coding, &mut self.builder)
            }
            _ => Err(invalid!("there is no tensor `{kind}`")),
        }
    }

    fn int8(&mut self, shape: &[usize], op: Int8Op) -> Result<ValueId> {
        let codes = self.numbers(shape, |x| (x * 16.0).round()).cast(DType::Int8);
        let coding = Coding::Scales(self.numbers(&shape[..1], |x| x.abs() / 256.0));
        op.emit(Literal::Tensor(codes), &coding, &mut self.builder)
    }

    fn input(&mut self, shape: &[usize], map: fn(f32) -> f32) -> Result<ValueId> {
        let name = format!("in_{:03}", self.inputs.len());
        let numbers = self.numbers(shape, map);
        let input = self.builder.input(&name, numbers.ty().clone())?;
        self.inputs.insert(name, numbers);
        Ok(input)
    }

    /// Numbers of either sign, from 0.25 to 2 in magnitude, so that none is near a pole. No two tensors are alike.
    fn numbers(&mut self, shape: &[usize], map: fn(f32) -> f32) -> Tensor {
        let first = self.drawn;
        self.drawn += shape.iter().product::<usize>();
        let number = |place: usize| {
            let wave = ((place * place % 10_007) as f32).sin();
            // With its last bit set, a number is no tie when it is rounded.
            let bits = f16::from_f32((0.25 + 1.75 * wave.abs()).copysign(wave)).to_bits() | 1;
            f16::from_f32(map(f16::from_bits(bits).into()))
        };
        Tensor::new(shape, (first..self.drawn).map(number).collect())
    }
}

/// Reads `1,2,3]`.
fn integers(list: &str) -> Result<Vec<usize>> {
    let integer = |word: &str| word.parse().map_err(|_| invalid!("`{word}` is not a count"));
    list.trim_end_matches(']').split(',').map(integer).collect()
}
