//! A mask of one bit for each element, and the values of the elements whose bit is set.

use super::table::Table;
use super::{affine, codes, declared, single};
use crate::ops::Call;
use crate::{DType, Result, Tensor, TensorType, ensure};

/// The type of a mask, unpacked, having checked that its values are a vector.
fn mask_type(call: &Call, mask: &str, values: &str) -> Result<TensorType> {
    let shape = &call.ty(values)?.shape;
    ensure!(shape.len() == 1, "`{values}` must be a vector, not of the shape {shape:?}");
    codes::unpacked_type(call, mask, DType::UInt1)
}

/// A mask's bits, and its values in their places among zeros.
fn spread(call: &Call, mask: &str, values: &str) -> Result<(Vec<u8>, Vec<f32>)> {
    let count = mask_type(call, mask, values)?.count();
    let bits: Vec<_> = codes::fields(call.tensor(mask)?.bytes(), 1, 0..count).collect();
    let numbers = codes::numbers(call.tensor(values)?);
    let set = bits.iter().filter(|&&bit| bit == 1).count();
    ensure!(numbers.len() == set, "`{mask}` has {set} bits set, but `{values}` has {} values", numbers.len());
    let mut dense = vec![0.0; count];
    let places = dense.iter_mut().zip(&bits).filter(|(_, bit)| **bit == 1);
    for ((place, _), number) in places.zip(numbers) {
        *place = number;
    }
    Ok((bits, dense))
}

/// The two results of an op that gives a mask and its values.
fn mask_and_values(call: &Call, bits: &[u8], dense: Vec<f32>) -> Result<Vec<Tensor>> {
    let [mask, values] = [0, 1].map(|index| call.function.ty(call.op.results[index]));
    let kept = dense.into_iter().zip(bits).filter_map(|(number, &bit)| (bit == 1).then_some(number));
    Ok(vec![
        Tensor::from_integers(mask.clone(), bits.iter().map(|&bit| bit.into())),
        declared(values, kept.collect()),
    ])
}

pub fn dense_type(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![call.ty("nonzero_data")?.with_shape(mask_type(call, "mask", "nonzero_data")?.shape)])
}

pub fn dense(call: &Call) -> Result<Vec<Tensor>> {
    single(call, spread(call, "mask", "nonzero_data")?.1)
}

fn table(call: &Call) -> Result<Table> {
    Table::of(call, |dtype| {
        let stored = call.ty("indices_nonzero_data")?.dtype;
        ensure!(stored == dtype, "`indices_nonzero_data` must hold {dtype}, not {stored}");
        Ok(TensorType::new(dtype, mask_type(call, "indices_mask", "indices_nonzero_data")?.shape))
    })
}

pub fn looked_up_type(call: &Call) -> Result<Vec<TensorType>> {
    let table = table(call)?;
    let values = call.ty("indices_nonzero_data")?.count() * table.vector;
    Ok(vec![TensorType::new(DType::UInt1, table.result_shape()), call.ty("lut")?.with_shape([values])])
}

pub fn looked_up(call: &Call) -> Result<Vec<Tensor>> {
    let table = table(call)?;
    let (bits, indices) = spread(call, "indices_mask", "indices_nonzero_data")?;
    let indices: Vec<_> = indices.into_iter().map(|index| index as u8).collect();
    let mut repeated = vec![0; bits.len() * table.vector];
    let place = table.places();
    for (index, &bit) in bits.iter().enumerate() {
        let (first, step) = place(index);
        for part in 0..table.vector {
            repeated[first + part * step] = bit;
        }
    }
    mask_and_values(call, &repeated, table.look_up(call.tensor("lut")?, &indices))
}

pub fn scaled_type(call: &Call) -> Result<Vec<TensorType>> {
    let mask = mask_type(call, "data_mask", "nonzero_data")?;
    let values = affine::blockwise_type(call, &mask.shape)?.with_shape([call.ty("nonzero_data")?.count()]);
    Ok(vec![mask, values])
}

pub fn scaled(call: &Call) -> Result<Vec<Tensor>> {
    let (bits, dense) = spread(call, "data_mask", "nonzero_data")?;
    mask_and_values(call, &bits, affine::blockwise(call, &call.ty("data_mask")?.shape, dense)?)
}
