//! Writes trained parameters as transformers and PEFT store them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anekit_mil::{DType, Result, Tensor, bail, ensure, invalid};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::checkpoint::{CONFIG_FILE, SINGLE_FILE};
use crate::json::name_list;
use crate::layers::lora::{LoraConfig, layer_of};
use crate::layers::{ParameterInput, Shape, transpose};
use crate::peft::{ADAPTER_CONFIG_FILE, ADAPTER_FILE};

type Files = Vec<(String, Vec<u8>)>;

/// A safetensors file, with parts joined and matrices turned back to how the family stores them.
pub fn weights(inputs: &[ParameterInput], parameters: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let mut given: BTreeMap<_, _> = parameters.iter().map(|(name, value)| (name.as_str(), value)).collect();
    let mut parts = BTreeMap::<_, (&ParameterInput, Vec<Tensor>)>::new();
    for input in inputs {
        let name = input.name();
        let shape = input.ty().shape;
        let Some(value) = given.remove(name.as_str()) else {
            bail!("the parameter `{name}` is missing; give those of this model");
        };
        ensure!(value.shape() == shape, "the parameter `{name}` must be {shape:?}, not {:?}", value.shape());
        parts.entry(input.tensor.as_str()).or_insert((input, Vec::new())).1.push(value.cast(DType::Fp32));
    }
    ensure!(given.is_empty(), "this model has no parameters named {}", name_list(given.keys()));

    let mut tensors = Vec::new();
    for (name, (input, parts)) in parts {
        let whole = if let [whole] = &parts[..] { whole.clone() } else { Tensor::concat(&parts, 0) };
        let bytes = match input.shape {
            Shape::Matrix { inputs: width, transposed: true, .. } => {
                transpose::<u32>(whole.bytes(), width, 0..width)
            }
            _ => whole.bytes().clone(),
        };
        tensors.push((name, input.shape.stored(input.part), bytes));
    }
    let views = tensors
        .iter()
        .map(|(name, shape, bytes)| Ok((*name, TensorView::new(Dtype::F32, shape.clone(), bytes)?)));
    // transformers reads this mark to learn the layout.
    let metadata = HashMap::from([("format".into(), "pt".into())]);
    (views.collect::<Result<Vec<_>, _>>())
        .and_then(|views| safetensors::serialize(views, Some(metadata)))
        .map_err(|error| invalid!("cannot store the weights: {error}"))
}

pub fn model(weights: Vec<u8>, config: &Value) -> Result<Files> {
    let Some(keys) = config.as_object().cloned() else { bail!("{CONFIG_FILE} must hold a JSON object") };
    Ok(vec![(CONFIG_FILE.into(), self::config(keys, "float32")), (SINGLE_FILE.into(), weights)])
}

/// A config from which transformers loads the weights as `dtype`.
pub fn config(mut keys: Map<String, Value>, dtype: &str) -> Vec<u8> {
    // The key's name changed in version 4.56.
    for key in ["dtype", "torch_dtype"] {
        keys.insert(key.into(), dtype.into());
        // The text model alone would otherwise be loaded in the type of its first tensor.
        if let Some(text_config) = keys.get_mut("text_config").and_then(Value::as_object_mut) {
            text_config.insert(key.into(), dtype.into());
        }
    }
    text(&keys.into())
}

pub fn adapter(
    weights: Vec<u8>,
    inputs: &[ParameterInput],
    lora: &LoraConfig,
    transposed: bool,
    base_model: &str,
) -> Files {
    let names = inputs.iter().filter_map(|input| layer_of(&input.tensor)?.rsplit('.').next());
    let modules: BTreeSet<_> = lora.modules.clone().unwrap_or_else(|| names.map(String::from).collect());
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
        "fan_in_fan_out": transposed,
        "inference_mode": true,
    });
    if let Some(layers) = &lora.layers {
        config["layers_to_transform"] = json!(layers);
    }
    if lora.is_rank_stabilised {
        config["use_rslora"] = true.into();
    }
    vec![(ADAPTER_CONFIG_FILE.into(), text(&config)), (ADAPTER_FILE.into(), weights)]
}

fn text(json: &Value) -> Vec<u8> {
    format!("{json:#}\n").into()
}
