//! A GGUF file's tensors under transformers' names, with what the converter did to their values undone.

use anekit_mil::{DType, Result, Tensor, ensure};

use super::Model;
use super::architectures::{Architecture, COMMON};
use super::config::ROPE_TENSORS;
use crate::checkpoint::Checkpoint;
use crate::json::Keys;

pub fn translate(model: &Model) -> Result<Checkpoint> {
    let architecture = model.architecture()?;
    let Keys(config) = super::config::translate(model, &mut Vec::new())?;
    let size = |key: &str| config.get(key).and_then(|size| size.as_u64()).unwrap_or(0) as usize;
    let mut checkpoint = Checkpoint::of_gguf();
    // A type that we cannot read is reported before any work is done on the others.
    let mut tensors = Vec::new();
    for entry in &model.file.tensors {
        let (layer, own) = split_layer(&entry.name);
        let is_beyond = layer.is_some_and(|layer| layer >= size("num_hidden_layers"));
        if ROPE_TENSORS.contains(&own) || (is_beyond && has_layers_for_drafts(model)) {
            continue;
        }
        // Outside the blocks, the converter leaves tables as they are. Gemma 4 has one that is too large for a tensor.
        if layer.is_none() && entry.shape.len() == 2 {
            checkpoint
                .insert_data(rename(architecture, layer, own).unwrap_or(entry.name.clone()), entry.data()?)?;
            continue;
        }
        let keeps_qkv = architecture.name == "phi3"
            || layer
                .zip(config.get("layer_types"))
                .is_some_and(|(layer, kinds)| kinds[layer] == "linear_attention");
        let parts = separate(own, entry.tensor()?, keeps_qkv, size)?;
        tensors.extend(parts.into_iter().map(|(own, tensor)| (&entry.name, layer, own, tensor)));
    }
    for (stored_name, layer, own, mut tensor) in tensors {
        let own = own.as_str();
        let name = rename(architecture, layer, own).unwrap_or(stored_name.clone());
        if architecture.pairs_channels && (own.starts_with("attn_q.") || own.starts_with("attn_k.")) {
            // In each head, the even channels come first.
            let head_size = size("head_dim");
            let rows = tensor.shape().first().copied().unwrap_or(0);
            tensor =
                transpose_runs(&tensor, 0, 0, [rows / head_size.max(1), head_size / 2, 2, 1], stored_name)?;
        }
        if architecture.gains_have_one && own.ends_with("norm.weight") && own != "ssm_norm.weight" {
            tensor = map(&tensor, |gain| gain - 1.0);
        }
        if name.contains(".linear_attn.") {
            tensor = delta_net(tensor, own, size)?;
        }
        checkpoint.insert(name, &tensor)?;
    }
    Ok(checkpoint)
}

/// Takes apart a tensor that the converter has made of several, one's rows after another's.
fn separate(
    own: &str,
    tensor: Tensor,
    keeps_qkv: bool,
    size: impl Fn(&str) -> usize,
) -> Result<Vec<(String, Tensor)>> {
    let (layer, role) = own.rsplit_once('.').unwrap_or_default();
    let keys = size("num_key_value_heads").saturating_mul(size("head_dim"));
    let value_heads = size("linear_num_value_heads");
    // The first has the rows that the others leave.
    let (first, others) = match layer {
        "attn_qkv" if !keeps_qkv => ("attn_q", vec![("attn_k", keys), ("attn_v", keys)]),
        "attn_qkv_gate" => ("attn_qkv", vec![("attn_gate", value_heads * size("linear_value_head_dim"))]),
        "ssm_beta_alpha" => ("ssm_beta", vec![("ssm_alpha", value_heads)]),
        _ => return Ok(vec![(own.into(), tensor)]),
    };
    let mut end = tensor.shape().first().copied().unwrap_or(0);
    let mut parts = Vec::new();
    for (name, rows) in others.into_iter().rev() {
        let has_rows = rows < end && (tensor.ty().rank() == 2 || !tensor.dtype().is_blocks());
        ensure!(
            has_rows,
            "the tensor `{}` does not fit the model's heads; convert the model again",
            own.escape_debug()
        );
        end -= rows;
        parts.push((format!("{name}.{role}"), tensor.narrow(0, end, rows)));
    }
    parts.push((format!("{first}.{role}"), tensor.narrow(0, 0, end)));
    Ok(parts)
}

fn has_layers_for_drafts(model: &Model) -> bool {
    model.file.keys().any(|key| key.ends_with(".nextn_predict_layers"))
}

/// A name's block, if it is in one, and the rest of it.
fn split_layer(name: &str) -> (Option<usize>, &str) {
    let parts = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    match parts.and_then(|(layer, own)| Some((layer.parse().ok()?, own))) {
        Some((layer, own)) => (Some(layer), own),
        None => (None, name),
    }
}

fn rename(architecture: &Architecture, layer: Option<usize>, own: &str) -> Option<String> {
    let renamed = architecture.renames.iter().copied().chain([COMMON]).flatten().find_map(|(from, to)| {
        let role = own.strip_prefix(from).filter(|role| matches!(*role, "" | ".weight" | ".bias"))?;
        Some(format!("{to}{role}"))
    })?;
    Some(layer.map_or(renamed.clone(), |layer| format!("model.layers.{layer}.{renamed}")))
}

fn map(tensor: &Tensor, change: impl Fn(f32) -> f32) -> Tensor {
    Tensor::new(tensor.shape(), tensor.to_f32().iter().map(|&number| change(number)).collect())
}

/// The file takes one value head of each key head in turn, where transformers keeps those of a key head together.
fn delta_net(mut tensor: Tensor, own: &str, size: impl Fn(&str) -> usize) -> Result<Tensor> {
    if own == "ssm_a" {
        tensor = map(&tensor, |rate| (-rate).ln());
    }
    let key_heads = size("linear_num_key_heads");
    let sharing = size("linear_num_value_heads") / key_heads.max(1);
    let value_size = size("linear_value_head_dim");
    let queries_and_keys = key_heads.saturating_mul(size("linear_key_head_dim")).saturating_mul(2);
    let (axis, start, run) = match own {
        _ if sharing == 1 => return Ok(tensor),
        "attn_qkv.weight" | "ssm_conv1d.weight" => (0, queries_and_keys, value_size),
        "attn_gate.weight" => (0, 0, value_size),
        "ssm_alpha.weight" | "ssm_beta.weight" | "ssm_a" | "ssm_dt.bias" => (0, 0, 1),
        "ssm_out.weight" => (1, 0, value_size),
        _ => return Ok(tensor),
    };
    transpose_runs(&tensor, axis, start, [1, sharing, key_heads, run], own)
}

/// Sees an axis, from `start` on, as `[outer, first, second, run]`, and swaps the middle two.
fn transpose_runs(
    tensor: &Tensor,
    axis: usize,
    start: usize,
    extents: [usize; 4],
    name: &str,
) -> Result<Tensor> {
    let [outer, first, second, run] = extents;
    let shape = tensor.shape();
    let length = extents.iter().fold(1usize, |product, &extent| product.saturating_mul(extent));
    ensure!(
        tensor.count() > 0 && shape.get(axis) == Some(&start.saturating_add(length)),
        "the tensor `{name}` is {shape:?}, which does not fit the model's heads; convert the model again"
    );
    let (before, extent, after) = anekit_mil::shape::around(shape, axis);
    // It moves whole runs, if those also make up what lies before `start`.
    let unit = if start.is_multiple_of(run) { run } else { 1 };
    let moved = unit * after;
    let source = match tensor.dtype() {
        // A block cannot be cut.
        DType::Blocks(form) if !moved.is_multiple_of(form.weights()) => tensor.cast(DType::Fp16),
        _ => tensor.clone(),
    };
    let swapped = (0..outer * second * first).flat_map(|index| {
        let within = index % (first * second);
        let place = start + run * (index - within + within % first * second + within / first);
        place..place + run
    });
    let order: Vec<_> = (0..start).chain(swapped).step_by(unit).collect();
    let starts = (0..before).flat_map(|row| order.iter().map(move |place| (row * extent + place) * after));
    let result = source.take_runs(shape, starts, moved);
    // The copy takes its place in memory.
    tensor.bytes().release();
    result.spooled()
}
