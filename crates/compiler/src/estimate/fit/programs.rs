//! The program that a row of the published timings describes. `data/README.md` explains the columns.

use anekit_mil::{Builder, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, args, f16};

use crate::estimate::Published;

fn zeros(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::zeros(TensorType::new(dtype, shape))
}

impl Published {
    pub(super) fn program(&self, depth: usize) -> Result<Function> {
        let mut builder = Builder::new("main");
        let y = match self.text("kind") {
            "attention" => self.attention(&mut builder, depth)?,
            kind if kind.starts_with("conv") || kind.starts_with("matmul") => {
                self.products(&mut builder, depth)?
            }
            _ => self.planar(&mut builder, depth)?,
        };
        let y = builder.op(OpKind::Cast, args![x = y, dtype = self.text("io_dtype")])?;
        builder.output("y", y)?;
        Ok(builder.finish())
    }

    fn input(&self, builder: &mut Builder, name: &str, shape: &[usize]) -> Result<ValueId> {
        let port = DType::from_name(self.text("io_dtype")).unwrap();
        let x = builder.input(name, TensorType::new(port, shape))?;
        builder.op(OpKind::Cast, args![x = x, dtype = "fp16"])
    }

    fn shape(&self) -> [usize; 4] {
        ["batch", "cin", "height", "width"].map(|name| self.count_or(name, 1))
    }

    fn planar(&self, builder: &mut Builder, depth: usize) -> Result<ValueId> {
        let kind = self.text("kind");
        let mut x = self.input(builder, "x", &self.shape())?;
        let addend = if kind == "add" { self.input(builder, "addend", &self.shape())? } else { x };
        for _ in 0..depth {
            x = match kind {
                "elementwise" => builder.op(OpKind::Relu, args![x = x])?,
                "add" => builder.op(OpKind::Add, args![x = x, y = addend])?,
                "square" => builder.op(OpKind::Mul, args![x = x, y = x])?,
                "scale" => builder.op(OpKind::Mul, args![x = x, y = f16::NEG_ONE])?,
                "abs_scale" => {
                    let size = builder.op(OpKind::Abs, args![x = x])?;
                    builder.op(OpKind::Mul, args![x = size, y = f16::NEG_ONE])?
                }
                "add_channel_mean" | "add_height_mean" => {
                    let axis = if kind == "add_channel_mean" { 1 } else { 2 };
                    let mean =
                        builder.op(OpKind::ReduceMean, args![x = x, axes = [axis], keep_dims = true])?;
                    builder.op(OpKind::Add, args![x = x, y = mean])?
                }
                "layer_norm" | "rms_norm" => builder.op(OpKind::from_name(kind), args![x = x, axes = [3]])?,
                _ => builder.op(OpKind::from_name(kind), args![x = x])?,
            };
        }
        Ok(x)
    }

    /// The queries that share a key head are the rows of one product.
    fn attention(&self, builder: &mut Builder, blocks: usize) -> Result<ValueId> {
        let [key_heads, size, queries, keys] = self.shape();
        let rows = self.count_or("cout", 1) / key_heads * queries;
        let query = self.input(builder, "query", &[1, key_heads, rows, size])?;
        let mut scored = Vec::new();
        for block in 0..blocks {
            let shape = [1, key_heads, keys / blocks, size];
            let key = self.input(builder, &format!("key_{block}"), &shape)?;
            let value = self.input(builder, &format!("value_{block}"), &shape)?;
            let scores = builder.op(OpKind::Matmul, args![x = query, y = key, transpose_y = true])?;
            let mut scores = builder.op(OpKind::Mul, args![x = scores, y = f16::ONE])?;
            if self.text("activation") == "mask" {
                let mask = self.input(builder, &format!("mask_{block}"), &[1, 1, 1, keys / blocks])?;
                scores = builder.op(OpKind::Add, args![x = scores, y = mask])?;
            }
            scored.push([scores, value]);
        }
        let [[scores, value]] = scored[..] else { return attend_in_blocks(builder, &scored) };
        let weights = builder.op(OpKind::Softmax, args![x = scores])?;
        builder.op(OpKind::Matmul, args![x = weights, y = value])
    }

    fn products(&self, builder: &mut Builder, depth: usize) -> Result<ValueId> {
        let [outputs, kernel, stride] = ["cout", "kernel", "stride"].map(|name| self.count_or(name, 1));
        let shape @ [_, inputs, _, width] = self.shape();
        let is_conv = self.text("kind").starts_with("conv");
        let matrix = [width, inputs];
        let mut x = self.input(builder, "x", if is_conv { &shape } else { &matrix })?;
        let mut shared = None;
        let mut mask = None;
        for layer in 0..depth {
            let inputs = builder.ty(x).shape[1];
            let shape = if is_conv { vec![outputs, inputs, kernel, kernel] } else { vec![inputs, outputs] };
            let weight = match shared {
                Some(weight) if matches!(self.text("flag"), "blob0" | "shared") => weight,
                _ => *shared.insert(self.weight(builder, &shape)?),
            };
            if self.text("dtype") == "w8a8" && layer > 0 {
                x = builder
                    .op(OpKind::Quantize, args![input = x, scale = f16::ONE, output_dtype = "int8"])?;
                x = builder.op(OpKind::Dequantize, args![input = x, scale = f16::ONE])?;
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
            for activation in self.text("activation").split_whitespace() {
                x = if activation == "mask" {
                    let shape = builder.ty(x).shape.clone();
                    let mask = *mask.get_or_insert_with(|| builder.tensor(zeros(DType::Fp16, &shape)));
                    builder.op(OpKind::Mul, args![x = x, y = mask])?
                } else {
                    builder.op(OpKind::from_name(activation), args![x = x])?
                };
            }
        }
        Ok(x)
    }

    fn weight(&self, builder: &mut Builder, shape: &[usize]) -> Result<ValueId> {
        let count: usize = shape.iter().product();
        let extents = Tensor::new([shape.len()], shape.iter().map(|&extent| extent as u32).collect());
        match self.text("dtype") {
            "fp16" => Ok(builder.tensor(zeros(DType::Fp16, shape))),
            format @ ("lut4" | "lut6") => {
                let bits = if format == "lut4" { 4 } else { 6 };
                let indices = zeros(DType::UInt8, &[count * bits / 8]);
                let lut = zeros(DType::Fp16, &[1 << bits]);
                builder.op(OpKind::ConstexprLutToDense, args![indices = indices, lut = lut, shape = extents])
            }
            "sparse68" => {
                // Whole bytes of the mask, 32% of which are set.
                let set = count / 8 * 32 / 100;
                let mask = Tensor::new([count / 8], [vec![u8::MAX; set], vec![0; count / 8 - set]].concat());
                let nonzero = zeros(DType::Fp16, &[8 * set]);
                builder.op(
                    OpKind::ConstexprSparseToDense,
                    args![nonzero_data = nonzero, mask = mask, shape = extents],
                )
            }
            format @ ("int8" | "int4") => {
                let data = zeros(DType::from_name(format).unwrap(), shape);
                let scale = zeros(DType::Fp16, &[shape[0], 1, 1, 1]);
                builder.op(OpKind::ConstexprBlockwiseShiftScale, args![data = data, scale = scale])
            }
            _ => {
                let data = zeros(DType::Int8, shape);
                let zero = zeros(DType::Int8, &[]);
                let operands = args![quantized_data = data, zero_point = zero, scale = f16::ONE, axis = 0];
                builder.op(OpKind::ConstexprAffineDequantize, operands)
            }
        }
    }
}

/// Weighs each block's values by the exponentials of its scores, and divides by their total at the end.
fn attend_in_blocks(builder: &mut Builder, blocks: &[[ValueId; 2]]) -> Result<ValueId> {
    let reduce =
        |builder: &mut Builder, kind, x| builder.op(kind, args![x = x, axes = [3], keep_dims = true]);
    let fold = |builder: &mut Builder, kind, parts: &[ValueId]| {
        parts[1..].iter().try_fold(parts[0], |x, &y| builder.op(kind, args![x = x, y = y]))
    };
    let mut peaks = Vec::new();
    for &[scores, _] in blocks {
        peaks.push(reduce(builder, OpKind::ReduceMax, scores)?);
    }
    let peak = fold(builder, OpKind::Maximum, &peaks)?;
    let mut totals = Vec::new();
    let mut sums = Vec::new();
    for &[scores, value] in blocks {
        let below = builder.op(OpKind::Sub, args![x = scores, y = peak])?;
        let weights = builder.op(OpKind::Exp, args![x = below])?;
        totals.push(reduce(builder, OpKind::ReduceSum, weights)?);
        sums.push(builder.op(OpKind::Matmul, args![x = weights, y = value])?);
    }
    let total = fold(builder, OpKind::Add, &totals)?;
    let sum = fold(builder, OpKind::Add, &sums)?;
    builder.op(OpKind::RealDiv, args![x = sum, y = total])
}
