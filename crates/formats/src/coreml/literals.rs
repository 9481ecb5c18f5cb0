//! The types and values of an ML program's protobuf.

use anekit_mil::text::print_float;
use anekit_mil::{
    BlobRef, Bytes, DType, Literal, Payload, Result, Tensor, TensorType, Type, bail, ensure, invalid, shape,
};

use super::schema::{self, Elements};

fn dtype(code: i32) -> Result<DType> {
    Ok(match code {
        1 => DType::Bool,
        2 => DType::String,
        10 => DType::Fp16,
        11 => DType::Fp32,
        12 => DType::Fp64,
        13 => DType::Bf16,
        21 => DType::Int8,
        22 => DType::Int16,
        23 => DType::Int32,
        24 => DType::Int64,
        25 => DType::Int4,
        31 => DType::UInt8,
        32 => DType::UInt16,
        33 => DType::UInt32,
        34 => DType::UInt64,
        35 => DType::UInt4,
        36 => DType::UInt2,
        37 => DType::UInt1,
        38 => DType::UInt6,
        39 => DType::UInt3,
        40 | 41 => bail!("8-bit floats are not supported"),
        _ => bail!("the element type {code} is unknown"),
    })
}

fn extent(dimension: &schema::Dimension) -> Option<usize> {
    dimension.known.as_ref().map(|known| usize::try_from(known.size).unwrap_or(usize::MAX))
}

pub(super) fn ty(source: Option<&schema::Type>) -> Result<Type> {
    let inner = |source: &Option<Box<schema::Type>>| ty(source.as_deref()).map(Box::new);
    Ok(match source {
        Some(schema::Type { tensor: Some(tensor), .. }) => {
            ensure!(
                tensor.rank == tensor.dims.len() as i64,
                "a tensor must have a fixed rank and as many dimensions"
            );
            let dims: Vec<_> = tensor.dims.iter().map(extent).collect();
            shape::checked_count(&dims.iter().map(|dim| dim.unwrap_or(1)).collect::<Vec<_>>())?;
            Type::from_dims(dtype(tensor.dtype)?, dims)
        }
        Some(schema::Type { list: Some(list), .. }) => {
            Type::List(inner(&list.item)?, list.length.as_ref().and_then(extent))
        }
        Some(schema::Type { dict: Some(dict), .. }) => Type::Dict(inner(&dict.key)?, inner(&dict.value)?),
        Some(schema::Type { state: Some(state), .. }) => Type::State(inner(&state.content)?),
        Some(schema::Type { tuple: Some(tuple), .. }) => {
            Type::Tuple(tuple.items.iter().map(|item| ty(Some(item))).collect::<Result<_>>()?)
        }
        _ => bail!("a type is missing"),
    })
}

pub(super) fn literal(value: &schema::Value) -> Result<Literal> {
    let elements = value.immediate.as_ref().and_then(|immediate| immediate.tensor.as_ref());
    Ok(match (ty(value.ty.as_ref())?, &value.blob, elements) {
        (Type::Tensor(ty), Some(blob), _) => {
            Literal::Blob(BlobRef { ty, path: blob.path.clone(), offset: blob.offset })
        }
        (Type::Tensor(ty), _, Some(elements)) if ty.dtype != DType::String => {
            Literal::Tensor(tensor(ty, elements)?)
        }
        (Type::Tensor(ty), _, Some(Elements { strings: Some(strings), .. }))
            if ty.count() == strings.values.len() =>
        {
            match ty.rank() {
                0 => Literal::Text(strings.values[0].clone()),
                _ => Literal::Structured(
                    ty.into(),
                    Payload::List(strings.values.iter().cloned().map(Payload::Text).collect()),
                ),
            }
        }
        (ty @ (Type::List(..) | Type::Dict(..) | Type::Tuple(_)), None, None) => {
            Literal::Structured(ty, collection(value)?)
        }
        (ty, ..) => bail!("there is no value of type {ty}"),
    })
}

fn tensor(ty: TensorType, elements: &Elements) -> Result<Tensor> {
    if let Some(raw) = &elements.bytes {
        ensure!(ty.dtype != DType::Bool || raw.values.iter().all(|&byte| byte <= 1), "a bool must be 0 or 1");
        return Tensor::from_bytes(ty, Bytes::new(raw.values.clone()));
    }
    let check = |count: usize| {
        ensure!(count == ty.count(), "{ty} needs {} elements, but there are {count}", ty.count());
        Ok(())
    };
    if ty.dtype.is_float() {
        let floats = elements.floats.iter().flat_map(|floats| &floats.values).map(|&float| f64::from(float));
        let numbers: Vec<_> =
            floats.chain(elements.doubles.iter().flat_map(|doubles| doubles.values.clone())).collect();
        return check(numbers.len()).map(|()| Tensor::from_numbers(ty, numbers));
    }
    let lists = [&elements.ints, &elements.bools, &elements.longs];
    let integers = lists.into_iter().flatten().flat_map(|list| &list.values);
    let integers: Vec<_> = integers
        .map(|&bits| if ty.dtype == DType::UInt64 { (bits as u64).into() } else { i128::from(bits) })
        .collect();
    if let Some(stray) = integers.iter().find(|integer| !ty.dtype.integer_range().contains(integer)) {
        bail!("{stray} is not a value of type {}", ty.dtype);
    }
    check(integers.len()).map(|()| Tensor::from_integers(ty, integers))
}

fn collection(value: &schema::Value) -> Result<Payload> {
    let items =
        |items: &schema::Values| items.values.iter().map(|item| payload(Some(item))).collect::<Result<_>>();
    Ok(match value.immediate.as_deref() {
        Some(schema::Immediate { list: Some(list), .. }) => Payload::List(items(list)?),
        Some(schema::Immediate { tuple: Some(tuple), .. }) => Payload::Tuple(items(tuple)?),
        Some(schema::Immediate { dict: Some(dict), .. }) => {
            let pair = |pair: &schema::Pair| Ok((payload(pair.key.as_ref())?, payload(pair.value.as_ref())?));
            Payload::Dict(dict.pairs.iter().map(pair).collect::<Result<_>>()?)
        }
        _ => bail!("a collection has no content"),
    })
}

/// A value inside a collection, which has no type of its own in the text.
fn payload(value: Option<&schema::Value>) -> Result<Payload> {
    Ok(match literal(value.ok_or_else(|| invalid!("a dictionary's entry is incomplete"))?)? {
        Literal::Text(text) => Payload::Text(text),
        Literal::Structured(_, payload) => payload,
        Literal::Blob(_) => bail!("a weight inside a collection is not supported"),
        Literal::Tensor(tensor) => {
            let mut words: Vec<_> = match tensor.dtype() {
                dtype if dtype.is_float() => {
                    tensor.to_f64().into_iter().map(print_float).map(Payload::Word).collect()
                }
                DType::Bool => tensor.integers().map(|flag| Payload::Word((flag != 0).to_string())).collect(),
                _ => tensor.integers().map(|integer| Payload::Word(integer.to_string())).collect(),
            };
            if tensor.ty().rank() == 0 { words.remove(0) } else { Payload::List(words) }
        }
    })
}
