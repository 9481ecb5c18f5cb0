//! Folders that mlx-lm wrote. A quantised matrix there is three tensors: packed codes, and a scale and an offset for
//! each group. They are put side by side as blocks, which changes no weight.

use std::path::Path;

use anekit_mil::{BlockForm, Bytes, DType, Result, Tensor, TensorType, bail, ensure, f16};
use rayon::prelude::*;
use serde_json::Value;

use crate::checkpoint::{CONFIG_FILE, Checkpoint};
use crate::json::Keys;
use crate::listing::Listed;

const BLOCK: usize = 32;

/// Whether a folder's config says that MLX has quantised it.
pub fn recognises(folder: &Path) -> bool {
    Keys::read(&folder.join(CONFIG_FILE))
        .is_ok_and(|config| config.0.get("quantization").is_some_and(Value::is_object))
}

/// A config's `quantization`, which may give each layer its own.
pub(crate) struct Quantisation(Value);

impl Quantisation {
    /// Refuses any other tool's.
    pub fn of(Keys(config): &Keys) -> Result<Option<Self>> {
        let given = |key: &str| config.get(key).filter(|value| !value.is_null());
        if let Some(settings) = given("quantization").filter(|settings| settings["bits"].is_u64()) {
            for layer in settings.as_object().into_iter().flat_map(|map| map.values()).chain([settings]) {
                if let Some(mode) = layer["mode"].as_str().filter(|&mode| mode != "affine") {
                    bail!("MLX's quantisation {mode:?} is not supported; use a model whose `mode` is affine");
                }
            }
            return Ok(Some(Self(settings.clone())));
        }
        for key in ["quantization", "quantization_config", "compression_config"] {
            ensure!(
                given(key).is_none(),
                "`{key}` is not supported; use the unquantised model, or its GGUF or MLX form"
            );
        }
        Ok(None)
    }

    /// The bits of a layer's codes, and how many of them share a scale.
    fn of_layer(&self, layer: &str) -> [usize; 2] {
        ["bits", "group_size"]
            .map(|key| self.0[layer][key].as_u64().or(self.0[key].as_u64()).unwrap_or(0) as usize)
    }

    /// As [`join_tensors`](Self::join_tensors), for a description.
    pub fn join_listed(&self, tensors: &mut Vec<Listed>) {
        let layers: Vec<String> =
            tensors.iter().filter_map(|tensor| Some(tensor.name.strip_suffix(".scales")?.into())).collect();
        for layer in layers {
            let [weight, scales, offsets] =
                ["weight", "scales", "biases"].map(|role| format!("{layer}.{role}"));
            let parts = tensors.extract_if(.., |tensor| tensor.name == scales || tensor.name == offsets);
            let bytes: usize = parts.filter_map(|part| part.bytes).sum();
            let Some(codes) = tensors.iter_mut().find(|tensor| tensor.name == weight) else { continue };
            let [bits, group] = self.of_layer(&layer);
            codes.form = format!("{bits} bits in groups of {group}");
            codes.bytes = codes.bytes.map(|own| own + bytes);
            if let Some(words) = codes.shape.last_mut() {
                *words = words.saturating_mul(32) / bits.max(1);
            }
        }
    }

    pub fn join_tensors(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        let layers: Vec<String> =
            checkpoint.unused().filter_map(|name| Some(name.strip_suffix(".scales")?.into())).collect();
        for layer in layers {
            let [codes, scales, offsets] =
                ["weight", "scales", "biases"].map(|role| checkpoint.remove(&format!("{layer}.{role}")));
            let weight = join(&layer, self.of_layer(&layer), &codes?, &scales?, &offsets?)?;
            checkpoint.insert_data(format!("{layer}.weight"), weight)?;
        }
        Ok(())
    }
}

fn join(
    layer: &str,
    [bits, group]: [usize; 2],
    codes: &Tensor,
    scales: &Tensor,
    offsets: &Tensor,
) -> Result<(TensorType, Bytes)> {
    let layer = layer.escape_debug();
    let form = match bits {
        2..=4 => BlockForm::Q4_1,
        5 => BlockForm::Q5_1,
        6 | 8 => BlockForm::Q8_OFFSET,
        _ => bail!("`{layer}` has codes of {bits} bits; use a model with 2, 3, 4, 5, 6 or 8"),
    };
    ensure!(
        matches!(group, 32 | 64 | 128),
        "`{layer}` has groups of {group}; use a model with 32, 64 or 128"
    );
    let fits = codes.dtype() == DType::UInt32
        && scales.dtype().is_float()
        && scales.ty() == offsets.ty()
        && scales.ty().rank() >= 2
        && scales.count() > 0
        && codes.ty().width() * 32 == scales.ty().width() * group * bits
        && codes.ty().rows() == scales.ty().rows();
    ensure!(
        fits,
        "`{layer}` has codes of {} and scales of {}, which do not make {bits} bits in groups of {group}; check that \
         config.json belongs to the weights",
        codes.ty(),
        scales.ty()
    );
    let mut ty = TensorType::new(DType::Blocks(form), scales.shape());
    *ty.shape.last_mut().expect("it has two axes") *= group;
    let [scales, offsets] = [scales, offsets].map(|numbers| numbers.cast(DType::Fp16));
    let [scales, offsets] =
        [&scales, &offsets].map(|numbers| numbers.as_slice::<f16>().expect("it was cast"));
    let mut blocks = vec![0; ty.dtype.bytes(ty.count())];
    let pairs = blocks.par_chunks_mut(form.bytes()).zip(codes.bytes().par_chunks(BLOCK * bits / 8));
    pairs.enumerate().for_each(|(index, (block, packed))| {
        let group = index * BLOCK / group;
        block[..2].copy_from_slice(&scales[group].to_le_bytes());
        block[2..4].copy_from_slice(&offsets[group].to_le_bytes());
        fill(form, &unpack(packed, bits), &mut block[4..]);
    });
    codes.bytes().release();
    Ok((ty, Bytes::new(blocks)))
}

/// The codes form one stream of bits, lowest first.
fn unpack(packed: &[u8], bits: usize) -> [u8; BLOCK] {
    let mut padded = [0; BLOCK + 8];
    padded[..packed.len()].copy_from_slice(packed);
    let mut codes = [0; BLOCK];
    for (index, eight) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let word = u64::from_le_bytes(*padded[index * bits..].first_chunk().expect("it is padded"));
        *eight = std::array::from_fn(|code| (word >> (code * bits) & ((1 << bits) - 1)) as u8);
    }
    codes
}

/// Writes the part of a block that follows its scale and offset.
fn fill(form: BlockForm, codes: &[u8; BLOCK], target: &mut [u8]) {
    if form == BlockForm::Q8_OFFSET {
        return target.copy_from_slice(codes);
    }
    let (fifth_bits, nibbles) = target.split_at_mut(target.len() - BLOCK / 2);
    for (byte, eight) in fifth_bits.iter_mut().zip(codes.chunks(8)) {
        *byte = eight.iter().rev().fold(0, |byte, code| byte << 1 | code >> 4);
    }
    for (index, pair) in nibbles.iter_mut().enumerate() {
        *pair = codes[index] & 15 | codes[index + BLOCK / 2] << 4;
    }
}

/// mlx-lm stores Qwen3.5's gains with their 1 added. Its kernels, whose axes it also swaps, show that it has been there.
pub(crate) fn restore_gains(checkpoint: &mut Checkpoint) -> Result<()> {
    let is_swapped = |name: &str| {
        name.ends_with(".linear_attn.conv1d.weight")
            && matches!(checkpoint.shape(name), Some(&[_, taps, 1]) if taps > 1)
    };
    let swapped: Vec<_> = checkpoint.unused().filter(|name| is_swapped(name)).map(String::from).collect();
    if swapped.is_empty() {
        return Ok(());
    }
    // A checkpoint that is written out again must not be restored twice.
    for name in swapped {
        let kernel = checkpoint.remove(&name)?;
        checkpoint.insert(name, &kernel.reshape([kernel.shape()[0], 1, kernel.shape()[1]]))?;
    }
    let endings = ["layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"];
    let names = checkpoint.unused().filter(|name| endings.iter().any(|ending| name.ends_with(ending)));
    for name in names.map(String::from).collect::<Vec<_>>() {
        let gains = checkpoint.remove(&name)?;
        checkpoint.insert(
            name,
            &Tensor::new(gains.shape(), gains.to_f32().iter().map(|gain| gain - 1.0).collect()),
        )?;
    }
    Ok(())
}
