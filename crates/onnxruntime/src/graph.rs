//! Reads the graph that ONNX Runtime shows us back into ONNX's own form, which is what our importer takes.

use std::collections::HashSet;
use std::ptr;

use anekit_formats::onnx;
use anekit_formats::onnx::schema::{self, AttributeKind};
use anekit_mil::{bail, invalid};
use anekit_runtime::Result;
use ort_sys::{ONNXType, OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtValue, OrtValueInfo};

use crate::api::{Object, Owned, slice, text};

pub struct Graph<'a> {
    /// Each comes after those whose results it reads.
    pub nodes: Vec<Node<'a>>,
    pub outputs: Vec<String>,
    pub opsets: Vec<schema::Opset>,
    /// The node whose branch or body this is.
    pub parent: Option<String>,
}

pub struct Node<'a> {
    pub object: Object<'a, OrtNode>,
    /// All but its attributes.
    pub outline: schema::Node,
    /// With what its branches or its body take from outside.
    pub reads: Vec<Value<'a>>,
    pub makes: Vec<Value<'a>>,
    pub has_graphs: bool,
    /// An earlier provider has it, or an earlier round of questions has settled it.
    pub is_taken: bool,
}

#[derive(Clone)]
pub struct Value<'a> {
    object: Object<'a, OrtValueInfo>,
    pub name: String,
    /// `None` for a sequence, a map or an optional, and where ONNX Runtime does not know.
    pub ty: Option<schema::TensorType>,
    pub is_constant: bool,
}

impl<'a> Graph<'a> {
    pub fn read(graph: Object<'a, OrtGraph>) -> Result<Self> {
        let api = graph.api;
        let nodes = graph.children(api.Graph_GetNumNodes, api.Graph_GetNodes)?;
        let outputs = graph.children(api.Graph_GetNumOutputs, api.Graph_GetOutputs)?;
        let parent = graph.child(api.Graph_GetParentNode)?;
        Ok(Self {
            nodes: nodes.into_iter().flatten().map(Node::read).collect::<Result<_>>()?,
            outputs: names(&outputs)?,
            opsets: opsets(graph)?,
            parent: parent.map(|parent| parent.text(api.Node_GetOperatorType)).transpose()?,
        })
    }
}

fn opsets(graph: Object<OrtGraph>) -> Result<Vec<schema::Opset>> {
    let api = graph.api;
    let count = graph.get(api.Graph_GetNumOperatorSets)?;
    let mut domains = vec![ptr::null(); count];
    let mut versions = vec![0; count];
    // SAFETY: both arrays have the length that is given, and the graph owns the texts.
    unsafe {
        api.check((api.Graph_GetOperatorSets)(
            graph.pointer(),
            domains.as_mut_ptr(),
            versions.as_mut_ptr(),
            count,
        ))?;
        let opsets = domains.into_iter().zip(versions);
        Ok(opsets.map(|(domain, version)| schema::Opset { domain: text(domain), version }).collect())
    }
}

/// A value that is left out has the empty name, as in a file.
pub fn names(values: &[Option<Object<OrtValueInfo>>]) -> Result<Vec<String>> {
    let name = |value: &Option<Object<_>>| match value {
        Some(value) => value.text(value.api.GetValueInfoName),
        None => Ok(String::new()),
    };
    values.iter().map(name).collect()
}

impl<'a> Node<'a> {
    fn read(object: Object<'a, OrtNode>) -> Result<Self> {
        let api = object.api;
        let inputs = object.children(api.Node_GetNumInputs, api.Node_GetInputs)?;
        let implicit_inputs = object.children(api.Node_GetNumImplicitInputs, api.Node_GetImplicitInputs)?;
        let outputs = object.children(api.Node_GetNumOutputs, api.Node_GetOutputs)?;
        let outline = schema::Node {
            name: object.text(api.Node_GetName)?,
            op_type: object.text(api.Node_GetOperatorType)?,
            domain: object.text(api.Node_GetDomain)?,
            input: names(&inputs)?,
            output: names(&outputs)?,
            ..Default::default()
        };
        Ok(Self {
            object,
            outline,
            reads: inputs
                .into_iter()
                .chain(implicit_inputs)
                .flatten()
                .map(Value::read)
                .collect::<Result<_>>()?,
            makes: outputs.into_iter().flatten().map(Value::read).collect::<Result<_>>()?,
            has_graphs: object.get(api.Node_GetNumSubgraphs)? > 0,
            is_taken: !object.text(api.Node_GetEpName)?.is_empty(),
        })
    }

    /// Its name, or else that of its first output.
    pub fn label(&self) -> String {
        let mut names = [&self.outline.name].into_iter().chain(&self.outline.output);
        names.find(|name| !name.is_empty()).unwrap_or(&self.outline.op_type).escape_debug().to_string()
    }

    pub fn has_product(&self) -> bool {
        onnx::has_product(&self.outline)
    }

    fn whole(&self) -> Result<schema::Node> {
        let api = self.object.api;
        let attributes = self.object.children(api.Node_GetNumAttributes, api.Node_GetAttributes)?;
        let attribute = attributes.into_iter().flatten().map(attribute).collect::<Result<_>>()?;
        Ok(schema::Node { attribute, ..self.outline.clone() })
    }
}

impl<'a> Value<'a> {
    fn read(object: Object<'a, OrtValueInfo>) -> Result<Self> {
        Ok(Self {
            object,
            name: object.text(object.api.GetValueInfoName)?,
            ty: tensor_type(object)?,
            is_constant: object.get(object.api.ValueInfo_IsConstantInitializer)?,
        })
    }

    fn port(&self) -> schema::ValueInfo {
        schema::ValueInfo { name: self.name.clone(), ty: Some(schema::Type { tensor: self.ty.clone() }) }
    }

    fn initializer(&self) -> Result<schema::Tensor> {
        let content = self.object.child(self.object.api.ValueInfo_GetInitializerValue)?;
        let content =
            content.ok_or_else(|| invalid!("the constant `{}` has no data", self.name.escape_debug()))?;
        Ok(schema::Tensor { name: self.name.clone(), ..Tensor::read(content)?.copy() })
    }
}

fn tensor_type(value: Object<OrtValueInfo>) -> Result<Option<schema::TensorType>> {
    let api = value.api;
    let Some(ty) = value.child(api.GetValueInfoTypeInfo)? else { return Ok(None) };
    if ty.code(api.GetOnnxTypeFromTypeInfo)? != ONNXType::ONNX_TYPE_TENSOR as i32 {
        return Ok(None);
    }
    let Some(tensor) = ty.child(api.CastTypeInfoToTensorInfo)? else { return Ok(None) };
    let extents = tensor.list(api.GetDimensionsCount, api.GetDimensions)?;
    let names = tensor.list(api.GetDimensionsCount, api.GetSymbolicDimensions)?;
    let dimension = |(extent, name): (i64, _)| {
        // SAFETY: the type owns the text.
        schema::Dimension { value: (extent >= 0).then_some(extent), param: unsafe { text(name) } }
    };
    let dim: Vec<_> = extents.into_iter().zip(names).map(dimension).collect();
    // SAFETY: the type is valid.
    let has_rank = unsafe { (api.TensorTypeAndShape_HasShape)(tensor.pointer()) };
    let shape = has_rank.then_some(schema::Shape { dim });
    Ok(Some(schema::TensorType { elem_type: tensor.code(api.GetTensorElementType)?, shape }))
}

/// Some nodes as a graph of their own, with a copy of their constants. Its inputs are all else that they read.
pub fn extract(nodes: &[Node], outputs: &[String]) -> Result<schema::Graph> {
    let mut graph = schema::Graph::default();
    let mut known = HashSet::new();
    for node in nodes {
        for value in node.reads.iter().filter(|value| known.insert(&value.name)) {
            if value.is_constant {
                graph.initializer.push(value.initializer()?);
            } else {
                graph.input.push(value.port());
            }
        }
        known.extend(node.makes.iter().map(|value| &value.name));
        graph.output.extend(node.makes.iter().filter(|value| outputs.contains(&value.name)).map(Value::port));
        graph.node.push(node.whole()?);
    }
    Ok(graph)
}

/// The elements of one of ONNX Runtime's tensors, where they lie.
pub struct Tensor<'a> {
    pub element_type: i32,
    pub dims: Vec<i64>,
    pub bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    pub fn read(value: Object<'a, OrtValue>) -> Result<Self> {
        let api = value.api;
        let ty = Owned::made_of(value, api.GetTensorTypeAndShape, api.ReleaseTensorTypeAndShapeInfo)?;
        // This refuses a tensor of strings.
        let length = value.get(api.GetTensorSizeInBytes)?;
        Ok(Self {
            element_type: ty.object().code(api.GetTensorElementType)?,
            dims: ty.object().list(api.GetDimensionsCount, api.GetDimensions)?,
            // SAFETY: the value owns so many bytes, in the host's memory, since we name no other.
            bytes: unsafe { slice(value.get(api.GetTensorData)?.cast(), length) },
        })
    }

    fn copy(self) -> schema::Tensor {
        let raw_data = self.bytes.to_vec().into();
        schema::Tensor { data_type: self.element_type, dims: self.dims, raw_data, ..Default::default() }
    }
}

fn attribute(object: Object<OrtOpAttr>) -> Result<schema::Attribute> {
    use OrtOpAttrType::*;

    let api = object.api;
    let mut attribute = schema::Attribute { name: object.text(api.OpAttr_GetName)?, ..Default::default() };
    let code = object.code(api.OpAttr_GetType)?;
    let is = |ty: OrtOpAttrType| code == ty as i32;
    let kind = if is(ORT_OP_ATTR_INT) {
        attribute.i = content(object, ORT_OP_ATTR_INT)?[0];
        AttributeKind::Int
    } else if is(ORT_OP_ATTR_INTS) {
        attribute.ints = content(object, ORT_OP_ATTR_INTS)?;
        AttributeKind::Ints
    } else if is(ORT_OP_ATTR_FLOAT) {
        attribute.f = content(object, ORT_OP_ATTR_FLOAT)?[0];
        AttributeKind::Float
    } else if is(ORT_OP_ATTR_FLOATS) {
        attribute.floats = content(object, ORT_OP_ATTR_FLOATS)?;
        AttributeKind::Floats
    } else if is(ORT_OP_ATTR_STRING) {
        attribute.s = content(object, ORT_OP_ATTR_STRING)?;
        AttributeKind::String
    } else if is(ORT_OP_ATTR_STRINGS) {
        // Each ends in a NUL.
        let texts: Vec<u8> = content(object, ORT_OP_ATTR_STRINGS)?;
        attribute.strings = texts.split(|&byte| byte == 0).map(Vec::from).collect();
        attribute.strings.pop();
        AttributeKind::Strings
    } else if is(ORT_OP_ATTR_TENSOR) {
        let value = Owned::made_of(object, api.OpAttr_GetTensorAttributeAsOrtValue, api.ReleaseValue)?;
        attribute.t = Some(Tensor::read(value.object())?.copy().into());
        AttributeKind::Tensor
    } else {
        bail!("the type of its attribute `{}` is not supported", attribute.name.escape_debug());
    };
    Ok(schema::Attribute { kind: kind as i32, ..attribute })
}

/// `T` is the number, or the byte, of which an attribute of this type consists.
fn content<T: Clone + Default>(attribute: Object<OrtOpAttr>, ty: OrtOpAttrType) -> Result<Vec<T>> {
    let api = attribute.api;
    let read = |items: &mut [T], needed: &mut usize| {
        // SAFETY: no more is written than the length that is given.
        api.check(unsafe {
            (api.ReadOpAttr)(attribute.pointer(), ty, items.as_mut_ptr().cast(), size_of_val(items), needed)
        })
    };
    let mut needed = 0;
    // Without room the call fails, but says how much it needs.
    let _ = read(&mut [], &mut needed);
    let mut items = vec![T::default(); needed / size_of::<T>()];
    read(&mut items, &mut needed)?;
    Ok(items)
}
