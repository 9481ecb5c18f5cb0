//! The published timings, each turned into the program that it describes.

use anekit_mil::{Builder, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, args};

use crate::Chip;
use crate::estimate::{Machine, Published, Route, Work, work};

const WORKLOAD_COLUMNS: [&str; 12] = [
    "kind",
    "batch",
    "cin",
    "cout",
    "height",
    "width",
    "kernel",
    "stride",
    "pad",
    "depth",
    "activation",
    "dtype",
];

pub struct Measurement {
    /// What was run, whatever the chip and the route.
    pub workload: String,
    pub chip: Chip,
    pub ms: f64,
    pub watts: Option<f64>,
    route: Route,
    copied_bytes: f64,
    /// Each different op's work, and how many ops have it.
    work: Vec<(Work, f64)>,
}

impl Measurement {
    pub fn predicted_ms(&self, machine: &Machine) -> f64 {
        let ops: f64 = self.work.iter().map(|(work, count)| count * machine.time(work).ms).sum();
        machine.dispatch_ms(self.route) + machine.copy_ms(self.copied_bytes) + ops
    }

    /// The power over the measured time, so that an error in time is not counted twice.
    pub fn predicted_watts(&self, machine: &Machine) -> f64 {
        let macs = self.work.iter().map(|(work, count)| count * work.macs).sum();
        let bytes = self.work.iter().map(|(work, count)| count * machine.time(work).bytes).sum();
        machine.millijoules(self.ms, macs, bytes) / self.ms
    }
}

pub fn steady() -> Vec<Measurement> {
    Published::steady().map(|row| row.measurement()).collect()
}

impl Published {
    fn measurement(&self) -> Measurement {
        let function = self.program().unwrap();
        let ops: Vec<_> = function.computations().collect();
        let mut distinct: Vec<(Work, f64)> = Vec::new();
        for work in work(&function, &ops, &function.body.outputs) {
            match distinct.iter_mut().find(|(known, _)| *known == work) {
                Some((_, count)) => *count += 1.0,
                None if work != (Work { is_measured_kind: true, ..Work::default() }) => {
                    distinct.push((work, 1.0))
                }
                None => {}
            }
        }
        let ports = function.body.inputs.iter().chain(&function.body.outputs).map(|&port| function.ty(port));
        let port_bytes: usize = ports.map(|ty| ty.dtype.bytes(ty.count())).sum();
        Measurement {
            workload: WORKLOAD_COLUMNS.map(|column| self.text(column)).join(" "),
            chip: self.chip(),
            ms: self.ms(),
            watts: self.text("ane_watts").parse().ok(),
            route: if self.text("route") == "e5rt" { Route::E5rt } else { Route::InMemory },
            copied_bytes: if self.text("host_copy") == "yes" { port_bytes as f64 } else { 0.0 },
            work: distinct,
        }
    }

    fn program(&self) -> Result<Function> {
        let kind = self.text("kind");
        let port = DType::from_name(self.text("io_dtype")).unwrap();
        let [batch, inputs, height, width] =
            ["batch", "cin", "height", "width"].map(|name| self.count_or(name, 1));
        let shape = match kind {
            _ if kind.starts_with("conv") => vec![batch, inputs, height, width],
            _ if kind.starts_with("matmul") => vec![width, inputs],
            _ => vec![1, 1, height, width],
        };
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(port, shape))?;
        let x = builder.op(OpKind::Cast, args![x = x, dtype = "fp16"])?;
        let y = match kind {
            "elementwise" => builder.op(OpKind::Relu, args![x = x])?,
            "layer_norm" | "rms_norm" => builder.op(OpKind::from_name(kind), args![x = x, axes = [3]])?,
            _ if kind.starts_with("conv") || kind.starts_with("matmul") => self.layers(&mut builder, x)?,
            _ => builder.op(OpKind::from_name(kind), args![x = x])?,
        };
        let y = builder.op(OpKind::Cast, args![x = y, dtype = port.name()])?;
        builder.output("y", y)?;
        Ok(builder.finish())
    }

    fn layers(&self, builder: &mut Builder, mut x: ValueId) -> Result<ValueId> {
        let [outputs, kernel, stride] = ["cout", "kernel", "stride"].map(|name| self.count_or(name, 1));
        let is_conv = self.text("kind").starts_with("conv");
        let mut shared = None;
        for layer in 0..self.count_or("depth", 1) {
            let inputs = builder.ty(x).shape[1];
            let shape = if is_conv { vec![outputs, inputs, kernel, kernel] } else { vec![inputs, outputs] };
            // With this flag every layer pointed at the same bytes of the weight file.
            let weight = match shared {
                Some(weight) if self.text("flag").contains("blob0") => weight,
                _ => *shared.insert(self.weight(builder, shape)?),
            };
            if self.text("dtype") == "w8a8" && layer > 0 {
                let scale = anekit_mil::f16::ONE;
                x = builder.op(OpKind::Quantize, args![input = x, scale = scale, output_dtype = "int8"])?;
                x = builder.op(OpKind::Dequantize, args![input = x, scale = scale])?;
            }
            let strides = [stride; 2];
            let pad = [self.count_or("pad", 0); 4];
            x = if is_conv {
                builder.op(
                    OpKind::Conv,
                    args![x = x, weight = weight, strides = strides, pad_type = "custom", pad = pad],
                )?
            } else {
                builder.op(OpKind::Matmul, args![x = x, y = weight])?
            };
            if !self.text("activation").is_empty() {
                x = builder.op(OpKind::from_name(self.text("activation")), args![x = x])?;
            }
        }
        Ok(x)
    }

    fn weight(&self, builder: &mut Builder, shape: Vec<usize>) -> Result<ValueId> {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(TensorType::new(dtype, shape));
        let count: usize = shape.iter().product();
        match self.text("dtype") {
            "fp16" => Ok(builder.tensor(zeros(DType::Fp16, &shape))),
            "lut4" => {
                let indices = zeros(DType::UInt8, &[count / 2]);
                let lut = zeros(DType::Fp16, &[16]);
                let shape = Tensor::new([shape.len()], shape.iter().map(|&extent| extent as u32).collect());
                builder.op(OpKind::ConstexprLutToDense, args![indices = indices, lut = lut, shape = shape])
            }
            "sparse68" => {
                // Whole bytes of the mask, 32% of which are set.
                let set = count / 8 * 32 / 100;
                let mask = Tensor::new([count / 8], [vec![u8::MAX; set], vec![0; count / 8 - set]].concat());
                let shape = Tensor::new([shape.len()], shape.iter().map(|&extent| extent as u32).collect());
                let nonzero = zeros(DType::Fp16, &[8 * set]);
                builder.op(
                    OpKind::ConstexprSparseToDense,
                    args![nonzero_data = nonzero, mask = mask, shape = shape],
                )
            }
            _ => {
                let data = zeros(DType::Int8, &shape);
                let zero = zeros(DType::Int8, &[]);
                let operands =
                    args![quantized_data = data, zero_point = zero, scale = anekit_mil::f16::ONE, axis = 0];
                builder.op(OpKind::ConstexprAffineDequantize, operands)
            }
        }
    }
}
