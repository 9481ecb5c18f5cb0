//! Writes a simple program as an `.mlpackage`: one function without blocks, on fp16, int32, bool and text.

use std::collections::BTreeMap;
use std::path::Path;

use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::{
    DType, Function, Literal, Op, Program, Result, Setting, TensorType, ValueId, bail, ensure, invalid,
};
use prost::Message;

use super::schema;
use crate::output::{Folder, Inputs, Kind};

/// The specification and opset of iOS 18 and macOS 15.
const SPECIFICATION: i32 = 9;
const OPSET: &str = "CoreML8";
const FLOAT16_ARRAY: i32 = 0x10010;
const DATA: &str = "Data/com.apple.CoreML";
/// The identifiers only have to differ within one package.
const MANIFEST: &str = r#"{
    "fileFormatVersion": "1.0.0",
    "itemInfoEntries": {
        "00000000-0000-4000-8000-000000000001": {
            "author": "com.apple.CoreML",
            "description": "CoreML Model Specification",
            "name": "model.mlmodel",
            "path": "com.apple.CoreML/model.mlmodel"
        },
        "00000000-0000-4000-8000-000000000002": {
            "author": "com.apple.CoreML",
            "description": "CoreML Model Weights",
            "name": "weights",
            "path": "com.apple.CoreML/weights"
        }
    },
    "rootModelIdentifier": "00000000-0000-4000-8000-000000000001"
}
"#;

/// Nothing in a package says that anekit wrote it, so none is ever replaced.
const PACKAGE: Kind =
    Kind { name: "a Core ML package", setting: &Setting::new("package"), own_files: |_| None };

/// Writes a package at a path that must be new. It appears whole or not at all.
pub fn write_package(program: &Program, path: &Path) -> Result<()> {
    ensure!(path.symlink_metadata().is_err(), "{} exists already; name a new path", path.display());
    ensure!(
        path.extension().is_some_and(|extension| extension == "mlpackage"),
        "Core ML knows a package by its name, so {} must end in .mlpackage",
        path.display()
    );
    let mut program = program.clone();
    let weights =
        blob::store(&mut program, WEIGHT_FILE, |tensor| tensor.dtype().is_float() && tensor.count() > 16);
    let [function] = &program.functions[..] else { bail!("a package is written for one function only") };
    let model = model(function)?.encode_to_vec();
    let mut folder = Folder::claim(path, &PACKAGE, &Inputs::watch(None::<&Path>))?;
    let mut draft = folder.draft()?;
    draft.write("Manifest.json", MANIFEST.as_bytes())?;
    draft.write(&format!("{DATA}/model.mlmodel"), &model)?;
    draft.write(&format!("{DATA}/{WEIGHT_FILE}"), &weights)?;
    folder.add(draft)
}

fn model(function: &Function) -> Result<schema::Model> {
    let body = &function.body;
    let features =
        |ports: &[ValueId]| ports.iter().map(|&port| feature(function, port)).collect::<Result<_>>();
    let block = schema::Block {
        inputs: Vec::new(),
        outputs: body.outputs.iter().map(|&output| function[output].name.clone()).collect(),
        ops: body.ops.iter().map(|op| operation(function, op)).collect::<Result<_>>()?,
    };
    let main = schema::Function {
        inputs: declarations(function, &body.inputs)?,
        opset: OPSET.into(),
        blocks: [(OPSET.into(), block)].into(),
        ..Default::default()
    };
    Ok(schema::Model {
        specification: SPECIFICATION,
        description: Some(schema::ModelDescription {
            inputs: features(&body.inputs)?,
            outputs: features(&body.outputs)?,
            ..Default::default()
        }),
        program: Some(schema::Program {
            version: 1,
            functions: [("main".into(), main)].into(),
            ..Default::default()
        }),
        ..Default::default()
    })
}

fn feature(function: &Function, port: ValueId) -> Result<schema::Feature> {
    let name = function[port].name.clone();
    let ty = function.ty(port);
    ensure!(ty.dtype == DType::Fp16, "a package is written with fp16 ports only, and `{name}` is {ty}");
    let shape = ty.shape.iter().map(|&extent| extent as i64).collect();
    let array = Some(schema::ArrayFeature { shape, dtype: FLOAT16_ARRAY, ..Default::default() });
    Ok(schema::Feature { name, ty: Some(schema::FeatureType { array, ..Default::default() }) })
}

fn operation(function: &Function, op: &Op) -> Result<schema::Op> {
    let mut args = BTreeMap::new();
    for (name, values) in &op.args {
        let is_named = |&value: &ValueId| !function[value].name.is_empty();
        ensure!(
            op.blocks.is_empty() && values.iter().all(is_named),
            "a package is written without blocks or inline values"
        );
        let bindings =
            values.iter().map(|&value| schema::Binding { name: function[value].name.clone(), value: None });
        args.insert(name.clone(), schema::Argument { bindings: bindings.collect() });
    }
    let content = op.results.first().and_then(|&result| function[result].constant.as_ref());
    let attributes = op.attributes.iter().map(|(name, literal)| (name.as_str(), literal));
    let attributes = attributes.chain(content.map(|literal| ("val", literal)));
    Ok(schema::Op {
        kind: op.kind.to_string(),
        args,
        results: declarations(function, &op.results)?,
        blocks: Vec::new(),
        attributes: attributes
            .map(|(name, literal)| Ok((name.into(), value(literal)?)))
            .collect::<Result<_>>()?,
    })
}

fn declarations(function: &Function, values: &[ValueId]) -> Result<Vec<schema::Declaration>> {
    let declare = |&value: &ValueId| {
        Ok(schema::Declaration {
            name: function[value].name.clone(),
            ty: Some(tensor_type(function.ty(value))?),
        })
    };
    values.iter().map(declare).collect()
}

fn tensor_type(ty: &TensorType) -> Result<schema::Type> {
    let dtype = match ty.dtype {
        DType::Bool => 1,
        DType::String => 2,
        DType::Fp16 => 10,
        DType::Int32 => 23,
        other => bail!("a package is not written with {other} values"),
    };
    let dims =
        ty.shape.iter().map(|&size| schema::Dimension { known: Some(schema::Extent { size: size as u64 }) });
    let tensor = schema::TensorType { dtype, rank: ty.rank() as i64, dims: dims.collect() };
    Ok(schema::Type { tensor: Some(tensor), ..Default::default() })
}

fn value(literal: &Literal) -> Result<schema::Value> {
    let ty = Some(tensor_type(
        literal.ty().tensor().ok_or_else(|| invalid!("a package is written with tensors only"))?,
    )?);
    let mut elements = schema::Elements::default();
    match literal {
        Literal::Blob(blob) => {
            let blob = Some(schema::Blob { path: blob.path.clone(), offset: blob.offset });
            return Ok(schema::Value { ty, immediate: None, blob });
        }
        Literal::Text(text) => elements.strings = Some(schema::Strings { values: vec![text.clone()] }),
        Literal::Tensor(tensor) if tensor.dtype() == DType::Fp16 => {
            elements.bytes = Some(schema::Raw { values: tensor.bytes().to_vec() })
        }
        Literal::Tensor(tensor) => {
            let field = if tensor.dtype() == DType::Bool { &mut elements.bools } else { &mut elements.ints };
            *field = Some(schema::Longs {
                values: (0..tensor.count()).map(|index| tensor.integer(index) as i64).collect(),
            });
        }
        Literal::Structured(..) => bail!("a package is written with plain values only"),
    }
    let immediate = schema::Immediate { tensor: Some(elements), ..Default::default() };
    Ok(schema::Value { ty, immediate: Some(Box::new(immediate)), blob: None })
}
