//! Descriptions of MIL programs and of ONNX graphs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anekit_formats::coreml::{CoreMl, Description, Feature, Image, Shapes};
use anekit_formats::{files, onnx};
use anekit_mil::{Block, Context, Function, Literal, OpKind, Payload, Result, Type, ValueId, blob, verify};

use super::{FunctionInfo, ModelInfo, ValueInfo};

pub(super) fn of_core_ml(mut model: CoreMl) -> Result<ModelInfo> {
    let (weight_bytes, missing_files) = load_present_weights(&mut model)?;
    let program = &model.program;
    let functions: Vec<_> = program.functions.iter().zip(&model.descriptions).map(describe).collect();
    let kinds: BTreeSet<_> = functions.iter().flat_map(|function| function.op_counts.keys()).collect();
    let unknown = kinds.into_iter().filter(|name| match OpKind::from_name(name) {
        OpKind::Const | OpKind::Classify => false,
        kind => kind.definition().is_none(),
    });
    let mut problems: Vec<_> = unknown.map(|kind| format!("the op `{kind}` is not supported")).collect();
    for faults in program.functions.iter().filter_map(|function| verify(function).err()) {
        problems.extend(faults.to_string().lines().map(String::from));
    }
    let entries =
        program.attributes.iter().filter(|(name, _)| name == "buildInfo").flat_map(|(_, literal)| {
            match literal {
                Literal::Structured(_, Payload::Dict(entries)) => &entries[..],
                _ => &[],
            }
        });
    let build_info = entries.filter_map(|entry| match entry {
        (Payload::Text(key), Payload::Text(value)) => Some((key.clone(), value.clone())),
        _ => None,
    });
    Ok(ModelInfo {
        build_info: build_info.collect(),
        default_function: program.function(&model.default_function).map(|function| function.name.clone()),
        stages: model.stages,
        functions,
        weight_bytes,
        missing_files,
        problems,
    })
}

/// Checks the weights that are there. Gives the size of all of them, and the files that are missing.
fn load_present_weights(model: &mut CoreMl) -> Result<(usize, Vec<String>)> {
    let mut files = BTreeMap::new();
    let mut blobs = HashSet::new();
    let mut bytes = 0;
    for literal in blob::literals(&mut model.program) {
        let Literal::Blob(blob) = literal else { continue };
        let name = blob::relative_path(&blob.path)?;
        if !files.contains_key(name) {
            let path = model.folder.join(name);
            files.insert(name.to_string(), path.exists().then(|| files::map(&path)).transpose()?);
        }
        if blobs.insert((name.to_string(), blob.offset)) {
            bytes += blob.ty.dtype.bytes(blob.ty.count());
        }
        if let Some(file) = &files[name] {
            *literal = Literal::Tensor(blob::read(file, blob.offset, &blob.ty).at(|| name)?);
        }
    }
    Ok((bytes, files.into_iter().filter(|(_, file)| file.is_none()).map(|(name, _)| name).collect()))
}

fn describe((function, description): (&Function, &Description)) -> FunctionInfo {
    fn count(block: &Block, counts: &mut BTreeMap<String, usize>) {
        for op in &block.ops {
            *counts.entry(op.kind.to_string()).or_default() += 1;
            op.blocks.iter().for_each(|inner| count(inner, counts));
        }
    }
    let mut op_counts = BTreeMap::new();
    count(&function.body, &mut op_counts);
    let features: HashMap<_, _> = description.inputs.iter().map(|feature| (&feature.name, feature)).collect();
    let port = |&id: &ValueId| {
        value(&function[id].name, &function[id].ty, features.get(&function[id].name).copied())
    };
    FunctionInfo {
        name: function.name.clone(),
        opset: function.opset.clone(),
        inputs: function.body.inputs.iter().map(port).collect(),
        outputs: function.body.outputs.iter().map(port).collect(),
        operations: op_counts.values().sum(),
        op_counts,
        class_labels: description.class_labels.clone(),
    }
}

fn value(name: &str, ty: &Type, feature: Option<&Feature>) -> ValueInfo {
    let content = if let Type::State(content) = ty { content } else { ty };
    let (dtype, shape) =
        content.dims().map_or((content.to_string(), None), |(dtype, dims)| (dtype.to_string(), Some(dims)));
    let flexible = feature.filter(|feature| feature.shapes != Shapes::Fixed);
    ValueInfo {
        name: name.into(),
        dtype,
        shape,
        state: ty.is_state(),
        allowed_shapes: flexible.map(|feature| feature.shapes.to_string()),
        default_shape: flexible.and_then(|feature| feature.default_shape.clone()),
        image: feature.and_then(|feature| feature.image).map(|image| match image {
            Image::Gray => "gray",
            Image::Rgb => "rgb",
            Image::Bgr => "bgr",
        }),
    }
}

pub(super) fn of_onnx(model: onnx::Description) -> ModelInfo {
    let mut problems: Vec<_> =
        model.unsupported.iter().map(|what| format!("not supported: {what}")).collect();
    let mut ports = |ports: Vec<(String, Result<onnx::Port>)>| -> Vec<_> {
        let port = |(name, port)| match port {
            Ok(port) => onnx_value(port),
            Err(fault) => {
                problems.push(format!("`{name}`: {fault}"));
                ValueInfo { name, dtype: "unsupported".into(), ..ValueInfo::default() }
            }
        };
        ports.into_iter().map(port).collect()
    };
    let opsets: Vec<_> = model.opsets.iter().map(|(domain, version)| format!("{domain} {version}")).collect();
    let function = FunctionInfo {
        name: "main".into(),
        opset: opsets.join(", "),
        inputs: ports(model.inputs),
        outputs: ports(model.outputs),
        operations: model.ops.values().sum(),
        op_counts: model.ops,
        class_labels: Vec::new(),
    };
    ModelInfo {
        default_function: Some(function.name.clone()),
        functions: vec![function],
        stages: 1,
        build_info: [
            ("producer".into(), model.producer),
            ("ir-version".into(), model.ir_version.to_string()),
        ]
        .into(),
        weight_bytes: model.weight_bytes,
        missing_files: Vec::new(),
        problems,
    }
}

fn onnx_value(port: onnx::Port) -> ValueInfo {
    let dimension = |dim: &onnx::Dim| match dim {
        onnx::Dim::Fixed(extent) => (Some(*extent), extent.to_string()),
        onnx::Dim::Flexible(name) => (None, if name.is_empty() { "?".into() } else { name.clone() }),
    };
    let (shape, names): (Vec<_>, Vec<_>) = port.dims.iter().flatten().map(dimension).unzip();
    ValueInfo {
        name: port.name,
        dtype: port.dtype.to_string(),
        allowed_shapes: shape.contains(&None).then(|| format!("[{}]", names.join(", "))),
        shape: port.dims.map(|_| shape),
        ..ValueInfo::default()
    }
}
